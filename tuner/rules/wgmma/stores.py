"""The ways that `Store` lists to write a warpgroup's 64 rows of accumulators."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, hopper, tma, wgmma
from tuner.intrinsics.emit import Value, asm, assign, loop, ptx, register, registers, u32, when
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.decisions import Store
from tuner.rules.wgmma.layout import TEAM_BARRIER, WARP_THREADS
from tuner.rules.wgmma.rounding import elements, packed
from tuner.rules.wgmma.work import Group, Place
from tuner.rules.wgmma.workspace import Matrix
from tuner.workload import byte_width

_VECTOR_BYTES = 16
_Placement = Callable[[Value, Value], Value]  # where a byte of a row lies in a staging buffer


class Writer(ABC):
    @abstractmethod
    def store(self, accumulators: Sequence[Value], corner: Place) -> None:
        """The first accumulator belongs at `corner` of the output. Swapped, rows run rightwards."""

    def meanwhile(self, step: Value) -> None:  # noqa: B027 (most have nothing to do)
        """Runs in each step of the main loop."""

    def finish(self) -> None:  # noqa: B027
        """Follows the block's last tile."""


class Part(NamedTuple):
    """Where a consumer's part of a tile starts, in the instruction's rows and columns."""

    row: Value
    column: Value
    swap: int

    def write(self, way: Writer, results: Sequence[Sequence[Value]], corner: Place) -> None:
        for index, rows in enumerate(results):
            way.store(rows, corner.moved(self.row + index * wgmma.ROWS, self.column, self.swap))


def store_of(block: Block) -> Writer:
    layout = block.layout
    if layout.store is Store.PAIRS:
        return FromRegisters(block, block.matrices["c"], layout.out_dtype)
    if layout.store is Store.ELEMENTS:
        return _Rows(block)
    return _Deferred(block) if layout.decisions.defer_store else _Boxes(block)


class FromRegisters(Writer):
    def __init__(self, block: Block, matrix: Matrix, dtype: str) -> None:
        self._block, self._matrix, self._dtype = block, matrix, dtype

    def store(self, accumulators: Sequence[Value], corner: Place) -> None:
        block, matrix, size = self._block, self._matrix.of(corner.batch), byte_width(self._dtype)
        top, left, *_ = corner
        swap = block.layout.decisions.swap
        turn = -1 if swap else 1
        row, column = wgmma.accumulator_position(block.lane, 0)
        row, column = (row + block.warp_row, column)[::turn]
        first = register("first", matrix.at(top + row, left + column, size), "int64")
        rows_left = register("rows", corner.end(matrix.rows) - top - row)
        columns_left = register("columns", matrix.columns - left - column)

        def write(index: int, words: list[Value], word_bytes: int) -> None:
            row, column = wgmma.accumulator_position(0, index)[::turn]
            inside = T.And(rows_left > row, columns_left > column)
            copies.store_global(first + matrix.pitch * row + column * size, words, word_bytes, inside)

        if swap:
            for index, element in enumerate(elements(accumulators[:], self._dtype)):
                write(index, [element], size)
        else:
            for index in range(0, len(accumulators), 2):
                write(index, packed(accumulators[index : index + 2], self._dtype), min(2 * size, 4))


class _Piece(NamedTuple):
    first: int  # of the instruction's columns
    columns: int
    words: list[Value]  # this lane's, rounded and packed


class _Staged(Writer):
    def __init__(self, block: Block) -> None:
        self._block, self._layout = block, block.layout
        self._team = T.truncdiv(block.warp, self._layout.team_warps)
        self._member = T.truncmod(block.warp, self._layout.team_warps)

    def pieces(self, accumulators: Sequence[Value]) -> Iterator[_Piece]:
        layout = self._layout
        dtype = layout.instruction.accumulator if layout.decisions.split_k > 1 else layout.out_dtype
        for first, count in layout.placed_pieces:
            yield _Piece(first, count, packed(accumulators[first // 2 : (first + count) // 2], dtype))

    def _buffer(self, slot: Value) -> Value:
        layout = self._layout
        offset = layout.staging_offset + (self._team * layout.store_buffers + slot) * layout.buffer_bytes
        return register("buffer", self._block.shared + u32(offset), "uint32")

    def _meet(self) -> None:
        hopper.warps_meet(TEAM_BARRIER + self._team, self._layout.team_warps)

    def _stage(self, buffer: Value, place: _Placement, words: list[Value]) -> None:
        ways = {1: self._stage_bytes, 2: self._stage_halves, 4: self._stage_words}
        ways[self._layout.store_bytes](buffer, place, words)

    def _stage_bytes(self, buffer: Value, place: _Placement, pairs: list[Value]) -> None:
        for index, pair in enumerate(pairs):
            row, column = wgmma.accumulator_position(self._block.lane, 2 * index)
            if not self._layout.decisions.swap:
                asm("st.shared.b16 [%0], %1;", "r h", buffer + u32(place(row, column)), pair)
                continue
            for second in range(2):
                target = buffer + u32(place(column + second, row + self._member * wgmma.WARP_ROWS))
                asm("st.shared.b8 [%0], %1;", "r h", target, pair >> T.uint16(8 * second))

    def _stage_halves(self, buffer: Value, place: _Placement, words: list[Value]) -> None:
        """16 columns at a time, or the last 8, as 8×8 matrices. Each lane names a row of one of them."""
        lane, swap = self._block.lane, self._layout.decisions.swap
        for first in range(0, len(words), 4):
            pairs = words[first : first + 4]
            row, column = lane // 8 % 2 * 8, 4 * first + (lane // 16 * 8 if len(pairs) == 4 else 0)
            if swap:
                row, column = column, row + self._member * wgmma.WARP_ROWS
            target = buffer + u32(place(row + lane % 8, 2 * column))
            ptx(f"stmatrix.sync.aligned.m8n8.x{len(pairs)}{'.trans' * swap}.shared.b16", target, *pairs)

    def _stage_words(self, buffer: Value, place: _Placement, words: list[Value]) -> None:
        swap = self._layout.decisions.swap
        for index in range(0, len(words), 1 if swap else 2):
            row, column = wgmma.accumulator_position(self._block.lane, index)
            if swap:
                offset = place(column, 4 * (row + self._member * wgmma.WARP_ROWS))
                ptx("st.shared.b32", buffer + u32(offset), words[index])
            else:
                ptx("st.shared.v2.b32", buffer + u32(place(row, 4 * column)), *words[index : index + 2])


class _Boxes(_Staged):
    """A team fills a buffer, swizzled as TMA wants it, and its first thread stores that."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._slot = register("slot", 0)

    def store(self, accumulators: Sequence[Value], corner: Place) -> None:
        for piece in self.pieces(accumulators):
            self.store_piece(piece, corner)

    def finish(self) -> None:
        """Waits for the copy engine's reads, which the block's shared memory must outlive."""
        copies.wait_for_store_reads(0)

    def store_piece(self, piece: _Piece, corner: Place) -> None:
        block, layout = self._block, self._layout
        buffer, width = self._buffer(self._slot), layout.store_box(piece.columns)[0] * layout.store_bytes
        assign(self._slot, T.truncmod(self._slot + 1, layout.store_buffers))
        copies.wait_for_store_reads(layout.store_buffers - 1)
        self._meet()
        self._stage(buffer, functools.partial(tma.swizzled, width=width), piece.words)
        hopper.fence_async_proxy()
        self._meet()
        first_row = ((block.warp & 3) - self._member) * wgmma.WARP_ROWS
        row, column, batch, group = corner.moved(first_row, piece.first, layout.decisions.swap)
        with when(self._member + block.lane < 1):
            if group is not None:  # the map is a window that ends at the row that the third coordinate names
                height = layout.store_box(piece.columns)[1]
                kept = register("kept", T.max(T.min(group.end - row, height), 0))
                row, batch = height - kept, row + kept
            box = copies.Box(block.maps[f"{layout.output_name}{piece.columns}"], column, row, batch)
            copies.store_box(box, buffer, block.values.c_policy)


class _Deferred(Writer):
    """Holds a tile's rounded words, so that the tensor cores can start on the next while it is stored."""

    _MOST_STEPS_APART = 4  # every block ends a tile at once, and the L2 takes their pieces better spread out

    def __init__(self, block: Block) -> None:
        layout = block.layout
        self._boxes, self._layout = _Boxes(block), layout
        self._spacing = T.min(
            T.truncdiv(block.values.k_steps, layout.consumer_pieces), self._MOST_STEPS_APART
        )
        self._is_grouped = bool(layout.gemm.experts)
        words = 2 + (layout.is_batched or self._is_grouped)
        self._corners = [registers("corner", words, "int32") for _ in range(layout.row_blocks)]
        self._held = [
            _Piece(first, count, registers("held", count * layout.store_bytes // 8, "uint32"))
            for _ in self._corners
            for first, count in layout.placed_pieces
        ]
        self._end = register("end", 0)  # of the steps that have a piece to store
        self._filled = 0

    def store(self, accumulators: Sequence[Value], corner: Place) -> None:
        """Takes each 64 rows of the consumer's in turn."""
        held = self._held[self._filled * len(self._layout.pieces) :]
        for piece, kept in zip(self._boxes.pieces(accumulators), held, strict=False):
            for word, target in zip(piece.words, kept.words, strict=True):
                assign(target, word)
        given = corner.row, corner.column, corner.end(corner.batch)
        for target, value in zip(self._corners[self._filled], given, strict=False):
            assign(target, value)
        assign(self._end, self._spacing * len(self._held))
        self._filled += 1

    def meanwhile(self, step: Value) -> None:
        with when(step < self._end):
            for index in range(len(self._held)):
                with when(step == index * self._spacing):
                    self._store_held(index)

    def finish(self) -> None:
        for index in range(len(self._held)):
            self._store_held(index)
        self._boxes.finish()

    def _store_held(self, index: int) -> None:
        corner = Place(*self._corners[index // len(self._layout.pieces)])
        if self._is_grouped:
            corner = corner._replace(batch=None, group=Group(None, corner.batch))
        self._boxes.store_piece(self._held[index], corner)


class _Rows(_Staged):
    """A warp reads its buffer back shifted, so that all but a row's ends go out as aligned vectors."""

    _ROW_LANES = 8

    def store(self, accumulators: Sequence[Value], corner: Place) -> None:
        block, size = self._block, self._layout.store_bytes
        matrix = block.matrices["c"].of(corner.batch)
        top, left, *_ = corner
        top, buffer = top + block.warp_row, self._buffer(0)
        pitch = self._layout.buffer_bytes // wgmma.WARP_ROWS
        for first, count, words in self.pieces(accumulators):
            self._meet()
            self._stage(buffer, lambda row, byte: row * pitch + byte, words)
            self._meet()
            length = register("length", T.min(matrix.columns - left - first, count) * size)
            with loop("rows", wgmma.WARP_ROWS * self._ROW_LANES // WARP_THREADS) as rows:
                row = rows * (WARP_THREADS // self._ROW_LANES) + block.lane // self._ROW_LANES
                target = register("target", matrix.at(top + row, left + first, size), "int64")
                with when(top + row < corner.end(matrix.rows)):
                    self._write_row(target, buffer + u32(row * pitch), length, count * size)

    def _write_row(self, target: Value, source: Value, length: Value, most_bytes: int) -> None:
        size, lane = self._layout.store_bytes, self._block.lane % self._ROW_LANES
        head = register("head", -target.astype("int32") & _VECTOR_BYTES - 1)
        tail = register("tail", head + (T.max(length - head, 0) & -_VECTOR_BYTES))
        ends = (0, T.min(head, length)), (tail, length)
        turns = range(0, _VECTOR_BYTES, self._ROW_LANES * size)
        for (start, end), turn in itertools.product(ends, turns):
            byte, (element,) = start + lane * size + turn, registers("element", 1, copies.WORD_TYPES[size])
            if size == 1:
                asm("@p ld.shared.u8 %0, [%1];", "=h r", element, source + u32(byte), condition=byte < end)
            else:
                ptx(f"ld.shared.b{8 * size}", element, source + u32(byte), pred=byte < end)
            copies.store_global(target + byte.astype("int64"), [element], size, byte < end)
        for first in range(0, most_bytes, self._ROW_LANES * _VECTOR_BYTES):
            byte, words = first + lane * _VECTOR_BYTES, registers("words", 8, "uint32")
            for half in range(2):
                place = source + u32(byte + half * _VECTOR_BYTES)
                ptx("ld.shared.v4.b32", *words[4 * half :][:4], place, pred=head + byte < tail)
            vector = _shifted(words, head, size)
            copies.store_global(target + (head + byte).astype("int64"), vector, 4, head + byte < tail)


def _shifted(words: list[Value], byte_count: Value, element_bytes: int) -> list[Value]:
    """The four words that start `byte_count` into these eight. Registers cannot be indexed, so it selects."""
    for step in (2, 1):
        words = [
            register("word", T.Select(byte_count & 4 * step > 0, high, low), "uint32")
            for low, high in zip(words[: 4 + step], words[step:], strict=False)
        ]
    if element_bytes < 4:
        for low, high in itertools.pairwise(words):
            asm("shf.r.wrap.b32 %0, %0, %1, %2;", "+r r r", low, high, 8 * byte_count)
    return words[:4]
