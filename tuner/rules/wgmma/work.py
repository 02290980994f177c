"""A block's loop over its work: whole tiles, a slice of one tile, or stream-K's share of the last ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from tvm.tirx.script import builder as T

from tuner.intrinsics.emit import Value, assign, register, when
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.decisions import Decisions
from tuner.rules.wgmma.layout import Layout
from tuner.rules.wgmma.tile_order import RECIPROCAL_BITS, TileOrder, tile_position


class Place(NamedTuple):
    """An element of a matrix."""

    row: Value
    column: Value
    batch: Value = None

    def moved(self, down: Value, across: Value, swap: int = 0) -> "Place":
        """By the instruction's rows and columns."""
        down, across = (across, down) if swap else (down, across)
        return Place(self.row + down, self.column + across, self.batch)


class Work(NamedTuple):
    tile: Value
    top: Value  # the first row and column of this block's part of the output
    left: Value
    batch: Value  # None without one
    first_step: Value
    steps: Value

    @property
    def corner(self) -> Place:
        return Place(self.top, self.left, self.batch)


@contextmanager
def work_of(block: Block, first: Value = 0, stride: int = 1) -> Iterator[Work]:
    """Loops over every `stride`-th piece of this block's work."""
    d, order = block.layout.decisions, block.order
    tile = register("tile", block.cluster + first * order.clusters)
    if d.stream_k:
        with _streamed(block, tile) as work:
            yield work
        return
    first_step = (block.slice * d.cluster_k + (block.rank if d.cluster_k > 1 else 0)) * order.k_steps
    # A block that splits K has one tile. Without the loop, it needs no register for the next.
    with T.While(tile < order.tiles) if d.slices == 1 else nullcontext():
        yield Work(tile, *corner(block.layout, order, tile, block.rank), first_step, order.k_steps)
        assign(tile, tile + stride * order.clusters)


@contextmanager
def _streamed(block: Block, whole: Value) -> Iterator[Work]:
    order = block.order
    reached = register("reached", block.cluster * order.share)
    end = T.min((block.cluster + 1) * order.share, order.shared_steps)
    with T.While(T.Or(whole < order.whole_tiles, reached < end)):
        tile, first_step = register("current", whole), register("first_step", 0)
        steps = register("steps", order.k_steps)
        with when(whole >= order.whole_tiles):
            assign(tile, order.whole_tiles + T.truncdiv(reached, order.k_steps))
            assign(first_step, T.truncmod(reached, order.k_steps))
            assign(steps, T.min(order.k_steps - first_step, end - reached))
            assign(reached, reached + steps)
        assign(whole, whole + order.clusters)
        yield Work(tile, *corner(block.layout, order, tile, block.rank), first_step, steps)


def staggered(d: Decisions, work: Work) -> Callable[[Value], Value]:
    """Which of the work's steps is fetched in each turn. A cluster's blocks agree, since they share tiles."""
    if d.stagger == 1:
        return lambda turn: turn
    column = T.truncdiv(work.left, d.tile_n * d.cluster_n)
    start = register("start", T.truncdiv(T.truncmod(column, d.stagger) * work.steps, d.stagger))
    return lambda turn: register(
        "staggered", turn + start - T.Select(turn + start < work.steps, 0, work.steps)
    )


def place_in_cluster(d: Decisions, rank: Value) -> tuple[Value, Value]:
    """Along M and along N."""
    return (T.truncmod(rank, d.cluster_m), T.truncdiv(rank, d.cluster_m)) if d.sharers > 1 else (0, 0)


def corner(layout: Layout, order: TileOrder, tile: Value, rank: Value) -> Place:
    """Where a block's part of its cluster's tile starts."""
    d, batch = layout.decisions, None
    if layout.is_batched:
        batch = _divide(tile, order.product_reciprocal)
        tile = tile - batch * order.product_tiles
    (row, column), (down, across) = tile_position(tile, order, _divide, T.Select), place_in_cluster(d, rank)
    return Place(
        register("top", (row * d.cluster_m + down) * d.tile_m),
        register("left", (column * d.cluster_n + across) * d.tile_n),
        batch,
    )


def _divide(dividend: Value, reciprocal: Value) -> Value:
    product = dividend.astype("uint64") * reciprocal.astype("uint64")
    return register("quotient", (product >> T.uint64(RECIPROCAL_BITS)).astype("int32"))
