"""The producer: one thread keeps the ring full with TMA loads."""

from tuner.intrinsics import hopper
from tuner.intrinsics.emit import Value, loop, u32
from tuner.rules.wgmma.block import Block, Ring
from tuner.rules.wgmma.layout import OperandTile


def produce(block: Block) -> None:
    layout = block.layout
    ring = Ring(
        block, phase=1
    )  # a fresh barrier reads as having completed parity 1: every stage starts empty
    with block.tiles() as tile, loop("step", block.k_steps) as step:
        ring.wait(ring.empty)
        hopper.mbarrier_expect(ring.full, layout.stage_bytes)
        k = (block.first_step + step) * layout.decisions.tile_k
        _load(ring, layout.a, block.a_map, 0, tile.top, k)
        _load(ring, layout.b, block.b_map, layout.a.bytes, tile.left, k)
        ring.advance()
    if layout.sharers > 1:
        # The block's shared memory must outlive the other blocks' last arrivals on its barriers.
        with loop("drain", layout.decisions.stages):
            ring.wait(ring.empty)
            ring.advance()


def _load(ring: Ring, tile: OperandTile, tensor_map: Value, offset: int, outer: Value, k: Value) -> None:
    """Fetches this block's rows of each slab. What lies outside the matrix arrives as zeros."""
    box_columns, box_rows = tile.box
    first_row = ring.block.rank * box_rows if tile.sharers > 1 else 0
    row, column = (outer, k) if tile.k_contiguous else (k, outer)
    for slab in range(tile.slabs):
        target = ring.address + u32(offset + slab * tile.slab_bytes + first_row * tile.width)
        hopper.tma_load(
            target, tensor_map, column + slab * box_columns, row + first_row, ring.full, tile.sharers
        )
