"""Puts the parts together: consumer warpgroups first, then the producer."""

from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, hopper, wgmma
from tuner.intrinsics.emit import Value, ptx, u32, when
from tuner.plan import Plan
from tuner.rules.wgmma import block_scales, chain, loader, reduction, sums
from tuner.rules.wgmma.block import Block, PipelineState
from tuner.rules.wgmma.fusion import Fusion, gate_and_up
from tuner.rules.wgmma.launch import PRODUCT_NAME, REPACK_NAME, SUM_NAME
from tuner.rules.wgmma.layout import TURN_BARRIER, Layout
from tuner.rules.wgmma.mainloop import accumulators_of, empty_arrivals, multiply
from tuner.rules.wgmma.mirror import Mirror
from tuner.rules.wgmma.normaliser import Normaliser
from tuner.rules.wgmma.parameters import Parameters
from tuner.rules.wgmma.repack import emit_repack
from tuner.rules.wgmma.split_norm import MeanSquares, NextA
from tuner.rules.wgmma.stores import FromRegisters, Part, Writer, store_of
from tuner.rules.wgmma.work import Place, Work


def emit_module(layout: Layout, plan: Plan) -> tvm.IRModule:
    """Emits a function for each of the plan's launches."""
    emit_sum = sums.emit_share_sum if layout.decisions.stream_k else sums.emit_slice_sum
    emitters = {PRODUCT_NAME: _emit_product, REPACK_NAME: emit_repack, SUM_NAME: emit_sum}
    steps, functions = {step.entry.removesuffix("_kernel"): step for step in plan.steps}, {}
    for name in (name for name in emitters if name in steps):
        with IRBuilder() as builder, T.prim_func():
            T.func_name(name)
            emitters[name](layout, Parameters(steps[name].arguments))
        functions[name] = builder.get()
    return tvm.IRModule(functions)


def _emit_product(layout: Layout, values: Parameters) -> None:
    block = Block(layout, values)
    _set_up(block)
    with layout.scheduler.started(block):
        reduction.announce(layout)
        _take_roles(block)


def _take_roles(block: Block) -> None:
    layout = block.layout
    # `setmaxnreg` needs a register cap at entry, and each role in one branch of a single if.
    with T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1}), T.If(block.warp >= layout.consumer_warps):
        with T.Then():
            if layout.moves_registers:
                ptx("setmaxnreg.dec.sync.aligned.u32", layout.producer_registers)
            # Scales come first, since ptxas takes what follows a lone thread as divergent.
            if layout.gemm.block_scales and not layout.copies:
                with when(block.warp == layout.consumer_warps + 1):
                    block_scales.produce(block)
            if layout.copies:
                loader.produce(block)
            else:
                with _one_thread_of(block, warp=layout.consumer_warps):
                    loader.produce(block)
            if layout.decisions.cluster_k > 1:
                T.evaluate(T.cuda.warp_sync())
                reduction.pass_cluster_barriers(layout)
        with T.Else():
            if layout.moves_registers:
                ptx("setmaxnreg.inc.sync.aligned.u32", layout.register_limit)
            _consume(block)


def _set_up(block: Block) -> None:
    layout, d = block.layout, block.layout.decisions
    if d.low_latency:
        with when(block.warp == 0):
            _touch_parameters(block)
    with _one_thread_of(block, warp=layout.consumer_warps):
        for tensor_map in block.maps.values():
            ptx("prefetch.tensormap", tensor_map)
    with _one_thread_of(block, warp=1):
        for stage in range(d.stages):
            hopper.mbarrier_init(block.full_barrier(stage), loader.full_arrivals(layout))
    with _one_thread_of(block, warp=2):
        for stage in range(d.stages):
            hopper.mbarrier_init(block.empty_barrier(stage), empty_arrivals(layout))
    if d.cluster_k > 1:
        with _one_thread_of(block, warp=3):
            hopper.mbarrier_init(block.sums_barrier, 1)
    hopper.publish_mbarriers(d.sharers)


def _touch_parameters(block: Block) -> None:
    """Brings the parameters that the first load needs into the constant cache, beside the barriers' set-up.

    The assembler drops a read that nothing uses, so they decide on a prefetch, which changes no result.
    """
    v = block.values
    bits = v.tiles | v.k_steps | v.band_tiles | v.height | v.late_release | v.a_policy.astype("int32")
    copies.prefetch_line(v.partials, bits == -1)


@contextmanager
def _one_thread_of(block: Block, warp: int) -> Iterator[None]:
    with when(block.warp == warp), when(T.cuda.elect_sync() != 0):
        yield


def _consume(block: Block) -> None:
    layout, d = block.layout, block.layout.decisions
    consumer = block.warp >> 2 if d.consumers > 1 else 0
    pipeline, store = PipelineState(block, phase=0), store_of(block)
    mirror = Mirror(block, layout.mirrored) if layout.mirrored else None
    accumulators = accumulators_of(layout)
    turns = _PingPong(block, pipeline, consumer) if d.ping_pong else _Cooperative(consumer)
    first_column = block.rank * layout.store_columns if d.receivers > 1 else 0
    own = Part(turns.share * layout.consumer_rows, first_column, d.swap)
    means = MeanSquares(block, own) if layout.gemm.finishes_norm else None
    holder = Normaliser(block) if d.fold_norm else means
    if layout.may_store_early:
        hopper.await_predecessor()
    with layout.scheduler.work(block, turns.first_tile, turns.tile_step) as work:
        if d.prefetch_b:
            loader.prefetch_first_step(block, work)
        if holder:
            holder.hold(work)
        corner = work.corner.moved(*own)
        fusion = None if d.split_k > 1 else Fusion(block, corner, means=means.values if means else None)
        if mirror:
            mirror.start(work, own)
        next_a = NextA(block, work, own) if layout.gemm.starts_norm else None
        turns.take(work)
        totals = multiply(
            pipeline, work, accumulators, turns.share, store.meanwhile, lambda: turns.hand_over(work)
        )
        if d.fused and fusion is not None:
            with chain.chunks(pipeline, work, accumulators, fusion.results(totals)) as (results, corner):
                own.write(store, results, corner)
        else:
            _finish(block, work, totals, fusion, store, own, mirror, next_a)
    store.finish()
    reduction.finish(layout)


def _finish(
    block: Block,
    work: Work,
    totals: list[list[Value]],
    fusion: Fusion | None,
    store: Writer,
    own: Part,
    mirror: Mirror | None,
    next_a: NextA | None,
) -> None:
    """Sums that are not complete go to the workspace as they are, and the epilogue is the next kernel's."""
    layout, d = block.layout, block.layout.decisions
    if layout.demands.sorts_columns:
        totals = gate_and_up(block, totals)
    if d.cluster_k > 1:
        totals = reduction.sum_in_cluster(block, totals)
    halves = [totals[first:][: layout.row_blocks] for first in range(0, len(totals), layout.row_blocks)]

    def store_results(fusion: Fusion) -> None:
        results = fusion.results(totals)
        own.write(store, next_a.store(results) if next_a else results, work.corner)
        if mirror:
            mirror.store(totals)

    with block.as_a_receiver(), when(block.warp < layout.storing_warps):
        if fusion is None:
            for half, partials in enumerate(halves):
                down = (block.slice * layout.halves + half) * block.values.slice_rows
                own.write(store, partials, work.corner.moved(down, 0))
        elif not d.stream_k:
            store_results(fusion)
        else:
            with T.If(work.tile < block.values.whole_tiles):
                with T.Then():
                    store_results(fusion)
                with T.Else():
                    for half, partials in enumerate(halves):
                        share = sums.share_of(
                            layout, block.values, work.tile, block.cluster, block.rank, half
                        )
                        own.write(
                            FromRegisters(block, share, layout.instruction.accumulator), partials, Place(0, 0)
                        )


class _Cooperative:
    """Every consumer multiplies its own rows of every tile."""

    first_tile, tile_step = 0, 1

    def __init__(self, consumer: Value) -> None:
        self.share = consumer

    def take(self, work: Work) -> None:
        """The tensor cores are shared, so there is no turn to wait for."""

    def hand_over(self, work: Work) -> None:
        """Nobody waits."""


class _PingPong:
    """Two consumers alternate, so that one's epilogue hides behind the other's products.

    A named barrier gives each its turn. The order also keeps a consumer from waiting on a stage a whole lap
    early, which its parity would not show.
    """

    share, tile_step = 0, 2
    _THREADS = 2 * wgmma.WARPGROUP_THREADS

    def __init__(self, block: Block, pipeline: PipelineState, consumer: Value) -> None:
        self.block, self.pipeline, self.consumer, self.first_tile = block, pipeline, consumer, consumer

    def take(self, work: Work) -> None:
        with when(work.tile >= self.block.values.clusters):
            self.pipeline.skip(self.block.values.k_steps)
            ptx("bar.sync", u32(TURN_BARRIER + self.consumer), u32(self._THREADS))

    def hand_over(self, work: Work) -> None:
        with when(work.tile + self.block.values.clusters < work.tiles):
            ptx("bar.arrive", u32(TURN_BARRIER + 1 - self.consumer), u32(self._THREADS))
