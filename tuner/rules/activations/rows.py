"""Takes A's rows through their prologue, with its RMSNorm, in a first kernel or inside a product.

A thread has the same elements at every alignment and every M, so a row's bits never depend on either.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tuner.intrinsics import copies
from tuner.intrinsics.emit import T, Value, assign, register, registers, u32
from tuner.rules.activations.launch import VECTOR_BYTES
from tuner.rules.activations.reductions import Team, over_team, sum_of_squares
from tuner.rules.wgmma.demands import RUN
from tuner.rules.wgmma.rounding import widened
from tuner.rules.wgmma.tensors import Tensors, reads_of, tensor_of
from tuner.rules.wgmma.work import Place
from tuner.workload import Gemm, byte_width
from tuner.workload.formula import Node, taken_as_x

_Run = Callable[[int], Value]  # gives each of a run's elements as a float32
_Places = list[tuple[Value, int]]  # for each element of a run, the word that holds it, and its position there
_Reads = dict[Node, _Places]
Results = Iterator[tuple[Value, list[Value]]]  # each run's first column, and its values


class Row(NamedTuple):
    index: Value
    address: Value


class _Fetched(NamedTuple):
    row: Row
    runs: list[_Run]
    reads: list[_Reads]  # for each run, those that are on their way already


class Prologue:
    """`firsts` are the columns at which the thread's runs start."""

    def __init__(self, gemm: Gemm, tensors: Tensors, team: Team, firsts: Sequence[Value]) -> None:
        self._gemm, self._tensors, self._team, self._firsts = gemm, tensors, team, firsts
        self._root, self._size = gemm.formula("a_prologue"), byte_width(gemm.dtype)
        self._vectors = [
            leaf
            for leaf in reads_of(self._root)
            if tensor_of(leaf).by_column and byte_width(tensor_of(leaf).dtype) == self._size
        ]

    def prefetch(self, condition: Value) -> None:
        """Calls the norm's weight into the L2, which stays right whatever the kernel before still writes."""
        for leaf in (leaf for leaf in reads_of(self._root) if tensor_of(leaf).kind == "column"):
            for first in self._firsts:
                address = self._tensors.address(leaf, None, first, None)
                copies.prefetch_line(address, T.And(first < self._gemm.k, condition))

    def is_dense(self, *rows: Row) -> Value:
        """Whether these rows, and those of each tensor like A, can be read in vectors."""
        starts = [row.address for row in rows]
        starts += (self._tensors.address(leaf, row.index, 0, None) for row in rows for leaf in self._vectors)
        is_aligned = T.EQ(functools.reduce(operator.or_, starts) & VECTOR_BYTES - 1, T.int64(0))
        steps = (T.EQ(self._tensors.strides(leaf).column, T.int64(self._size)) for leaf in self._vectors)
        return functools.reduce(T.And, steps, is_aligned)

    def words(self, row: Row, is_dense: bool) -> list[list[Value]]:
        """Each run's elements before the prologue."""
        return [
            self._fetch(row.address + first.astype("int64") * self._size, first, is_dense)
            for first in self._firsts
        ]

    def results(self, rows: Sequence[Row], is_dense: bool, holds: bool, shared: Value) -> list[Results]:
        """Starts on all the rows together. Each run's results are emitted as they are taken.

        With `holds`, the prologue's tensors are fetched beside A, and otherwise only as they are needed.
        `shared` is as for `over_team`.
        """
        fetched: list[_Fetched] = []
        for row in rows:
            runs: list[_Run] = [functools.partial(self._element, each) for each in self.words(row, is_dense)]
            reads = [_by_column(each) for each in fetched[0].reads] if fetched else [{} for _ in runs]
            for first, each in zip(self._firsts, reads, strict=True) if holds else ():
                each |= self._reads(self._root, row, first, is_dense, each)
            fetched.append(_Fetched(row, runs, reads))
        if not self._gemm.is_normalised:
            return [self._results(self._root, each, is_dense, {}) for each in fetched]
        (before,) = self._root.mean_square.args
        after = taken_as_x(self._root, before)
        squares = [sum_of_squares(self._unnormalised(before, each, is_dense)) for each in fetched]
        totals = over_team(squares, operator.add, self._team, shared)
        means = [register("mean_square", total * (1 / self._gemm.k), "float32") for total in totals]
        return [
            self._results(after, each, is_dense, {after.mean_square: mean})
            for each, mean in zip(fetched, means, strict=True)
        ]

    def inside(self, values: list[Value], first: Value) -> list[Value]:
        """A run's values, with zeros past the row's end."""
        chosen = (T.Select(first + at < self._gemm.k, x, T.float32(0)) for at, x in enumerate(values))
        return [register("inside", each, "float32") for each in chosen]

    def _unnormalised(self, before: Node, fetched: _Fetched, is_dense: bool) -> Iterator[Value]:
        """Takes the runs as far as the norm, and yields the thread's elements."""
        for index, first in enumerate(self._firsts):
            if before.op != "x":
                values = self._values(before, fetched, index, is_dense, {})
                fetched.runs[index] = self.inside(values, first).__getitem__
            yield from map(fetched.runs[index], range(RUN))

    def _results(self, root: Node, fetched: _Fetched, is_dense: bool, known: dict[Node, Value]) -> Results:
        for index, first in enumerate(self._firsts):
            yield first, self._values(root, fetched, index, is_dense, known)

    def _element(self, words: list[Value], at: int) -> Value:
        return widened(words[at // 2], self._gemm.dtype, at % 2)

    def _values(
        self, root: Node, fetched: _Fetched, index: int, is_dense: bool, known: dict[Node, Value]
    ) -> list[Value]:
        """A formula's value at each element of a run."""
        reads, values = (
            self._reads(root, fetched.row, self._firsts[index], is_dense, fetched.reads[index]),
            [],
        )
        for at in range(RUN):
            leaves = {leaf: self._tensors.value(leaf, *places[at]) for leaf, places in reads.items()}
            values.append(self._tensors.evaluate(root, [fetched.runs[index](at)], leaves | known))
        return values

    def _fetch(self, address: Value, first: Value, is_dense: bool) -> list[Value]:
        """A run's elements, two to a word, with zeros past the row's end."""
        words = registers("words", RUN // 2, "uint32")
        if is_dense:
            copies.load_strided(words, 4, address, 0, 0, first < self._gemm.k)
            return words
        halves = registers("halves", RUN, "uint32")
        for at, half in enumerate(halves):
            copies.load_strided([half], self._size, address, self._size, at, first + at < self._gemm.k)
        for word, low, high in zip(words, halves[::2], halves[1::2], strict=True):
            assign(word, low | high << u32(16))
        return words

    def _reads(self, root: Node, row: Row, first: Value, is_dense: bool, held: _Reads) -> _Reads:
        return {leaf: held.get(leaf) or self._read(leaf, row, first, is_dense) for leaf in reads_of(root)}

    def _read(self, leaf: Node, row: Row, first: Value, is_dense: bool) -> _Places:
        if is_dense and leaf in self._vectors:
            words = self._fetch(self._tensors.address(leaf, row.index, first, None), first, is_dense)
            return [(words[at // 2], at % 2) for at in range(RUN)]
        columns = (first + at for at in range(RUN))
        return [(self._tensors.fetch(leaf, Place(row.index, at), at < self._gemm.k), 0) for at in columns]


def _by_column(reads: _Reads) -> _Reads:
    """Those that are the same in every row."""
    return {leaf: places for leaf, places in reads.items() if not tensor_of(leaf).by_row}
