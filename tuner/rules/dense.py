"""Which workloads are a product of dense matrices, and at most a cast."""

import functools

from tuner.workload import Gemm

_OUTPUTS = {"float16": ("float16", "float32"), "bfloat16": ("bfloat16", "float32"), "int8": ("int32",)}
_FREE_COLUMNS = {"dtype", "out_dtype", "b_layout", "constant_b", "batch_invariant"}


@functools.lru_cache(maxsize=256)
def is_dense_product(gemm: Gemm) -> bool:
    return gemm.out_dtype in _OUTPUTS.get(gemm.dtype, ()) and gemm.options().keys() <= _FREE_COLUMNS
