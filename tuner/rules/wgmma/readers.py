"""Brings the elements of an epilogue's tensors to the threads whose accumulators they belong to."""

import itertools
from abc import ABC, abstractmethod

from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, tma, wgmma
from tuner.intrinsics.emit import Value, assign, loop, register, registers, u32
from tuner.plan import ceil_div
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.demands import MATRIX_CHUNK_WORDS
from tuner.rules.wgmma.layout import WARP_THREADS
from tuner.rules.wgmma.tensors import tensor_of
from tuner.rules.wgmma.work import Place
from tuner.workload import byte_width
from tuner.workload.formula import Node

QUAD = 4  # lanes that share a row


class Reader(ABC):
    """Reads one tensor, for the warp whose first accumulator belongs at `corner`."""

    def __init__(self, block: Block, leaf: Node, corner: Place) -> None:
        self.block, self.layout, self.tensors = block, block.layout, block.tensors
        self.leaf, self.tensor, self.corner = leaf, tensor_of(leaf), corner
        self.swap, self.end = block.layout.decisions.swap, corner.end(block.height)
        self.start()

    @abstractmethod
    def start(self) -> None:
        """Runs before the tile's products."""

    @abstractmethod
    def values(self, row_block: int, indices: range) -> list[Value]:
        """Returns the tensor's element for each of these accumulators."""

    def fetch(self, down: Value, across: Value) -> Value:
        place = self.corner.moved(down, across, self.swap)
        inside = T.And(place.row < self.end, place.column < self.block.width)
        return self.tensors.fetch(self.leaf, place, inside)


def reader_of(block: Block, leaf: Node, corner: Place) -> Reader:
    kind = tensor_of(leaf).kind
    across = "row" if block.layout.decisions.swap else "column"
    return {"matrix": _Matrix, across: _Across}.get(kind, _Down)(block, leaf, corner)


class _Down(Reader):
    """A vector along the instruction's rows, of which a thread has two in 64. Or a scalar."""

    def start(self) -> None:
        rows = range(0, self.layout.consumer_rows, wgmma.ROWS)
        if self.tensor.kind == "scalar":
            self._bits = [[self.fetch(0, 0)] * 2] * len(rows)
        else:
            self._bits = [[self.fetch(row + self.block.lane // 4 + low, 0) for low in (0, 8)] for row in rows]

    def values(self, row_block: int, indices: range) -> list[Value]:
        both = [self.tensors.value(self.leaf, bits) for bits in self._bits[row_block]]
        return [both[index // 2 % 2] for index in indices]


class _Across(Reader):
    """A vector along the instruction's columns. The warp holds each entry once, and shuffles it round."""

    def start(self) -> None:
        firsts = range(0, self.layout.store_columns, WARP_THREADS)
        self._bits = [self.fetch(0, first + self.block.lane) for first in firsts]

    def values(self, row_block: int, indices: range) -> list[Value]:
        columns = [wgmma.accumulator_position(0, index)[1] for index in indices]
        found = {column: self._entry(*divmod(column, WARP_THREADS)) for column in dict.fromkeys(columns)}
        return [found[column] for column in columns]

    def _entry(self, word: int, first_lane: int) -> Value:
        bits = shuffled(self._bits[word], first_lane + self.block.lane % QUAD * 2)
        return self.tensors.value(self.leaf, register("entry", bits, "uint32"))


class _Matrix(Reader):
    """The tile is called into the L2 at once, and each thread then fetches its pairs a chunk ahead.

    A small tile's pairs may instead all be fetched before its products.

    Pairs of 16 bits would use half of each sector. So where it can, a lane fetches a run of four pairs, and
    the quad then trades them.
    """

    def start(self) -> None:
        self._size = byte_width(self.tensor.dtype)
        self._strides = self.tensors.strides(self.leaf)
        self._pair_words = ceil_div(2 * self._size, 4)
        has_runs = (
            self._size == 2 and not self.swap and self.layout.store_columns % (QUAD * wgmma.COLUMN_STEP) == 0
        )
        self._run = QUAD if has_runs else 1
        self._pairs: list[list[Value]] = []  # in the order of the accumulators, through all the row blocks
        self._traded = 0
        if self.layout.reads_matrices_first:
            self._fetch_pairs(range(self.layout.row_blocks * self.layout.store_columns // 4))
        else:
            self._prefetch()

    def values(self, row_block: int, indices: range) -> list[Value]:
        block_pairs, chunk = self.layout.store_columns // 4, MATRIX_CHUNK_WORDS // self._pair_words
        first, total = row_block * block_pairs, self.layout.row_blocks * block_pairs
        needed = first + indices[-1] // 2 + 1
        while len(self._pairs) < min(needed + chunk, total):
            self._fetch_pairs(range(len(self._pairs), total)[:chunk])
        while self._run > 1 and self._traded < needed:
            for low in range(2):
                self._trade([word for (word,) in self._pairs[self._traded + low :: 2][:QUAD]])
            self._traded += 2 * QUAD
        pairs = ((self._pairs[first + index // 2], index % 2) for index in indices)
        return [self.tensors.value(self.leaf, words[-second], second) for words, second in pairs]

    def _prefetch(self) -> None:
        layout, block, swap = self.layout, self.block, self.swap
        rows, columns = (layout.consumer_rows, layout.store_columns)[:: -1 if swap else 1]
        line = tma.LINE_BYTES // self._size
        lines = ceil_div(columns, line)
        corner = self.corner.moved(-block.warp_row, 0, swap)
        with loop("lines", ceil_div(rows * lines, wgmma.WARPGROUP_THREADS)) as turn:
            index = turn * wgmma.WARPGROUP_THREADS + block.thread % wgmma.WARPGROUP_THREADS
            place = corner.moved(index // lines, index % lines * line)
            inside = T.And(place.row < T.min(self.end, corner.row + rows), place.column < block.width)
            copies.prefetch_line(
                self.tensors.address(self.leaf, *place), self.tensors.wanted(self.leaf, inside)
            )

    def _fetch_pairs(self, numbers: range) -> None:
        if not self._pairs:
            self._locate()
        self._pairs += [registers("pair", self._pair_words, "uint32") for _ in numbers]
        if self.swap:
            self._fetch_elements(numbers)
            return
        with T.If(self._is_dense > 0):
            with T.Then():
                for number in (number for number in numbers if number // 2 % self._run == 0):
                    words = [word for pair in self._pairs[number::2][: self._run] for word in pair]
                    down, across = self._position(number)
                    start, size = self._first + across * self._size, min(2 * self._size, 4)
                    copies.load_strided(
                        words, size, start, self._strides.row, down, self._inside(down, across)
                    )
            with T.Else():
                self._fetch_elements(numbers)

    def _locate(self) -> None:
        down, across = wgmma.accumulator_position(self.block.lane, 0)
        place = self.corner.moved(down, across * self._run, self.swap)
        self._first = register("first", self.tensors.address(self.leaf, *place), "int64")
        rows_left = T.Select(self.tensors.wanted(self.leaf, True), self.end - place.row, 0)
        left = register("rows", rows_left), register("columns", self.block.width - place.column)
        self._left = left[::-1] if self.swap else left
        (address, row, column, batch), run = self._strides, 2 * self._run
        is_aligned = T.EQ((address | row | batch) & (run * self._size - 1), T.int64(0))
        is_whole = T.And(T.EQ(column, T.int64(self._size)), T.EQ(self.block.width & (run - 1), 0))
        self._is_dense = register("is_dense", T.Select(T.And(is_aligned, is_whole), 1, 0))

    def _fetch_elements(self, numbers: range) -> None:
        strides = (self._strides.row, self._strides.column)[:: -1 if self.swap else 1]
        pairs = [self._pairs[number] for number in numbers]
        parts = [words if len(words) == 2 else registers("halves", 2, "uint32") for words in pairs]
        for both, (down, across) in zip(parts, map(self._position, numbers), strict=True):
            for second, word in enumerate(both):
                start, inside = self._first + strides[0] * down, self._inside(down, across + second)
                copies.load_strided([word], self._size, start, strides[1], across + second, inside)
        if self._pair_words == 1:
            for (word,), (low, high) in zip(pairs, parts, strict=True):
                assign(word, low | high << u32(8 * self._size))

    def _trade(self, words: list[Value]) -> None:
        """Transposes the quad's 4×4 words, by swapping across one bit of the index and then the other."""
        for bit, index in itertools.product((1, 2), range(QUAD)):
            if not index & bit:
                low, high, is_high = words[index], words[index | bit], self.block.lane & bit > 0
                sent = T.Select(is_high, low, high)
                received = register("received", shuffled(sent, self.block.lane ^ bit), "uint32")
                assign(low, T.Select(is_high, received, low))
                assign(high, T.Select(is_high, high, received))

    def _position(self, number: int) -> tuple[int, int]:
        """Returns the place of what this pair's registers get, from the lane's first element."""
        row_block, pair = divmod(number, self.layout.store_columns // 4)
        group, low = divmod(pair, 2)
        within = group % self._run
        return row_block * wgmma.ROWS + 8 * low, (group - within) * wgmma.COLUMN_STEP + 2 * within

    def _inside(self, down: int, across: int) -> Value:
        return T.And(self._left[0] > down, self._left[1] > across)


def shuffled(word: Value, lane: Value) -> Value:
    return T.tvm_warp_shuffle(u32(0xFFFFFFFF), word, lane, WARP_THREADS, WARP_THREADS)
