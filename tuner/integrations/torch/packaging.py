"""Makes an AOTInductor package with our kernels linked into its library. Importing this imports Inductor."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen import common
from torch.fx import GraphModule

from tuner.cache import scratch_folder
from tuner.errors import InputError
from tuner.integrations.torch import op
from tuner.integrations.torch.compile.inductor import Pass
from tuner.integrations.torch.router import ROUTERS
from tuner.integrations.torch.routes import encode_routes, may_fall_back
from tuner.integrations.torch.workloads import key_for_cpp, named_workload
from tuner.runtime.catalogue import Catalogue
from tuner.runtime.native.build import SOURCE, run_compiler
from tuner.runtime.native.embedding import FLAGS, dispatcher_object, gpus_with_tables
from tuner.runtime.selection import with_fewer_permissions
from tuner.workload import Gemm

_SOURCE = SOURCE.with_name("torch") / "package.cc"
_FLAGS: tuple[str, ...] = ("-fvisibility=hidden",)
_DEVICES = ("cuda", "cpu")
_PRODUCT = "a package"
_CODE, _INDEX = "tuner_package.o", "tuner_index.o"
_SHIM = (
    "AOTITorchError aoti_torch_{}_matmul(AtenTensorHandle, AtenTensorHandle, const AtenTensorHandle*, "
    "int64_t, const double*, int64_t, const char*, const char*, AtenTensorHandle*)"
)
_ASSEMBLY = """
.section .rodata
.balign 64
.globl tuner_package_index
.hidden tuner_package_index
tuner_package_index: .incbin "index.bin"
.section .note.GNU-stack, "", %progbits
"""


class _Linking(Pass):
    """After the graph's products are chosen, it writes the index of their routes for the linker."""

    def __init__(self, earlier: Any, folder: Path, catalogues: dict[Gemm, Catalogue]) -> None:
        super().__init__(earlier)
        self._folder, self._catalogues = folder, catalogues

    def __call__(self, module: GraphModule) -> None:
        super().__call__(module)
        for node in module.graph.find_nodes(op="call_function", target=op.plain_linear):
            ROUTERS.router(node.args[3])  # which raises if it is the database that is missing
            raise InputError(f"a batch-invariant layer has no record for its weight {node.args[1].name}")
        for node in module.graph.find_nodes(op="call_function", target=op.matmul):
            *operands, workload, db = node.args
            gemm, router = named_workload(workload), ROUTERS.router(db)
            if not may_fall_back(gemm):
                router.check_has_records(gemm, node.meta["val"].device)
            self._catalogues.setdefault(gemm, router.catalogue)
            node.args = *operands, key_for_cpp(gemm), ROUTERS.name_without_path(router)
        self._write_index()

    def _write_index(self) -> None:
        records = (
            record
            for gemm, catalogue in self._catalogues.items()
            for record in catalogue.records
            if record.gemm.any_m in with_fewer_permissions(gemm)
        )
        (self._folder / "index.bin").write_bytes(encode_routes(self._catalogues, gpus_with_tables(records)))
        (self._folder / "index.s").write_text(_ASSEMBLY)
        run_compiler(_PRODUCT, [*FLAGS, "-c", "index.s", "-o", _INDEX], str(self._folder))


def compile_and_package(program: Any, path: str, inductor_configs: Mapping[str, Any]) -> str:
    """`torch._inductor.aoti_compile_and_package`, with `tuner::matmul` as a C function in the package."""
    settings = dict(inductor_configs)
    shims, libraries = "aot_inductor.custom_ops_to_c_shims", "aot_inductor.custom_op_libs"
    declared = {op.matmul: [_SHIM.format(device) for device in _DEVICES]}
    settings[shims] = {**settings.get(shims, config.aot_inductor.custom_ops_to_c_shims), **declared}
    others = settings.get(libraries, config.aot_inductor.custom_op_libs) or ()
    settings[libraries] = [*others, f":{_CODE}", f":{_INDEX}", "dl"]
    code = dispatcher_object(_PRODUCT, _SOURCE, _FLAGS, run_compiler(_PRODUCT, ["--version"]))
    with scratch_folder() as folder, _linking_from(Path(folder)) as catalogues:
        Path(folder, _CODE).symlink_to(code.absolute())
        made = torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
    if not catalogues:
        advice = "Export the model on a GPU, after tuner.torch.tune or apply, at an M that was tuned"
        warnings.warn(f"{path} holds none of tuner's kernels. {advice}", stacklevel=3)
    return made


@contextlib.contextmanager
def _linking_from(folder: Path) -> Iterator[Mapping[Gemm, Catalogue]]:
    """Yields the linked workloads.

    The linker learns of the folder from the environment, since a package keeps its command line.
    """
    common.init_backend_registration()
    passes = common.custom_backend_passes
    before, search_path = dict(passes), os.environ.get("LIBRARY_PATH")
    catalogues: dict[Gemm, Catalogue] = {}  # of all the graphs of a program
    passes.update((device, _Linking(passes.get(device), folder, catalogues)) for device in _DEVICES)
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, (str(folder), search_path)))
    try:
        yield catalogues
    finally:
        passes.update((device, before.get(device)) for device in _DEVICES)
        del os.environ["LIBRARY_PATH"]
        os.environ.update({} if search_path is None else {"LIBRARY_PATH": search_path})
