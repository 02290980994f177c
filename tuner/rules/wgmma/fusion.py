"""Applies the workload's epilogue to a consumer's accumulators, a few at a time as the store asks."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tuner.intrinsics import hopper
from tuner.intrinsics.emit import T, Value, register
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.readers import QUAD, reader_of, shuffled
from tuner.rules.wgmma.tensors import reads_of
from tuner.rules.wgmma.work import Place
from tuner.workload.formula import Node

Source = Callable[[int, range], list[Value]]  # of a value for each of these accumulators of a block of rows


class Fusion:
    """A tile's epilogue. It is made at the tile's start, so that its loads arrive behind the products.

    `corner` is where the consumer's first accumulator belongs. `root` may give another formula to apply.
    `means` gives the rows' mean squares to one that finishes a norm.
    """

    def __init__(
        self, block: Block, corner: Place, root: Node | None = None, means: Source | None = None
    ) -> None:
        self._block, self._root = block, root or block.layout.gemm.formula()
        leaves = reads_of(self._root)
        if leaves:  # Stores need no wait, since each follows a load of A that has waited.
            hopper.await_predecessor()
        corner = corner.moved(block.warp_row, 0, block.layout.decisions.swap)
        self._readers: dict[Node, Source] = {leaf: reader_of(block, leaf, corner).values for leaf in leaves}
        if means:
            self._readers[self._root.mean_square] = means

    def results(self, sums: list[list[Value]]) -> Sequence[Sequence[Value]]:
        """Returns each 64 rows' results, to be taken in order and once. `sums` has each half's in turn."""
        blocks = self._block.layout.row_blocks
        if self._root.op == "x":
            return sums
        return [_Results(self, index, sums[index::blocks]) for index in range(blocks)]

    def compute(self, row_block: int, sums: list[list[Value]], indices: range) -> list[Value]:
        reads = {node: values(row_block, indices) for node, values in self._readers.items()}
        return [
            self._block.tensors.evaluate(
                self._root, [half[index] for half in sums], {leaf: each[at] for leaf, each in reads.items()}
            )
            for at, index in enumerate(indices)
        ]


def gate_and_up(block: Block, sums: list[list[Value]]) -> list[list[Value]]:
    """Sorts sums whose columns alternate between the gate and the up into a half for each.

    Of eight outputs, lane q of a quad has q and q + 4, and needs 2q and 2q + 1.
    """
    blocks, lane = block.layout.row_blocks, block.lane
    is_odd, is_late = lane & 1 > 0, lane & 2 > 0
    source = register("source", (lane & -QUAD) | (lane & 1) << 1 | lane >> 1 & 1)
    halves: list[list[Value]] = [[] for _ in sums]
    for index in range(blocks):
        row = [*sums[index], *sums[blocks + index]]
        for first, low, half in itertools.product(range(0, len(row), 8), (0, 2), range(2)):
            both = row[first + low + half], row[first + 4 + low + half]
            taken = [
                register("taken", shuffled(T.Select(is_odd, both[1 - at], both[at]), source ^ at), "float32")
                for at in range(2)
            ]
            halves[half * blocks + index] += [
                register("sorted", T.Select(is_late, taken[1 - at], taken[at]), "float32") for at in range(2)
            ]
    return halves


class _Results(Sequence[Value]):
    """Results whose code each slice emits. All at once, the tensors' elements would not fit in registers."""

    def __init__(self, fusion: Fusion, row_block: int, sums: list[list[Value]]) -> None:
        self._fusion, self._row_block, self._sums = fusion, row_block, sums

    def __len__(self) -> int:
        return len(self._sums[0])

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            index = range(len(self))[key]
            return self[index : index + 1][0]
        indices = range(len(self))[key]
        return [
            value
            for first in range(0, len(indices), 4)
            for value in self._fusion.compute(self._row_block, self._sums, indices[first : first + 4])
        ]
