"""What the parts of the kernel share: its parameters, its threads, its tiles and the ring of stages."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tuner.intrinsics import hopper, tma
from tuner.intrinsics.emit import Value, assign, register, u32, when
from tuner.rules.wgmma.layout import BARRIER_PAIR_BYTES, WARP_THREADS, Layout
from tuner.rules.wgmma.tile_order import RECIPROCAL_BITS, TileOrder, parameter_bits, tile_position


@dataclass(frozen=True)
class Tile:
    index: Value
    top: Value  # the first row and column of this block's part of the output
    left: Value


class Block:
    """Making one emits the function's signature and enters the device code."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.k_steps, self.slice_rows, self.m, self.n = (
            T.arg(name, T.int32()) for name in ("k_steps", "slice_rows", "m", "n")
        )
        self.c, self.c_pitch = T.arg("c", T.int64()), T.arg("c_pitch", T.int64())  # in bytes
        self.order = TileOrder(
            *(T.arg(name, getattr(T, f"int{parameter_bits(name)}")()) for name in TileOrder._fields)
        )
        self.a_map, self.b_map, self.c_map = (_tensor_map(f"{name}_map") for name in "abc")

        T.device_entry()
        self.index, split_index = T.cta_id([self.order.clusters * layout.cluster, layout.decisions.split_k])
        self.slice = split_index if layout.decisions.split_k > 1 else 0
        self.rank = T.truncmod(self.index, layout.cluster)  # clusters lie along x
        thread = T.thread_id([layout.threads])
        self.lane = thread % WARP_THREADS
        # The shuffle tells the compiler that the value is the same across a warp.
        self.warp = register("warp", T.tvm_warp_shuffle(u32(0xFFFFFFFF), thread // WARP_THREADS, 0, 32, 32))
        pool = T.alloc_buffer(
            [layout.shared_bytes], "uint8", scope="shared.dyn", align=tma.SHARED_ALIGNMENT_BYTES
        )
        self.shared = register("shared", T.cuda.cvta_generic_to_shared(pool.ptr_to([0])), "uint32")

    @property
    def first_step(self) -> Value:
        """Of this block's slice of K."""
        cluster_k = self.layout.decisions.cluster_k
        return (self.slice * cluster_k + (self.rank if cluster_k > 1 else 0)) * self.k_steps

    @property
    def sums_barrier(self) -> Value:
        return self.full_barrier(self.layout.decisions.stages)

    def full_barrier(self, stage: Value) -> Value:
        return self.shared + u32(self.layout.barrier_offset + stage * BARRIER_PAIR_BYTES)

    def empty_barrier(self, stage: Value) -> Value:
        return self.full_barrier(stage) + u32(BARRIER_PAIR_BYTES // 2)

    @contextmanager
    def tiles(self, first: Value = 0, step: int = 1) -> Iterator[Tile]:
        """The persistent loop over every `step`-th tile of this block."""
        decisions, order = self.layout.decisions, self.order
        index = register("tile", T.truncdiv(self.index, self.layout.cluster) + first * order.clusters)
        # A block that splits K has one tile. Without the loop, it needs no register for the next.
        with T.While(index < order.tiles) if decisions.slices == 1 else nullcontext():
            row, column = tile_position(index, order, _divide, T.Select)
            row = row * decisions.cluster_m + (self.rank if decisions.cluster_m > 1 else 0)
            column = column * decisions.cluster_n + (self.rank if decisions.cluster_n > 1 else 0)
            yield Tile(
                index, register("top", row * decisions.tile_m), register("left", column * decisions.tile_n)
            )
            assign(index, index + step * order.clusters)


class Ring:
    """One thread's place in the ring. `phase` is the parity that it waits for."""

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


def _tensor_map(name: str) -> Value:
    """A host variable whose address device code takes becomes a `__grid_constant__` parameter."""
    return T.address_of(IRBuilder.name(name, T.Bind(T.tvm_stack_alloca("tensormap", 1))))


def _divide(dividend: Value, reciprocal: Value) -> Value:
    product = dividend.astype("uint64") * reciprocal.astype("uint64")
    return register("quotient", (product >> T.uint64(RECIPROCAL_BITS)).astype("int32"))
