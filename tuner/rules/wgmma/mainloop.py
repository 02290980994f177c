"""A consumer's loop over k. One group of products stays in flight while the next is issued."""

from collections.abc import Callable

from tuner.intrinsics import hopper, wgmma
from tuner.intrinsics.emit import Value, assign, loop, ptx, register, registers, u32, when
from tuner.rules.wgmma.block import Block, Ring
from tuner.rules.wgmma.layout import OperandTile

_DESCRIPTOR_ADDRESS_MASK = 0x3FFFF


def multiply(
    block: Block, ring: Ring, accumulators: list[list[Value]], first_row: Value, issued: Callable[[], None]
) -> None:
    """Sums one tile into `accumulators`, a list for each 64 rows. `issued` follows the last wgmma."""
    layout = block.layout
    previous = register("previous", 0, "uint32")
    with loop("step", block.k_steps) as step:
        ring.wait(ring.full)
        a = _Descriptors(layout.a, ring.address + u32(first_row * layout.a.width))
        b = _Descriptors(layout.b, ring.address + u32(layout.a.bytes))
        ptx("wgmma.fence.sync.aligned")
        for k in range(0, layout.decisions.tile_k, layout.instruction.k):
            for index, rows in enumerate(accumulators):
                hopper.wgmma(
                    layout.instruction,
                    rows,
                    a.at(index * wgmma.ROWS, k),
                    b.at(0, k),
                    accumulate=1 if k else step,  # the first product overwrites, so nothing is zeroed
                    transpose_b=not layout.b.k_contiguous,
                )
        ptx("wgmma.commit_group.sync.aligned")
        ptx("wgmma.wait_group.sync.aligned", 1)
        with when(step > 0):
            hopper.mbarrier_arrive_everywhere(previous, block.lane, layout.sharers)
        assign(previous, ring.empty)
        ring.advance()
    issued()
    ptx("wgmma.wait_group.sync.aligned", 0)
    hopper.mbarrier_arrive_everywhere(previous, block.lane, layout.sharers)
    for rows in accumulators:
        hopper.pin(layout.instruction, rows)


class _Descriptors:
    """The matrix descriptors of the pieces of one stage's tile."""

    def __init__(self, tile: OperandTile, address: Value) -> None:
        self.tile = tile
        low, self.high = wgmma.descriptor_fields(tile.width, 16 if tile.k_contiguous else tile.slab_bytes)
        self.low = register("base", (address & u32(_DESCRIPTOR_ADDRESS_MASK)) >> u32(4) | u32(low), "uint32")

    def at(self, outer: int, k: int) -> Value:
        (descriptor,) = registers("descriptor", 1, "uint64")
        ptx("mov.b64", descriptor, self.low + u32(self.tile.offset(outer, k) // 16), u32(self.high))
        return descriptor
