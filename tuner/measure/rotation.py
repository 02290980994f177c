"""How many copies of the operands a timing goes round, so that each has left the L2 before its turn."""

from tuner.hardware import Gpu
from tuner.plan import ceil_div
from tuner.workload import Gemm

# CUTLASS's measurement guidelines ask for twice the L2; its replacement is not strictly oldest first.
L2_MULTIPLE = 3
MAX_SETS = 1024
_ALIGNMENT_BYTES = 512  # as PyTorch's allocator gives


class Rotation:
    def __init__(self, gemm: Gemm, gpu: Gpu) -> None:
        sizes = gemm.a_bytes, gemm.b_bytes, gemm.c_bytes
        self.strides = tuple(ceil_div(size, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes)
        wanted = ceil_div(L2_MULTIPLE * gpu.l2_bytes, gemm.bytes_moved)
        self.sets = min(max(wanted, 2), MAX_SETS)
        # Operands too small to fill the L2 are pushed out of it before each lap instead.
        self.flush_bytes = L2_MULTIPLE * gpu.l2_bytes if wanted > MAX_SETS else 0

    @property
    def bytes_needed(self) -> int:
        return self.sets * sum(self.strides) + self.flush_bytes
