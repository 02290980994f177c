"""What `tuner.torch.package` links into a package. Code generation is left to the GPU tests."""

import ctypes
from dataclasses import replace

import pytest
import torch
from torch._C import _aoti

import tuner.torch
from tests.integrations.torch import stand_in
from tests.integrations.torch.compiling import Graphs
from tests.integrations.torch.models import draw, mlp, workloads
from tuner.errors import InputError
from tuner.integrations.torch import op, packaging
from tuner.runtime.native.build import run_compiler

FUSED = replace(workloads(12)[0], epilogue="bias+relu")


@pytest.fixture
def graphs(monkeypatch):
    """Packaging then runs Inductor's passes, and links a library of our objects alone."""

    def compile_and_package(program, package_path, inductor_configs):
        found(program.module(), program.example_inputs[0])
        libraries = (f"-l{name}" for name in inductor_configs["aot_inductor.custom_op_libs"])
        run_compiler("a test", ["-shared", *libraries, "-o", package_path])
        return package_path

    found = Graphs()
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", compile_and_package)
    monkeypatch.setattr(packaging, "_FLAGS", stand_in.ON_CPU)
    return found


def run(library, node, a, b, extras):
    def handle(tensor):
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        capsule = _aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
        return ctypes.c_void_p(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))

    result, count = ctypes.c_void_p(), ctypes.c_int64
    listed = (ctypes.c_void_p * len(extras))(*map(handle, extras)), count(len(extras)), None, count(0)
    texts = (each.encode() for each in node.args[4:])
    assert not library.aoti_torch_cpu_matmul(handle(a), handle(b), *listed, *texts, ctypes.byref(result))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    return _aoti.alloc_tensor_by_stealing_from_void_ptr(new(result, None, None))


@torch.no_grad()
def test_the_linked_kernels_need_no_database_and_the_graph_names_no_path(tmp_path, graphs, launches):
    model, db = mlp(), stand_in.store(tmp_path / "a.db", [FUSED, workloads(12)[1]], first_m=1)
    inputs = [draw(7, 16), draw(16, 40).T]
    expected = list(map(model, inputs))
    tuner.torch.apply(model, db)
    path = tuner.torch.package(torch.export.export(model, (draw(3, 16),)), tmp_path / "model.pt2")
    db.unlink()
    library = ctypes.CDLL(path)
    first, second = graphs[0].find_nodes(op="call_function", target=op.matmul)
    for x, y in zip(inputs, expected, strict=True):
        hidden = run(library, first, x, model[0].weight.T, [model[0].bias])
        assert torch.equal(run(library, second, hidden, model[2].weight.T, []), y)
    assert launches == [replace(FUSED, m=7), workloads(7)[1], replace(FUSED, m=40)]
    assert not set('/"\\') & set("".join(first.args[4:] + second.args[4:]))
    assert str(tmp_path).encode() not in (tmp_path / "model.pt2").read_bytes()


class Fused(torch.nn.Linear):
    def forward(self, x):
        return op.matmul(x, self.weight.T, [self.bias], [], FUSED.key, "")


@torch.no_grad()
def test_what_could_not_run_without_python_is_refused(db, tmp_path, graphs):
    tuner.torch.use(db)
    program = torch.export.export(Fused(16, 24, dtype=torch.bfloat16), (draw(3, 16),))
    with pytest.raises(Exception, match=r"no measured record .*bias\+relu"):
        tuner.torch.package(program, tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"must end in \.pt2"):
        tuner.torch.package(program, tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"must be the result of torch\.export\.export"):
        tuner.torch.package(mlp(), tmp_path / "model.pt2")
    with pytest.raises(InputError, match="there is no folder"):
        tuner.torch.package(program, tmp_path / "no" / "model.pt2")
    assert not list(tmp_path.glob("model.*"))


@torch.no_grad()
def test_a_model_that_was_exported_before_apply_is_warned_of(db, tmp_path, graphs):
    program = torch.export.export(model := mlp(), (draw(3, 16),))
    tuner.torch.apply(model, db)
    with pytest.warns(UserWarning, match="holds none of tuner's kernels") as caught:
        tuner.torch.package(program, tmp_path / "model.pt2")
    assert __file__ in [each.filename for each in caught]
