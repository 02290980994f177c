import ctypes
import gc
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tuner.errors import CudaError
from tuner.measure.contender import Operands
from tuner.report.baselines import cublaslt
from tuner.report.baselines.candidate import BaselineUnavailableError
from tuner.report.baselines.cublaslt import binding, matmul
from tuner.toolkit import cuda_file
from tuner.workload import Gemm

HEADER = cuda_file("include", "cublasLt.h")
pytestmark = pytest.mark.skipif(HEADER is None, reason="needs the nvidia-cublas wheel")


def compile_against_header(source, product):
    """Through nvcc, since cublasLt.h includes headers of the compiler's that no wheel of ours has."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    flags = "--shared", "-Xcompiler=-fPIC", "--cudart=none", f"-I{HEADER.parent}"
    done = subprocess.run(["nvcc", *flags, source, "-o", product], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def load_instead(monkeypatch):
    def forget():
        gc.collect()  # descriptors go back to the library that made them
        binding.library.cache_clear()
        matmul._handle.cache_clear()

    forget()
    yield lambda path: monkeypatch.setattr(binding, "load_library", lambda name: ctypes.CDLL(str(path)))
    forget()


@pytest.fixture(scope="module")
def stand_in_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cublaslt") / "stand_in.so"
    compile_against_header(Path(__file__).with_name("stand_in_cublaslt.cc"), path)
    return path


@pytest.fixture
def stand_in(stand_in_path, load_instead):
    load_instead(stand_in_path)


def test_constants_and_layouts_are_the_headers(tmp_path):
    claims = [f"{name} == {value:d}" for name, value in binding.Constant.__members__.items()]
    result, fields = "cublasLtMatmulHeuristicResult_t", binding.HeuristicResult
    claims.append(f"sizeof({result}) == {ctypes.sizeof(fields)}")
    for name, _ in fields._fields_:
        field = getattr(fields, name)
        claims.append(
            f"offsetof({result}, {name}) == {field.offset} && sizeof({result}::{name}) == {field.size}"
        )
    source = tmp_path / "claims.cc"
    source.write_text("#include <cublasLt.h>\n" + "".join(f"static_assert({claim});\n" for claim in claims))
    compile_against_header(source, tmp_path / "claims.so")


def test_the_real_library_has_our_functions_and_the_headers_version():
    text = HEADER.with_name("cublas_api.h").read_text()
    assert cublaslt.version() == ".".join(re.findall(r"#define CUBLAS_VER_(?:MAJOR|MINOR|PATCH) (\d+)", text))


@pytest.mark.parametrize("b_layout", ["kn", "nk"])
def test_every_candidate_computes_the_row_major_product(stand_in, b_layout):
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, size, dtype=np.int8) for size in ((3, 7), (7, 5)))
    stored = b if b_layout == "kn" else b.T.copy()
    found = cublaslt.candidates(Gemm(3, 5, 7, "int8", b_layout=b_layout), 0)
    assert len(found) == 4
    for candidate in found:
        c, workspace = np.full((3, 5), -1, np.int32), np.empty(candidate.workspace_bytes, np.uint8)
        candidate.launch(Operands(*(array.ctypes.data for array in (a, stored, c, workspace))))
        assert (c == a.astype(np.int32) @ b).all()


def test_the_default_comes_first_and_a_narrow_output_is_never_summed_into(stand_in):
    assert [(each.name, each.workspace_bytes) for each in cublaslt.candidates(Gemm(8, 8, 8), 0)] == [
        ("algo66_tile128x256_cluster2x1x1", 0),
        ("algo66_tile128x256_splitk2_cluster2x1x1", 256),
    ]


def test_algorithms_that_look_alike_get_names_of_their_own(stand_in):
    names = [each.name for each in cublaslt.candidates(Gemm(8, 8, 8, out_dtype="float32"), 0)]
    assert len(set(names)) == len(names) == 4


def test_a_refused_launch_raises(stand_in):
    needs_workspace = cublaslt.candidates(Gemm(8, 8, 8, "int8"), 0)[1]
    with pytest.raises(CudaError, match="CUBLAS_STATUS_INVALID_VALUE in cublasLtMatmul"):
        needs_workspace.launch(Operands(0, 0, 0, 0))


@pytest.mark.parametrize(
    ("gemm", "reason"),
    [(Gemm(1, 8, 8), "no algorithm for 1x8x8"), (Gemm(8, 8, 8, a_layout="km"), "a_layout=km")],
)
def test_a_workload_that_it_cannot_run_has_a_reason(stand_in, gemm, reason):
    with pytest.raises(BaselineUnavailableError, match=reason):
        cublaslt.candidates(gemm, 0)


def test_a_missing_library_says_how_to_get_it(load_instead, tmp_path):
    load_instead(tmp_path / "absent.so")
    for use in (cublaslt.version, lambda: cublaslt.candidates(Gemm(8, 8, 8), 0)):
        with pytest.raises(BaselineUnavailableError, match=r"pip install 'nvidia-cublas==13\.\*'"):
            use()
