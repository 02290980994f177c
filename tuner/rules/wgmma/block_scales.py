"""Block scales: a warp of their own copies them in beside each stage, and consumers read them from there.

They come by cp.async, which takes any strides and leaves the thread that issues TMA no more to do. Where a
whole warpgroup gathers A, that copies them too.
"""

import functools
import itertools
from typing import NamedTuple

from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, hopper, wgmma
from tuner.intrinsics.elementwise import float_op
from tuner.intrinsics.emit import Value, loop, register, registers, u32, when
from tuner.plan import ceil_div
from tuner.rules.wgmma.block import Block, PipelineState
from tuner.rules.wgmma.layout import WARP_THREADS
from tuner.rules.wgmma.scale_table import SCALE_BYTES, VECTOR_SCALES, Strip
from tuner.rules.wgmma.work import Work
from tuner.workload.scaling import A_SCALES, B_SCALES, BLOCK

_VECTOR_BYTES = VECTOR_SCALES * SCALE_BYTES


def produce(block: Block) -> None:
    """Emits the warp that copies scales. Those of rows, columns or K outside the product arrive as zeros."""
    layout, pipeline = block.layout, PipelineState(block, phase=1)
    blocks = layout.decisions.tile_k // BLOCK
    with layout.scheduler.work(block) as work:
        fetched_in, source = layout.scheduler.staggered(work), Source(block, work)
        with when(work.tile < block.values.clusters):
            source.prefetch_b(work.first_step * blocks, work.steps * blocks)
        with loop("step", work.steps) as step:
            first = source.first_block(fetched_in(step))
            pipeline.wait(pipeline.empty)
            with when(step < 1):  # here, so that the addresses are worked out before it
                hopper.await_predecessor()
            source.copy(pipeline, first)
            copies.arrive_after_copies(pipeline.full)
            pipeline.advance()
    copies.wait_for_copies()


def _table_address(pipeline: PipelineState, depth: int) -> Value:
    layout = pipeline.block.layout
    first = layout.tables_offset + depth * layout.scale_table.bytes
    return pipeline.block.shared + u32(pipeline.stage * layout.tables_bytes + first)


class Source:
    """One tile's scales in global memory."""

    def __init__(self, block: Block, work: Work) -> None:
        self._block, self._work, self._table = block, work, block.layout.scale_table
        self._k_blocks = T.truncdiv(block.depth, BLOCK)
        self._stage_blocks = block.layout.decisions.tile_k // BLOCK
        self._threads = wgmma.WARPGROUP_THREADS if block.layout.copies else WARP_THREADS
        self._thread = block.thread % self._threads
        self._passes = range(0, self._table.a.entries, self._threads)
        places = {first: work.corner.moved(self._thread + first, 0) for first in self._passes}
        self._tokens = {
            at: block.tensors.token(place) for at, place in places.items() if block.layout.gemm.top_k
        }
        is_tall = len(self._passes) > 1 and not self._tokens
        self._has_vectors = self._lie_in_vectors() if is_tall else None

    def first_block(self, step: Value) -> Value:
        return register("first_block", (self._work.first_step + step) * self._stage_blocks)

    def prefetch_b(self, first: Value, count: Value) -> None:
        """Calls B's scales into the L2, which needs no wait, since the L2 sees what is written later."""
        block, tile_n = self._block, self._block.layout.decisions.tile_n
        columns = sorted({*range(0, tile_n, BLOCK), tile_n - self._table.b[0].span})
        with loop("ahead", T.truncdiv(count + WARP_THREADS - 1, WARP_THREADS)) as turn:
            k_block = first + turn * WARP_THREADS + block.lane
            for half, column in itertools.product(range(block.layout.halves), columns):
                copies.prefetch_line(*self._of_b(half, column, k_block))

    def copy(self, pipeline: PipelineState, first_block: Value) -> None:
        for depth in range(self._stage_blocks):
            self._copy_table(_table_address(pipeline, depth), first_block + depth)

    def _copy_table(self, table: Value, k_block: Value) -> None:
        if self._has_vectors is None:
            self._copy_of_a(table, k_block)
        else:
            with T.If(self._has_vectors):
                with T.Then():
                    self._copy_vectors_of_a(table, k_block)
                with T.Else():
                    self._copy_of_a(table, k_block)
        for half, strip in enumerate(self._table.b):
            # Unrolled, a long strip's addresses would not fit in a producer's registers.
            with loop("scales", ceil_div(strip.entries, self._threads)) as turn:
                first = turn * self._threads
                column = (first + self._thread) * strip.span
                self._copy(table, strip, first, *self._of_b(half, column, k_block))

    def _lie_in_vectors(self) -> Value:
        """Whether the tile's rows all exist, and their scales lie side by side and aligned."""
        block, top = self._block, self._work.top
        strides = block.tensors.placed(A_SCALES)
        is_whole = self._work.corner.end(block.height) - top >= self._table.a.entries
        is_aligned = (self._address(A_SCALES, top, 0) | strides.column) & (_VECTOR_BYTES - 1) == 0
        are_vectors = T.And(is_whole, T.And(strides.row == SCALE_BYTES, is_aligned))
        return register("has_vectors", T.Select(are_vectors, 1, 0)) > 0

    def _copy_of_a(self, table: Value, k_block: Value) -> None:
        for first in self._passes:
            self._copy(table, self._table.a, first, *self._of_a(first, k_block))

    def _copy_vectors_of_a(self, table: Value, k_block: Value) -> None:
        """These take a quarter of the instructions, and pass by the L1, which wgmma keeps busy."""
        strip, own = self._table.a, self._thread * _VECTOR_BYTES
        source = self._address(A_SCALES, self._work.top, k_block) + own.astype("int64")
        for first in range(0, strip.entries * SCALE_BYTES, self._threads * _VECTOR_BYTES):
            with when(first + own < strip.entries * SCALE_BYTES):
                target = table + u32(strip.offset + first + own)
                copies.copy_async(target, source + first, _VECTOR_BYTES, k_block < self._k_blocks)

    def _copy(self, table: Value, strip: Strip, first: Value, source: Value, inside: Value) -> None:
        entry = first + self._thread
        with when(entry < strip.entries):
            copies.copy_async(table + u32(strip.offset + entry * SCALE_BYTES), source, SCALE_BYTES, inside)

    def _of_a(self, first: int, k_block: Value) -> tuple[Value, Value]:
        """The address of the thread's scale from the tile's row `first` on, and whether there is one."""
        if (token := self._tokens.get(first)) is not None:
            inside = T.And(token < u32(self._block.height), k_block < self._k_blocks)
            return self._address(A_SCALES, token, k_block), inside
        row, end = self._work.top + self._thread, self._work.corner.end(self._block.height)
        address = self._address(A_SCALES, row, k_block) + self._block.tensors.placed(A_SCALES).row * first
        return address, T.And(end - row > first, k_block < self._k_blocks)

    def _of_b(self, half: int, column: Value, k_block: Value) -> tuple[Value, Value]:
        column, gemm = self._work.left + column, self._block.layout.gemm
        row = T.truncdiv(2 * column if gemm.interleaved_gate else column + half * gemm.width, BLOCK)
        inside = T.And(column < self._block.width, k_block < self._k_blocks)
        address = self._address(B_SCALES, row, k_block)
        if (expert := self._work.corner.expert) is not None:
            address += expert.astype("int64") * self._block.tensors.placed(B_SCALES).batch
        return address, inside

    def _address(self, name: str, row: Value, k_block: Value) -> Value:
        strides = self._block.tensors.placed(name)
        along_k = u32(k_block).astype("int64") * strides.column  # unsigned, it takes half the instructions
        return strides.address + row.astype("int64") * strides.row + along_k


class SumPlace(NamedTuple):
    """Where a short sum belongs."""

    depth: int  # which 128 of the stage
    joins: int  # the number of the accumulators to which it is added
    column: int


class Scales:
    """Registers for a consumer thread's scales of some short sums."""

    def __init__(self, pipeline: PipelineState, share: Value, places: list[SumPlace]) -> None:
        self._pipeline, self._layout, self._share = pipeline, pipeline.block.layout, share
        self._loads: list[tuple[list[Value], Value]] = []
        of_rows, of_columns = functools.cache(self._of_rows), functools.cache(self._of_columns)
        self._scales = {}
        for place in places:
            half, row_block = divmod(place.joins, self._layout.row_blocks)
            down, across = self._layout.scale_table.down_and_across(self._layout.decisions.swap, half)
            by_row = of_rows(place.depth, down, row_block)
            self._scales[place] = by_row, of_columns(place.depth, across, place.column), across.span

    def read(self) -> None:
        """Fills them from the present stage, which must not be released until this has run."""
        for targets, address in self._loads:
            copies.load_shared(targets, address)

    def factors(self, place: SumPlace) -> list[Value]:
        """The product of both scales, for each of a thread's sums."""
        of_rows, of_columns, span = self._scales[place]

        @functools.cache
        def product(low: int, first: int) -> Value:
            both = float_op("mul", of_rows[low], of_columns[first])
            return register("factor", both, "float32")

        positions = (wgmma.accumulator_position(0, at) for at in range(self._layout.promoted_columns // 2))
        return [product(low // 8 % len(of_rows), (place.column + at) // span) for low, at in positions]

    def _of_rows(self, depth: int, strip: Strip, row_block: int) -> list[Value]:
        """The scales of a thread's two rows, or the one that its warp's rows share."""
        block, layout = self._pipeline.block, self._layout
        row = self._share * layout.consumer_rows + row_block * wgmma.ROWS + block.warp_row
        if layout.decisions.rows < wgmma.ROWS:  # the warps that store nothing stay within the table too
            row = T.min(row, layout.decisions.rows - wgmma.WARP_ROWS)
        rows = [row] if strip.span >= wgmma.WARP_ROWS else [row + block.lane // 4 + low for low in (0, 8)]
        return [self._declare(depth, strip, T.truncdiv(row, strip.span), 1)[0] for row in rows]

    def _of_columns(self, depth: int, strip: Strip, column: int) -> dict[int, Value]:
        """A thread's scales for a run of columns, by the entries that they are for the first lane."""
        columns, lane = range(column, column + self._layout.promoted_columns), self._pipeline.block.lane
        scales: dict[int, Value] = {}
        if strip.span == 1:
            for first in columns[:: wgmma.COLUMN_STEP]:
                scales.update(enumerate(self._declare(depth, strip, first + lane % 4 * 2, 2), first))
            return scales
        first, last = columns[0] // strip.span, columns[-1] // strip.span
        while first <= last:
            count = 1 if first % 2 or first == last else 2
            count = VECTOR_SCALES if first % VECTOR_SCALES == 0 and last - first > 1 else count
            scales.update(enumerate(self._declare(depth, strip, first, count), first))
            first += count
        return scales

    def _declare(self, depth: int, strip: Strip, entry: Value, count: int) -> list[Value]:
        scales, table = registers("scales", count, "float32"), _table_address(self._pipeline, depth)
        self._loads.append((scales, table + u32(strip.offset + entry * SCALE_BYTES)))
        return scales
