"""Split-K in a cluster. Each block sums a share of the tile's columns, always in the same order.

Where the columns are too few to share, the first block sums them all.
A block's inbox has a slot for every other block. A thread's values go to the same thread of the receiver.
"""

from collections.abc import Callable

from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, hopper
from tuner.intrinsics.emit import Value, assign, ptx, register, registers, u32, when
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.layout import CONSUMERS_BARRIER, WARP_THREADS, Layout

_GROUP = 4  # accumulators in one 16-byte access
_LANE_BYTES = 16
_GROUP_BYTES = WARP_THREADS * _LANE_BYTES


def announce(layout: Layout) -> None:
    """Tells the cluster, after the set-up, that an inbox of its own is open. Every thread calls this."""
    if layout.inbox_bytes:
        hopper.cluster_arrive()


def pass_cluster_barriers(layout: Layout) -> None:
    """Lets the producer, which has no part in the sums, pass their barriers."""
    if layout.inbox_bytes:
        hopper.cluster_wait()
        return
    for _ in range(2):
        hopper.cluster_arrive()
        hopper.cluster_wait()


def finish(layout: Layout) -> None:
    """Ends a consumer, whose outbox must outlive the copies from it."""
    if layout.sent_bytes and not layout.inbox_bytes:
        hopper.cluster_wait()


def sum_in_cluster(block: Block, accumulators: list[list[Value]]) -> list[list[Value]]:
    """Returns this block's sums."""
    exchange = _Exchange(block, accumulators)
    exchange.add(exchange.from_registers() if block.layout.inbox_bytes else exchange.by_bulk_copies())
    return [rows[: exchange.share] for rows in accumulators]


class _Exchange:
    """The two ways to send. Each returns the address of this warp's part of the inbox, once that is full."""

    def __init__(self, block: Block, accumulators: list[list[Value]]) -> None:
        self._block, self._layout = block, block.layout
        self._blocks, self.share = self._layout.decisions.cluster_k, self._layout.store_columns // 2
        self._groups = [(rows, first) for rows in accumulators for first in range(0, self.share, _GROUP)]
        self._warp_bytes = len(self._groups) * _GROUP_BYTES
        self._slot_bytes = self._layout.sent_bytes // (self._blocks - 1)
        self._first = register("outbox", block.shared + u32(block.warp * self._warp_bytes), "uint32")
        self._lane_offset = u32(block.lane * _LANE_BYTES)
        # Bytes may come first, since the phase also needs this arrival.
        with block.as_a_receiver(), when(block.thread < 1):
            hopper.mbarrier_expect(block.sums_barrier, self._layout.sent_bytes)
        T.evaluate(T.cuda.warp_sync())

    def from_registers(self) -> Value:
        """Has the least delay, but is several times slower for a byte."""
        block, inbox = self._block, self._first + u32(self._layout.inbox_offset)

        def send(receiver: int, address: Value, values: list[Value]) -> None:
            target, barrier = (hopper.in_block(each, receiver) for each in (address, block.sums_barrier))
            copies.send_words(target, [T.reinterpret("uint32", each) for each in values], barrier)

        hopper.cluster_wait()
        with when(block.warp < self._layout.storing_warps):
            self._distribute(inbox, send)
        with block.as_a_receiver():
            hopper.mbarrier_wait(block.sums_barrier, 0)
        return inbox

    def by_bulk_copies(self) -> Value:
        """The finished stages hold an outbox and then the inbox, so all blocks must have finished."""
        block, layout, outbox = self._block, self._layout, self._first
        inbox = outbox + u32(layout.sent_bytes)
        hopper.cluster_arrive()
        hopper.warps_meet(CONSUMERS_BARRIER, layout.consumer_warps)
        with when(block.warp < layout.storing_warps):
            self._distribute(outbox, lambda _, address, values: ptx("st.shared.v4.b32", address, *values))
            hopper.fence_async_proxy()
            T.evaluate(T.cuda.warp_sync())
        hopper.cluster_wait()
        with when(block.warp < layout.storing_warps), when(block.lane < self._blocks - 1):
            receiver = T.truncmod(block.rank + 1 + block.lane, self._blocks)
            slot = u32(block.lane * self._slot_bytes)
            target = hopper.in_block(inbox + slot, receiver)
            barrier = hopper.in_block(block.sums_barrier, receiver)
            copies.send(target, outbox + slot, self._warp_bytes, barrier)
        T.evaluate(T.cuda.warp_sync())
        hopper.mbarrier_wait(block.sums_barrier, 0)
        hopper.cluster_arrive()
        return inbox

    def add(self, inbox: Value) -> None:
        with self._block.as_a_receiver(), when(self._block.warp < self._layout.storing_warps):
            for sender in range(self._blocks - 1):
                for index, (rows, first) in enumerate(self._groups):
                    part = registers("part", _GROUP, self._layout.instruction.accumulator)
                    offset = u32(sender * self._slot_bytes + index * _GROUP_BYTES)
                    ptx("ld.shared.v4.b32", *part, inbox + self._lane_offset + offset)
                    for total, term in zip(rows[first:], part, strict=False):
                        assign(total, total + term)

    def _distribute(self, slots: Value, write: Callable[[int, Value, list[Value]], None]) -> None:
        """Writes each other block's share to its slot, and moves this block's own to the front."""
        rank, blocks, share = self._block.rank, self._blocks, self.share
        for receiver in range(self._layout.decisions.receivers):
            slot = u32(T.truncmod(receiver + blocks - 1 - rank, blocks) * self._slot_bytes)
            with T.If(rank == receiver):
                with T.Then():
                    for rows, first in self._groups:
                        for index in range(first, first + _GROUP):
                            assign(rows[index], rows[receiver * share + index])
                with T.Else():
                    for index, (rows, first) in enumerate(self._groups):
                        address = slots + slot + self._lane_offset + u32(index * _GROUP_BYTES)
                        write(receiver, address, rows[receiver * share + first :][:_GROUP])
