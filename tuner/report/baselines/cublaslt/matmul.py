"""cuBLASLt's algorithms, as candidates for one workload."""

import ctypes
import functools
import weakref
from collections import Counter
from typing import Any

from tuner.errors import CudaError
from tuner.measure.contender import Operands
from tuner.report.baselines.candidate import BaselineUnavailableError, Candidate
from tuner.report.baselines.cublaslt.binding import Constant, HeuristicResult, call
from tuner.report.baselines.cublaslt.names import algorithm_name
from tuner.report.baselines.scope import out_of_scope
from tuner.workload import Gemm, is_integer

ALGORITHMS = 32
WORKSPACE_BYTES = 64 * 2**20  # twice what NVIDIA recommends for Hopper

_TYPES = {
    "float16": Constant.CUDA_R_16F,
    "bfloat16": Constant.CUDA_R_16BF,
    "float32": Constant.CUDA_R_32F,
    "int8": Constant.CUDA_R_8I,
    "int32": Constant.CUDA_R_32I,
}
_COMPUTE_TYPES = {"float32": Constant.CUBLAS_COMPUTE_32F, "int32": Constant.CUBLAS_COMPUTE_32I}


def candidates(gemm: Gemm, stream: int) -> list[Candidate]:
    """The heuristic's default choice, and then the rest of its best."""
    if reason := out_of_scope(gemm):
        raise BaselineUnavailableError(reason)
    try:
        matmul = _Matmul(gemm, stream)
        # Nothing promises that a long list starts with the answer to a request for one.
        asked = [*matmul.heuristic(1), *matmul.heuristic(ALGORITHMS)]
        results = list({bytes(result.algo): result for result in asked}.values())
        names = _numbered([algorithm_name(result.algo) for result in results])
    except CudaError as error:
        raise BaselineUnavailableError(f"cuBLASLt cannot run {gemm}: {error}") from error
    if not results:
        raise BaselineUnavailableError(f"cuBLASLt has no algorithm for {gemm}")
    return [
        Candidate(name, result.workspaceSize, functools.partial(matmul.launch, result))
        for name, result in zip(names, results, strict=True)
    ]


def _numbered(names: list[str]) -> list[str]:
    """Algorithms can differ in options that their names leave out."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return unique


@functools.cache
def _handle() -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    call("cublasLtCreate", handle)
    return handle


class _Matmul:
    """cuBLASLt is column-major, so it is asked for Cᵀ = Bᵀ · Aᵀ, which lies in the same memory."""

    def __init__(self, gemm: Gemm, stream: int) -> None:
        self._stream = stream
        scalar = ctypes.c_int32 if is_integer(gemm.dtype) else ctypes.c_float
        self._one, self._zero = ctypes.pointer(scalar(1)), ctypes.pointer(scalar(0))

        compute = gemm.compute_dtype
        self._operation = self._create("MatmulDesc", _COMPUTE_TYPES[compute], _TYPES[compute])
        is_nk = gemm.b_layout == "nk"
        transpose = ctypes.c_int32(Constant.CUBLAS_OP_T if is_nk else Constant.CUBLAS_OP_N)
        _set("MatmulDesc", self._operation, Constant.CUBLASLT_MATMUL_DESC_TRANSA, transpose)

        self._b = self._layout(gemm.dtype, gemm.b_row_length, gemm.n if is_nk else gemm.k)
        self._a = self._layout(gemm.dtype, gemm.k, gemm.m)
        self._c = self._layout(gemm.out_dtype, gemm.n, gemm.m)
        self._preference = self._preferences(gemm)

    def heuristic(self, most: int) -> list[HeuristicResult]:
        results, count = (HeuristicResult * most)(), ctypes.c_int()
        problem = self._operation, self._b, self._a, self._c, self._c
        call("cublasLtMatmulAlgoGetHeuristic", _handle(), *problem, self._preference, most, results, count)
        return [each for each in results[: count.value] if each.state == Constant.CUBLAS_STATUS_SUCCESS]

    def launch(self, result: HeuristicResult, operands: Operands) -> None:
        inputs, output = (operands.b, self._b, operands.a, self._a), (operands.c, self._c)
        arithmetic = self._operation, self._one, *inputs, self._zero, *output, *output
        workspace = operands.workspace, result.workspaceSize
        call("cublasLtMatmul", _handle(), *arithmetic, result.algo, *workspace, self._stream)

    def _layout(self, dtype: str, row_length: int, rows: int) -> ctypes.c_void_p:
        """Our rows are its columns."""
        return self._create("MatrixLayout", _TYPES[dtype], row_length, rows, row_length)

    def _preferences(self, gemm: Gemm) -> ctypes.c_void_p:
        """The alignments stay at their default of 256 bytes, which our base addresses have."""
        schemes = (
            Constant.CUBLASLT_REDUCTION_SCHEME_MASK
            if gemm.out_dtype == gemm.compute_dtype  # then adding up in the output's type loses nothing
            else Constant.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
        )
        preference = self._create("MatmulPreference")
        for attribute, value in (
            (Constant.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_BYTES)),
            (Constant.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, ctypes.c_uint32(schemes)),
        ):
            _set("MatmulPreference", preference, attribute, value)
        return preference

    def _create(self, kind: str, *arguments: int) -> ctypes.c_void_p:
        descriptor = ctypes.c_void_p()
        call(f"cublasLt{kind}Create", descriptor, *arguments)
        weakref.finalize(self, call, f"cublasLt{kind}Destroy", descriptor)
        return descriptor


def _set(kind: str, descriptor: ctypes.c_void_p, attribute: int, value: Any) -> None:
    call(f"cublasLt{kind}SetAttribute", descriptor, attribute, ctypes.byref(value), ctypes.sizeof(value))
