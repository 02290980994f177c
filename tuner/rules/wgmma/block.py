"""What the parts of the product's kernel share: its parameters, its threads and the pipeline stages."""

from contextlib import AbstractContextManager, nullcontext

from tvm.tirx.script import builder as T

from tuner.intrinsics import hopper, tma, wgmma
from tuner.intrinsics.emit import Value, assign, register, u32, when
from tuner.rules.wgmma.layout import BARRIER_PAIR_BYTES, WARP_THREADS, Layout
from tuner.rules.wgmma.parameters import Parameters
from tuner.rules.wgmma.tensors import Tensors


class Block:
    """The running block. Making one enters the device code."""

    def __init__(self, layout: Layout, values: Parameters) -> None:
        self.layout, self.values, self.maps = layout, values, values.maps
        self.matrices = {name: values.matrix(name) for name in "abc"}  # under a split, "c" holds partial sums
        self.height, self.width, self.depth = values.m, values.width, values.depth  # of the product
        self.tensors = Tensors(layout.gemm, values)

        T.device_entry()
        index, split_index = T.cta_id([values.clusters * layout.cluster, layout.decisions.split_k])
        self.slice = split_index if layout.decisions.split_k > 1 else 0
        self.cluster, self.rank = T.truncdiv(index, layout.cluster), T.truncmod(index, layout.cluster)
        self.thread = T.thread_id([layout.threads])
        self.lane = self.thread % WARP_THREADS
        # The shuffle tells the compiler that the value is the same across a warp.
        warp = T.tvm_warp_shuffle(u32(0xFFFFFFFF), self.thread // WARP_THREADS, 0, 32, 32)
        self.warp = register("warp", warp)
        pool = T.alloc_buffer(
            [layout.shared_bytes], "uint8", scope="shared.dyn", align=tma.SHARED_ALIGNMENT_BYTES
        )
        self.shared = register("shared", T.cuda.cvta_generic_to_shared(pool.ptr_to([0])), "uint32")

    def as_a_receiver(self) -> AbstractContextManager[None]:
        """Encloses what only a block with sums to store does."""
        d = self.layout.decisions
        return when(self.rank < d.receivers) if d.receivers < d.cluster_k else nullcontext()

    @property
    def warp_row(self) -> Value:
        """The warp's first row among those of one wgmma."""
        return (self.warp & 3) * wgmma.WARP_ROWS

    @property
    def sums_barrier(self) -> Value:
        return self.full_barrier(self.layout.decisions.stages)

    def full_barrier(self, stage: Value) -> Value:
        return self.shared + u32(self.layout.barrier_offset + stage * BARRIER_PAIR_BYTES)

    def empty_barrier(self, stage: Value) -> Value:
        return self.full_barrier(stage) + u32(BARRIER_PAIR_BYTES // 2)


class PipelineState:
    """One thread's place in the pipeline. `phase` is the parity that it waits for."""

    def __init__(self, block: Block, phase: int) -> None:
        self.block, self.stages = block, block.layout.decisions.stages
        self.stage, self.phase = register("stage", 0), register("phase", phase)

    @property
    def address(self) -> Value:
        return self.block.shared + u32(self.stage * self.block.layout.stage_bytes)

    @property
    def full(self) -> Value:
        return self.block.full_barrier(self.stage)

    @property
    def empty(self) -> Value:
        return self.block.empty_barrier(self.stage)

    def wait(self, barrier: Value) -> None:
        hopper.mbarrier_wait(barrier, self.phase)

    def advance(self) -> None:
        assign(self.stage, self.stage + 1)
        with when(self.stage >= self.stages):
            assign(self.stage, 0)
            assign(self.phase, self.phase ^ 1)

    def skip(self, steps: Value) -> None:
        reached = register("reached", self.stage + steps)
        assign(self.phase, self.phase ^ (T.truncdiv(reached, self.stages) & 1))
        assign(self.stage, T.truncmod(reached, self.stages))
