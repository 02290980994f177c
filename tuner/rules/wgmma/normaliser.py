"""RMSNorm inside the product: the consumers normalise their tile's rows of A into shared memory.

Every block does so for itself while its weights arrive, which pays only for a few rows.
"""

from abc import ABC, abstractmethod

from tuner.intrinsics import hopper, tma
from tuner.intrinsics.emit import T, Value, assign, loop, ptx, register, u32, when
from tuner.rules.activations.launch import FLOAT_BYTES
from tuner.rules.activations.reductions import Team
from tuner.rules.activations.rows import Prologue, Row
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.demands import RUN
from tuner.rules.wgmma.layout import CONSUMERS_BARRIER, WARP_THREADS
from tuner.rules.wgmma.rounding import packed
from tuner.rules.wgmma.work import Work


class RowHolder(ABC):
    """Keeps something in shared memory for each row of a tile. All the consumers work it out together."""

    def __init__(self, block: Block) -> None:
        self._block, self._layout, warps = block, block.layout, block.layout.consumer_warps
        thread = block.thread % (warps * WARP_THREADS)  # this tells the compiler which runs lie within K
        self._team = Team(thread, warps, lambda: hopper.warps_meet(CONSUMERS_BARRIER, warps))
        self._held_top = register("held_top", -1)

    def hold(self, work: Work) -> None:
        """Makes the held rows those of a tile. Past M they may have anything, which reaches no output."""
        with when(work.top != self._held_top):
            with when(self._held_top >= 0):
                self._team.meet()
            assign(self._held_top, work.top)
            rows = register("rows", T.min(self._block.height - work.top, self._layout.decisions.tile_m))
            hopper.await_predecessor()
            self._fill(work, rows)
            self._team.meet()

    @abstractmethod
    def _fill(self, work: Work, rows: Value) -> None:
        """`rows` of the tile lie within M."""


class Normaliser(RowHolder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        gemm, (thread, warps, _) = block.layout.gemm, self._team
        firsts = [first + thread * RUN for first in range(0, gemm.k, warps * WARP_THREADS * RUN)]
        self._prologue = Prologue(gemm, block.tensors, self._team, firsts)
        self._prologue.prefetch(block.cluster < 1)
        self._is_dense = register(
            "is_dense", self._prologue.is_dense(*map(self._row, map(T.int32, (0, 1)))), "bool"
        )

    def _fill(self, work: Work, rows: Value) -> None:
        with T.If(self._is_dense):
            with T.Then(), T.If(rows > 1):
                with T.Then():
                    self._normalise(work, rows, self._layout.rows_at_once, is_dense=True)
                with T.Else():
                    self._normalise(work, rows, 1, is_dense=True)
            with T.Else():
                self._normalise(work, rows, 1, is_dense=False)
        hopper.fence_async_proxy()

    def _normalise(self, work: Work, rows: Value, at_once: int, is_dense: bool) -> None:
        """Takes so many rows at once. In place of one past the last, the last is read again."""
        layout, shared = self._layout, self._block.shared
        with loop("rows_at_once", T.truncdiv(rows + at_once - 1, at_once)) as turn:
            places = [turn * at_once + each for each in range(at_once)]
            taken = [self._row(work.top + T.min(place, rows - 1)) for place in places]
            totals = shared + u32(layout.totals_offset + places[0] * layout.consumer_warps * FLOAT_BYTES)
            results = self._prologue.results(taken, is_dense, is_dense, totals)
            for place, runs in zip(places, results, strict=True):
                with when(place < rows):
                    for first, values in runs:
                        self._store(place, first - work.first_step * layout.decisions.tile_k, values)

    def _store(self, row: Value, column: Value, values: list[Value]) -> None:
        """Keeps a run if it lies in this block's slice of K, where `column` counts from."""
        layout, tile = self._layout, self._layout.a
        byte = register("byte", column * tile.element_bytes, "uint32")
        slab, within = byte // u32(tile.width), (byte % u32(tile.width)).astype("int32")
        offset = slab * u32(tile.slab_bytes) + u32(
            layout.offsets["a"] + tma.swizzled(row, within, tile.width)
        )
        is_kept = byte < u32(layout.held_k * tile.element_bytes)
        ptx("st.shared.v4.b32", self._block.shared + offset, *packed(values, layout.gemm.dtype), pred=is_kept)

    def _row(self, index: Value) -> Row:
        return Row(index, self._block.matrices["a"].at(index, T.int32(0), 0))
