"""A consumer's loop over k. One group of products stays in flight while the next is issued."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tuner.intrinsics import hopper, wgmma
from tuner.intrinsics.elementwise import float_op
from tuner.intrinsics.emit import T, Value, assign, loop, ptx, register, registers, u32, when
from tuner.rules.wgmma import block_scales
from tuner.rules.wgmma.block import PipelineState
from tuner.rules.wgmma.block_scales import SumPlace
from tuner.rules.wgmma.fragments import FRAGMENT_K, Fragment, fragments_of
from tuner.rules.wgmma.layout import WARP_THREADS, Layout
from tuner.rules.wgmma.operand import OperandTile
from tuner.rules.wgmma.rounding import widened
from tuner.rules.wgmma.work import Work

_DESCRIPTOR_ADDRESS_MASK = 0x3FFFF
_LEAST_SPAN_AHEAD = 64  # columns that share a scale


def accumulators_of(layout: Layout) -> list[list[Value]]:
    """A list for each 64 rows of a consumer's, and then the same for the up's half."""
    count, dtype = layout.decisions.columns // 2, layout.instruction.accumulator
    if layout.instruction.sums_halves:
        count, dtype = count // 2, "uint32"
    return [registers("accumulators", count, dtype) for _ in range(layout.halves * layout.row_blocks)]


def empty_arrivals(layout: Layout) -> int:
    """Each consumer warp of the cluster arrives once. Under block scales, this block's do in each lane."""
    of_a_warp = sharers = layout.decisions.sharers
    if layout.gemm.block_scales:
        of_a_warp = WARP_THREADS + sharers * (sharers > 1)
    return 4 * layout.sharing_consumers * of_a_warp


def multiply(
    pipeline: PipelineState,
    work: Work,
    accumulators: list[list[Value]],
    share: Value,
    meanwhile: Callable[[Value], None],
    issued: Callable[[], None],
) -> list[list[Value]]:
    """Sums a consumer's `share` of a tile in `accumulators`, and returns the sums, each 32 bits wide.

    `meanwhile` runs in each step, behind its products, and `issued` follows the last wgmma.
    """
    products = _kind_of(pipeline.block.layout)(pipeline, work, accumulators, share)
    with loop("step", work.steps) as step:
        products.take_stage(step)
        meanwhile(step)
    issued()
    return products.finish()


def _kind_of(layout: Layout) -> type["_FromShared"]:
    if layout.gemm.promotes:
        return _PromotedAhead if _reads_ahead(layout) else _Promoted
    return _FromRegisters if layout.demands.in_registers else _FromShared


def _reads_ahead(layout: Layout) -> bool:
    """Whether the tile is bound by its products, and a stage has few scales for a thread."""
    d = layout.decisions
    if not layout.gemm.block_scales or layout.copies or d.tile_k > wgmma.PROMOTED_K:
        return False
    span = layout.scale_table.down_and_across(d.swap, 0)[1].span
    return d.consumers == layout.sharing_consumers == 2 and d.stages > 2 and span >= _LEAST_SPAN_AHEAD


def multiply_chained(
    pipeline: PipelineState, work: Work, accumulators: list[list[Value]], middle: list[list[Value]]
) -> list[list[Value]]:
    """One chunk of a chain's output. `middle` has the fragments of each 64 rows of the first result."""
    d, products = pipeline.block.layout.decisions, _FromShared(pipeline, work, accumulators[: len(middle)], 0)
    for step, first in enumerate(range(0, d.tile_n, d.tile_k)):
        pipeline.wait(pipeline.full)
        with products.group():
            for k, index in itertools.product(
                range(first, d.tile_n, FRAGMENT_K)[: d.tile_k // FRAGMENT_K], range(len(middle))
            ):
                products.issue(index, k - first, int(k > 0), middle[index][k // 4 :][:4])
        products.release_previous(step > 0)
        pipeline.advance()
    return products.finish()


class _FromShared:
    """Both operands are read where they arrive."""

    def __init__(
        self, pipeline: PipelineState, work: Work, accumulators: list[list[Value]], share: Value
    ) -> None:
        self.pipeline, self.block, self.accumulators = pipeline, pipeline.block, accumulators
        self.layout = layout = pipeline.block.layout
        left, right = layout.left, layout.right
        if not layout.demands.in_registers:
            share_offset = share * left.offset(layout.consumer_rows, 0)
            self._left = _Descriptors(left, self.block.shared + u32(layout.offsets[left.name] + share_offset))
        offset = layout.offsets[right.name]
        if layout.shares_diagonal:
            offset = T.Select(work.left < work.top, offset, layout.offsets[left.name])
        self._right = _Descriptors(right, self.block.shared + u32(offset))
        self._previous = register("previous", 0, "uint32")
        self._fetched_in = layout.scheduler.staggered(work) if layout.decisions.fold_norm else None
        self._offsets = dict.fromkeys("ab", pipeline.stage * layout.stage_bytes)

    def take_stage(self, step: Value) -> None:
        """Waits for a stage, multiplies it and moves on."""
        self.pipeline.wait(self.pipeline.full)
        if self.layout.copies:
            hopper.fence_async_proxy()
        if self._fetched_in:  # A is not in the stage, but among the held rows
            self._offsets["a"] = self._fetched_in(step) * self.layout.a.bytes
        self.step(step)
        self.pipeline.advance()

    def step(self, step: Value) -> None:
        with self.group():
            for k in range(0, self.layout.decisions.tile_k, self.layout.instruction.k):
                for index in range(len(self.accumulators)):
                    # The first product overwrites, so nothing is zeroed.
                    self.issue(index, k, 1 if k else step)
        self.release_previous(step > 0)

    def finish(self) -> list[list[Value]]:
        ptx("wgmma.wait_group.sync.aligned", 0)
        self.release(self._previous)
        for rows in self.accumulators:
            hopper.pin(self.layout.instruction, rows)
        if not self.layout.instruction.sums_halves:
            return self.accumulators
        return [
            [widened(word, "float16", at) for word in rows for at in range(2)] for rows in self.accumulators
        ]

    @contextmanager
    def group(self) -> Iterator[None]:
        """Encloses a group of products. Afterwards, all groups before it have finished."""
        with self.committed():
            yield
        ptx("wgmma.wait_group.sync.aligned", 1)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Encloses a group of products, and waits for none."""
        ptx("wgmma.fence.sync.aligned")
        yield
        ptx("wgmma.commit_group.sync.aligned")

    def issue(self, index: int, k: int, accumulate: Value, fragment: Fragment | None = None) -> None:
        self.issue_into(self.accumulators[index], index, 0, k, accumulate, fragment)

    def issue_into(
        self,
        sums: list[Value],
        index: int,
        column: int,
        k: int,
        accumulate: Value,
        fragment: Fragment | None = None,
    ) -> None:
        """The product that belongs to accumulators number `index`, from `column` on."""
        layout, (half, row_block) = self.layout, divmod(index, self.layout.row_blocks)
        left = fragment or self._left.at(self._offsets[layout.left.name], half, row_block * wgmma.ROWS, k)
        right = self._right.at(self._offsets[layout.right.name], half, column, k)
        transposed = not layout.left.k_contiguous, not layout.right.k_contiguous
        hopper.wgmma(layout.instruction, sums, left, right, accumulate, transposed)

    def release_previous(self, there_is_one: Value) -> None:
        layout, d = self.layout, self.layout.decisions
        if layout.demands.in_registers and d.sharers > 1 and d.tile_k > 2 * layout.fragment_k:
            # With a branch among so many groups of products, ptxas would serialise them.
            lane = T.Select(there_is_one, self.block.lane, d.sharers)
            hopper.mbarrier_arrive_everywhere(self._previous, lane, d.sharers)
        else:
            with when(there_is_one):
                self.release(self._previous)
        assign(self._previous, self.pipeline.empty)

    def release(self, barrier: Value) -> None:
        hopper.mbarrier_arrive_everywhere(barrier, self.block.lane, self.layout.decisions.sharers)


class _FromRegisters(_FromShared):
    """A part of the left operand is prepared while the one before is multiplied and the next is read."""

    def __init__(
        self, pipeline: PipelineState, work: Work, accumulators: list[list[Value]], share: Value
    ) -> None:
        super().__init__(pipeline, work, accumulators, share)
        self._fragments = fragments_of(self.block, work, share * self.layout.consumer_rows)

    def step(self, step: Value) -> None:
        layout, span = self.layout, self.layout.fragment_k
        parts = [range(first, first + span, FRAGMENT_K) for first in range(0, layout.decisions.tile_k, span)]
        halves = layout.halves if layout.decisions.swap else 1
        blocks = list(itertools.product(range(halves), range(0, layout.consumer_rows, wgmma.ROWS)))
        loads = (
            [self._fragments.load(self.pipeline.address, step, *each, ks) for each in blocks] for ks in parts
        )
        if layout.decisions.early_reads:  # ptxas would put each read just before its first use
            loads = (each for each in list(loads))
        following = next(loads)
        for ks in parts:
            loaded, following = following, next(loads, [])
            fragments = [prepare() for prepare in loaded]
            with self.group():
                for (at, k), index in itertools.product(enumerate(ks), range(len(self.accumulators))):
                    self.issue(index, k, 1 if k else step, fragments[index % len(blocks)][at])
            if ks is parts[0]:
                self.release_previous(step > 0)


class _ShortSum(NamedTuple):
    """The products of one 128 of K, for a run of columns."""

    place: SumPlace
    sums: list[Value]


class _Promoted(_FromShared):
    """Each short sum is waited for and added to the accumulators, times its block scales if it has any.

    Other consumers multiply meanwhile, and so does this one if it has registers for a second short sum.
    """

    def __init__(
        self, pipeline: PipelineState, work: Work, accumulators: list[list[Value]], share: Value
    ) -> None:
        super().__init__(pipeline, work, accumulators, share)
        self._share = share
        for total in itertools.chain(*accumulators):
            assign(total, 0.0)

    def step(self, step: Value) -> None:
        for part, in_flight, is_last in self._started():
            factors = []
            if self.layout.gemm.block_scales:  # they are read while the products run
                scales = block_scales.Scales(self.pipeline, self._share, [part.place])
                scales.read()
                factors = scales.factors(part.place)
            self._await(part, in_flight)
            if is_last:
                self.release(self.pipeline.empty)
            self._promote(part, factors)

    def _places(self) -> list[SumPlace]:
        layout, d = self.layout, self.layout.decisions
        depths, columns = range(d.tile_k // wgmma.PROMOTED_K), range(0, d.columns, layout.promoted_columns)
        return [SumPlace(*at) for at in itertools.product(depths, range(len(self.accumulators)), columns)]

    def _started(self) -> Iterator[tuple[_ShortSum, int, bool]]:
        """Yields each of a stage's short sums, how many are in flight behind it, and if it is the last."""
        layout = self.layout
        count, ahead = layout.promoted_columns // 2, layout.short_sums - 1
        shorts = itertools.cycle(
            [registers("short_sums", count, "float32") for _ in range(layout.short_sums)]
        )
        parts = [_ShortSum(place, short) for place, short in zip(self._places(), shorts, strict=False)]
        for part in parts[:ahead]:
            self._start(part)
        for number, part in enumerate(parts):
            if number + ahead < len(parts):
                self._start(parts[number + ahead])
            yield part, min(ahead, len(parts) - 1 - number), part is parts[-1]

    def _start(self, part: _ShortSum) -> None:
        depth, joins, column = part.place
        with self.committed():
            for k in range(0, wgmma.PROMOTED_K, self.layout.instruction.k):
                self.issue_into(part.sums, joins, column, depth * wgmma.PROMOTED_K + k, int(k > 0))

    def _await(self, part: _ShortSum, in_flight: int) -> None:
        ptx("wgmma.wait_group.sync.aligned", in_flight)
        hopper.pin(self.layout.instruction, part.sums)

    def _promote(self, part: _ShortSum, factors: list[Value]) -> None:
        totals = self.accumulators[part.place.joins][part.place.column // 2 :][: len(part.sums)]
        for total, term, factor in itertools.zip_longest(totals, part.sums, factors):
            assign(total, total + term if factor is None else float_op("fma", term, factor, total))
        hopper.pin(self.layout.instruction, totals)

    def release(self, barrier: Value) -> None:
        """Each lane has read block scales, and the sanitizer takes no lane's word for another's reads."""
        if self.layout.gemm.block_scales:
            ptx("mbarrier.arrive.shared.b64", barrier, u32(1))
        if not self.layout.gemm.block_scales or self.layout.decisions.sharers > 1:
            super().release(barrier)

    def finish(self) -> list[list[Value]]:
        return self.accumulators


class _PromotedAhead(_Promoted):
    """The wait for the next stage and the reading of its scales hide behind this stage's last products.

    So only the promotion lies between a consumer's short sums, which the other's products must cover.
    """

    def __init__(
        self, pipeline: PipelineState, work: Work, accumulators: list[list[Value]], share: Value
    ) -> None:
        super().__init__(pipeline, work, accumulators, share)
        self._steps = work.steps
        self._scales = block_scales.Scales(pipeline, share, self._places())
        self._meet_next_stage(self._steps > 0)

    def take_stage(self, step: Value) -> None:
        empty = register("empty", self.pipeline.empty, "uint32")
        for part, in_flight, is_last in self._started():
            factors = self._scales.factors(part.place)
            if is_last:
                self.pipeline.advance()
                self._meet_next_stage(step + 1 < self._steps)
            self._await(part, in_flight)
            if is_last:
                self.release(empty)
            self._promote(part, factors)

    def _meet_next_stage(self, there_is_one: Value) -> None:
        with when(there_is_one):
            self.pipeline.wait(self.pipeline.full)
            self._scales.read()


class _Descriptors:
    """The matrix descriptors of the pieces of an operand, whose first stage is at `address`."""

    def __init__(self, tile: OperandTile, address: Value) -> None:
        self.tile = tile
        low, self.high = wgmma.descriptor_fields(tile.width, 16 if tile.k_contiguous else tile.slab_bytes)
        self.low = register("base", (address & u32(_DESCRIPTOR_ADDRESS_MASK)) >> u32(4) | u32(low), "uint32")

    def at(self, stage_offset: Value, half: int, outer: int, k: int) -> Value:
        (descriptor,) = registers("descriptor", 1, "uint64")
        offset = self.tile.offset(outer, k) + (half * self.tile.bytes if self.tile.name == "b" else 0)
        ptx("mov.b64", descriptor, self.low + u32(stage_offset // 16) + u32(offset // 16), u32(self.high))
        return descriptor
