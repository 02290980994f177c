"""What to compute."""

from tuner.workload.dtypes import DTYPE_BITS, byte_width, canonical_dtype, is_integer
from tuner.workload.gemm import COLUMNS, Gemm
from tuner.workload.support import untunable

__all__ = ["COLUMNS", "DTYPE_BITS", "Gemm", "byte_width", "canonical_dtype", "is_integer", "untunable"]
