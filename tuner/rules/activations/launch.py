"""The launch of the kernel that prepares A, and where it leaves its results. K is compiled in."""

from tuner.plan import Call, Expr, IntExpr, Launch, Scalar, ceil_div
from tuner.rules.composition import padded
from tuner.rules.wgmma.demands import RUN
from tuner.rules.wgmma.launch import formula_arguments
from tuner.rules.wgmma.layout import WARP_THREADS
from tuner.workload import Gemm, byte_width, scaling

VECTOR_BYTES = 16
FLOAT_BYTES = 4
_THREAD_RUNS = 2  # keeps enough bytes on their way where the rows are many
_LINE_SCALES = 32  # each block's scales start a cache line
_MOST_WARPS = 32
_MOST_PIECE_WARPS = 4  # one for each scheduler, so that a few rows spread over many multiprocessors


class Preparation:
    """A block takes a row, or a piece of one if nothing depends on the whole row.

    The workspace holds the rows and then any scales, which lie along M as the products read them.
    """

    def __init__(self, gemm: Gemm) -> None:
        self.gemm = gemm
        self.name, self.result = ("quantise", "quantised") if gemm.quantise_a else ("rms_norm", "normalised")
        self.is_by_token = gemm.quantise_a and not gemm.block_scales
        self.reductions = gemm.is_normalised + self.is_by_token  # over a whole row
        warp_elements = _THREAD_RUNS * RUN * WARP_THREADS
        self.warps = min(ceil_div(gemm.k, warp_elements), self._most_warps())
        self.threads = self.warps * WARP_THREADS
        self.piece = gemm.k if self.reductions else min(gemm.k, self.warps * warp_elements)
        self.pieces = ceil_div(gemm.k, self.piece)
        # Float8 rows are padded, so that they are written in vectors at any K.
        self.pitch = gemm.k + -gemm.k % VECTOR_BYTES * gemm.quantise_a
        self.pitch_bytes = self.pitch * byte_width(gemm.after_quantiser.dtype)
        self._rows_bytes = padded(Call.m * self.pitch_bytes)
        self._scales = Call.workspace + self._rows_bytes
        self._scale_pitch = ceil_div(Call.m, _LINE_SCALES) * _LINE_SCALES

    def _most_warps(self) -> int:
        if not self.reductions:
            return _MOST_PIECE_WARPS
        is_crowded = self.gemm.quantise_a and self.gemm.k > _MOST_WARPS * WARP_THREADS * _THREAD_RUNS * RUN
        return (
            _MOST_WARPS // 2 if is_crowded else _MOST_WARPS
        )  # half the threads have twice the spare registers

    @property
    def workspace_bytes(self) -> IntExpr:
        if not self.gemm.quantise_a:
            return self._rows_bytes
        row_scales = 1 if self.is_by_token else self.gemm.k // scaling.BLOCK
        return self._rows_bytes + padded(self._scale_pitch * (row_scales * FLOAT_BYTES))

    @property
    def results(self) -> dict[Expr, IntExpr]:
        """What takes the place of the call's variables in the product's plan."""
        rows: dict[Expr, IntExpr] = {Call.a: Call.workspace, Call.a_pitch: self.pitch}
        if not self.gemm.quantise_a:
            return rows
        scales = Call.operand(scaling.TOKEN_SCALES if self.is_by_token else scaling.A_SCALES)
        column_stride = 0 if self.is_by_token else self._scale_pitch
        return rows | dict(zip(scales, (self._scales, 1, column_stride, 0), strict=True))

    def launch(self, dependent: bool) -> Launch:
        scales = (
            Scalar("scales", self._scales, 64),
            Scalar("scale_pitch", self._scale_pitch * FLOAT_BYTES, 64),
        )
        arguments = (
            Scalar("m", Call.m),
            Scalar("a", Call.a, 64),
            Scalar("a_pitch", Call.a_pitch * byte_width(self.gemm.dtype), 64),
            Scalar(self.result, Call.workspace, 64),
            *(scales if self.gemm.quantise_a else ()),
            *formula_arguments(self.gemm),
        )
        grid, block = (Call.m, self.pieces, 1), (self.threads, 1, 1)
        shared_bytes = self.reductions * self.warps * FLOAT_BYTES
        return Launch(f"{self.name}_kernel", grid, block, arguments, shared_bytes, dependent=dependent)
