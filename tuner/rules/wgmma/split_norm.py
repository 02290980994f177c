"""The two halves of an RMSNorm that is split between products, as `workload/split_norm.py` describes them."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence

from tuner.intrinsics import copies, wgmma
from tuner.intrinsics.emit import T, Value, loop, ptx, register, registers, u32, when
from tuner.rules.activations.launch import FLOAT_BYTES, VECTOR_BYTES
from tuner.rules.activations.reductions import over_lanes, sum_of_squares
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.fusion import Fusion
from tuner.rules.wgmma.layout import WARP_THREADS
from tuner.rules.wgmma.normaliser import RowHolder
from tuner.rules.wgmma.readers import QUAD
from tuner.rules.wgmma.rounding import packed, widened
from tuner.rules.wgmma.stores import FromRegisters, Part
from tuner.rules.wgmma.work import Place, Work
from tuner.rules.wgmma.workspace import Matrix
from tuner.workload.formula import taken_as_x
from tuner.workload.operand import A_RMS, NEXT_A, NEXT_RMS, RMS_GROUP

_ROW_LANES = 8  # that read a line of a row's roots together
_VECTOR_ROOTS = VECTOR_BYTES // FLOAT_BYTES
_MOST_VECTORS = 16  # that a thread has on their way at once, in the registers that the sums have later


class NextA:
    """Writes the next product's A, and its roots. It is made at the tile's start, as a `Fusion` is."""

    def __init__(self, block: Block, work: Work, own: Part) -> None:
        self._block, self._corner, self._own = block, work.corner, own
        weighted, corner = block.layout.gemm.next_formula, work.corner.moved(*own)
        self._summing = Fusion(block, corner, weighted.args[0])
        self._weighting = Fusion(block, corner, taken_as_x(weighted, weighted.args[0]))

    def store(self, results: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """Returns the results, rounded, since they can be taken only once."""
        dtype = self._block.layout.gemm.dtype
        words = (packed(rows[:], dtype) for rows in results)
        rounded = [[widened(word, dtype, at) for word in each for at in range(2)] for each in words]
        inputs = [list(rows[:]) for rows in self._summing.results(rounded)]
        writer = FromRegisters(self._block, self._matrix(NEXT_A), dtype)
        self._own.write(writer, self._weighting.results(inputs), self._corner)
        for index, rows in enumerate(inputs):
            self._store_roots(rows, _warps_corner(self._block, self._corner, self._own, index))
        return rounded

    def _store_roots(self, values: list[Value], corner: Place) -> None:
        """A group lies across the lanes of a quad, or swapped, across a warp's eight quads."""
        lane, swap, matrix = self._block.lane, self._own.swap, self._matrix(NEXT_RMS)
        groups: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
        for index, value in enumerate(values):
            row, column = wgmma.accumulator_position(0, index)[:: -1 if swap else 1]
            groups[row, column // RMS_GROUP].append(value)
        totals = list(map(sum_of_squares, groups.values()))
        over_lanes(totals, operator.add, *((WARP_THREADS // QUAD, QUAD) if swap else (QUAD,)))
        first = corner.moved(*wgmma.accumulator_position(lane, 0), swap)
        is_first = lane < QUAD if swap else lane % QUAD < 1
        start = register("first", matrix.at(first.row, first.column // RMS_GROUP, FLOAT_BYTES), "int64")
        for (row, group), total in zip(groups, totals, strict=True):
            (root,) = registers("root", 1, "float32")
            ptx("sqrt.approx.f32", root, total * (1 / RMS_GROUP))
            inside = T.And(first.row + row < matrix.rows, first.column + group * RMS_GROUP < matrix.columns)
            target = start + matrix.pitch * row + group * FLOAT_BYTES
            copies.store_global(target, [T.reinterpret("uint32", root)], FLOAT_BYTES, T.And(is_first, inside))

    def _matrix(self, name: str) -> Matrix:
        address, pitch, *_ = self._block.tensors.placed(name)
        return Matrix(address, pitch, self._block.height, self._block.width)


class MeanSquares(RowHolder):
    """The consumers work out each row's mean square while their first stage arrives."""

    def __init__(self, block: Block, own: Part) -> None:
        super().__init__(block)
        self._own, self._table = own, block.shared + u32(block.layout.means_offset)

    def _fill(self, work: Work, rows: Value) -> None:
        layout, (thread, warps, _) = self._layout, self._team
        together = warps * WARP_THREADS // _ROW_LANES  # rows
        columns = range(0, layout.gemm.k // RMS_GROUP, _ROW_LANES * _VECTOR_ROOTS)
        downs = range(0, layout.decisions.tile_m, together)[: max(_MOST_VECTORS // len(columns), 1)]
        height = len(downs) * together
        with loop("rows_at_once", T.truncdiv(rows + height - 1, height)) as turn:
            places = [register("place", turn * height + down + thread // _ROW_LANES) for down in downs]
            fetched = [self._roots(work.top + place, place < rows, columns) for place in places]
            totals = over_lanes(list(map(sum_of_squares, fetched)), operator.add, _ROW_LANES)
            for place, total in zip(places, totals, strict=True):
                mean = register("mean_square", total * (RMS_GROUP / layout.gemm.k), "float32")
                with when(T.And(thread % _ROW_LANES < 1, place < rows)):
                    ptx("st.shared.b32", self._table + u32(place * FLOAT_BYTES), mean)

    def _roots(self, row: Value, is_wanted: Value, columns: range) -> list[Value]:
        """Starts to fetch the thread's part of a row."""
        placed, first = self._block.tensors.placed(A_RMS), self._team.thread % _ROW_LANES * _VECTOR_ROOTS
        start = placed.address + row.astype("int64") * placed.row + (first * FLOAT_BYTES).astype("int64")
        vectors = [registers("roots", _VECTOR_ROOTS, "uint32") for _ in columns]
        for words, column in zip(vectors, columns, strict=True):
            inside = T.And(is_wanted, first + column < columns.stop)
            copies.load_strided(words, FLOAT_BYTES, start, FLOAT_BYTES, column, inside)
        return [widened(word, "float32") for word in itertools.chain(*vectors)]

    def values(self, row_block: int, indices: range) -> list[Value]:
        """Returns that of each of these accumulators."""
        block, swap = self._block, self._own.swap
        corner = _warps_corner(block, Place(0, 0), self._own, row_block)
        first = corner.moved(*wgmma.accumulator_position(block.lane, 0), swap).row
        rows = [wgmma.accumulator_position(0, index)[swap] for index in indices]
        means = {row: registers("mean_square", 1, "float32") for row in dict.fromkeys(rows)}
        for row, each in means.items():
            copies.load_shared(each, self._table + u32((first + row) * FLOAT_BYTES))
        return [means[row][0] for row in rows]


def _warps_corner(block: Block, tile: Place, own: Part, row_block: int) -> Place:
    """Where the warp's first accumulator of a block of rows belongs."""
    down = own.row + row_block * wgmma.ROWS + block.warp_row
    return tile.moved(down, own.column, own.swap)
