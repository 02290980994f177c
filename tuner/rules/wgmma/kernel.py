"""Puts the parts together: consumer warpgroups first, then the producer."""

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tuner.intrinsics import hopper, wgmma
from tuner.intrinsics.emit import Value, ptx, registers, u32, when
from tuner.rules.wgmma.block import Block, Ring
from tuner.rules.wgmma.epilogue import Epilogue
from tuner.rules.wgmma.launch import PRODUCT_NAME, SUM_NAME
from tuner.rules.wgmma.layout import REGISTERS_MOVED, Layout, Store
from tuner.rules.wgmma.loader import produce
from tuner.rules.wgmma.mainloop import multiply
from tuner.rules.wgmma.reduction import emit_workspace_sum, sum_in_cluster


def emit_module(layout: Layout) -> tvm.IRModule:
    emitters = {PRODUCT_NAME: _emit_product} | (
        {SUM_NAME: emit_workspace_sum} if layout.decisions.split_k > 1 else {}
    )
    functions = {}
    for name, emit in emitters.items():
        with IRBuilder() as builder, T.prim_func():
            T.func_name(name)
            emit(layout)
        functions[name] = builder.get()
    return tvm.IRModule(functions)


def _emit_product(layout: Layout) -> None:
    block = Block(layout)
    _set_up(block)
    # `setmaxnreg` needs a register cap at entry, and each role in one branch of a single if.
    with T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1}), T.If(block.warp >= layout.consumer_warps):
        with T.Then():
            if layout.moves_registers:
                ptx("setmaxnreg.dec.sync.aligned.u32", REGISTERS_MOVED[layout.decisions.consumers][0])
            with when(block.warp <= layout.consumer_warps), when(T.cuda.elect_sync() != 0):
                produce(block)
            if layout.decisions.cluster_k > 1:
                T.evaluate(T.cuda.warp_sync())
                hopper.cluster_barrier()  # the one before the sums
        with T.Else():
            if layout.moves_registers:
                ptx("setmaxnreg.inc.sync.aligned.u32", layout.register_limit)
            _consume(block)


def _set_up(block: Block) -> None:
    layout = block.layout
    with when(block.warp >= layout.consumer_warps), when(block.lane < 1):
        for tensor_map in (block.a_map, block.b_map, *([block.c_map] if layout.store is Store.TMA else [])):
            ptx("prefetch.tensormap", tensor_map)
    with when(block.warp < 1), when(block.lane < layout.decisions.stages):
        hopper.mbarrier_init(block.full_barrier(block.lane), 1)
        hopper.mbarrier_init(block.empty_barrier(block.lane), 4 * layout.sharing_consumers * layout.sharers)
        if layout.sums_bytes:
            with when(block.lane < 1):
                hopper.mbarrier_init(block.sums_barrier, 1)
                hopper.mbarrier_expect(block.sums_barrier, layout.sums_bytes)
    hopper.publish_mbarriers(layout.sharers)
    hopper.await_predecessor()


def _consume(block: Block) -> None:
    layout = block.layout
    consumer = block.warp >> 2
    ring, epilogue = Ring(block, phase=0), Epilogue(block)
    accumulators = [
        registers("accumulators", layout.decisions.tile_n // 2, layout.instruction.accumulator)
        for _ in range(layout.consumer_rows // wgmma.ROWS)
    ]
    turns = _PingPong(block, ring, consumer) if layout.decisions.ping_pong else _Cooperative(block, consumer)
    with block.tiles(turns.first_tile, turns.tile_step) as tile:
        turns.take(tile.index)
        multiply(block, ring, accumulators, turns.first_row, lambda: turns.hand_over(tile.index))
        sums, top, left = accumulators, tile.top + turns.first_row + block.slice * block.slice_rows, tile.left
        if layout.decisions.cluster_k > 1:
            sums, left = sum_in_cluster(block, accumulators), left + block.rank * layout.store_columns
        with when(block.warp < layout.storing_warps):
            for index, rows in enumerate(sums):
                epilogue.store(rows, top + index * wgmma.ROWS, left)
    epilogue.finish()


class _Cooperative:
    """Every consumer multiplies its own rows of every tile."""

    first_tile, tile_step = 0, 1

    def __init__(self, block: Block, consumer: Value) -> None:
        self.first_row = consumer * block.layout.consumer_rows

    def take(self, tile: Value) -> None:
        """The tensor cores are shared, so there is no turn to wait for."""

    def hand_over(self, tile: Value) -> None:
        """Nobody waits."""


class _PingPong:
    """Two consumers alternate, so that one's epilogue hides behind the other's products.

    Named barrier 1 + c gives consumer c its turn. The order also keeps a consumer from waiting on a stage
    a whole lap early, which its parity would not show.
    """

    first_row, tile_step = 0, 2
    _THREADS = 2 * wgmma.WARPGROUP_THREADS

    def __init__(self, block: Block, ring: Ring, consumer: Value) -> None:
        self.block, self.ring, self.consumer, self.first_tile = block, ring, consumer, consumer

    def take(self, tile: Value) -> None:
        with when(tile >= self.block.order.clusters):
            self.ring.skip(self.block.k_steps)
            ptx("bar.sync", u32(1 + self.consumer), u32(self._THREADS))

    def hand_over(self, tile: Value) -> None:
        with when(tile + self.block.order.clusters < self.block.order.tiles):
            ptx("bar.arrive", u32(2 - self.consumer), u32(self._THREADS))
