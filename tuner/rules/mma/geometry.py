"""Every size that follows from a workload and the decisions."""

import math

from tuner.intrinsics.mma import LANES, MMA_M, MMAS
from tuner.plan import ceil_div
from tuner.rules.mma.decisions import WIDEST_ACCESS_BYTES, Decisions
from tuner.workload import Gemm, byte_width

ACCUMULATOR_BYTES = 4
WIDEST_DRAIN = WIDEST_ACCESS_BYTES // ACCUMULATOR_BYTES
REGISTER_SETS = 2  # of operand fragments: one is loaded while the other is multiplied
STAGING_PADDING = 8  # elements a row, so that the rows which a warp writes together start in different banks
SUM_THREADS = 256
SUM_LOADS = 8  # a thread issues this many together, and more slices are shared among lanes


class Geometry:
    """Widths of accesses are in elements. Nothing here depends on M."""

    def __init__(self, gemm: Gemm, decisions: Decisions) -> None:
        self.gemm = gemm
        self.decisions = decisions
        self.mma = MMAS[gemm.dtype]
        self.operand_bytes = byte_width(gemm.dtype)
        self.threads = decisions.warps * LANES
        self.tile_m = decisions.tile_m
        self.tile_n = decisions.tile_n
        self.tile_k = decisions.k_steps * self.mma.k
        self.column_tiles = ceil_div(gemm.n, self.tile_n)
        self.k_tiles = ceil_div(gemm.k, self.tile_k)
        self.slice_tiles = ceil_div(self.k_tiles, decisions.split_k)
        self.slices = ceil_div(self.k_tiles, self.slice_tiles)  # the last may be short, but never empty
        self.a_width = self._width(gemm.k, self.operand_bytes)
        self.b_width = self._width(gemm.b_row_length, self.operand_bytes)

    def _width(self, row_length: int, element_bytes: int) -> int:
        """It divides the row, so that an access lies wholly inside the matrix or wholly outside."""
        return math.gcd(row_length, max(1, self.decisions.max_alignment // element_bytes))

    @property
    def c_width(self) -> int:
        """The pass that adds up slices writes single elements."""
        if self.slices > 1:
            return 1
        return min(self._width(self.gemm.n, byte_width(self.gemm.out_dtype)), WIDEST_DRAIN)

    @property
    def drain_width(self) -> int:
        """Of the first kernel's stores. The workspace is padded to whole tiles."""
        return WIDEST_DRAIN if self.slices > 1 else self.c_width

    @property
    def a_copies(self) -> int:
        """Of one thread, for one stage."""
        return ceil_div(self.tile_m * self.tile_k, self.threads * self.a_width)

    @property
    def b_copies(self) -> int:
        return ceil_div(self.tile_n * self.tile_k, self.threads * self.b_width)

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k * self.operand_bytes

    @property
    def shared_bytes(self) -> int:
        """The ring's memory later stages each warp's results, one row of fragments at a time."""
        staging = self.decisions.warps * MMA_M * (self.decisions.warp_n + STAGING_PADDING) * ACCUMULATOR_BYTES
        return max(self.decisions.stages * self.stage_bytes, staging)

    @property
    def partials_per_row_tile(self) -> int:
        return self.tile_m * self.slices * self.column_tiles * self.tile_n

    @property
    def sum_lanes(self) -> int:
        """The threads that add up one element's slices: a power of two."""
        return min(LANES, 1 << (ceil_div(self.slices, SUM_LOADS) - 1).bit_length())
