"""Each warp writes its own 16 rows of a tile, in one of the ways that `Store` lists."""

from tvm.tirx.script import builder as T

from tuner.intrinsics import hopper, tma, wgmma
from tuner.intrinsics.emit import Value, assign, ptx, register, registers, u32, when
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.layout import WARP_THREADS, Store

_PIECE_BYTES = 32  # of each row, for one round of stores to the staging buffer
_LOADS_IN_FLIGHT = 8
_PAIR_TYPES = {"float16": "f16x2", "bfloat16": "bf16x2"}


class Epilogue:
    def __init__(self, block: Block) -> None:
        self.block, self.layout = block, block.layout
        self.slot = register("slot", 0)

    def store(self, accumulators: list[Value], top: Value, left: Value) -> None:
        """Writes a warpgroup's 64 rows, whose first element is at (`top`, `left`)."""
        top = top + (self.block.warp & 3) * wgmma.WARP_ROWS
        if self.layout.store is Store.PAIRS:
            self._store_pairs(accumulators, top, left)
            return
        for column in range(0, self.layout.store_columns, self.layout.store_width // self.layout.store_bytes):
            buffer = self._stage(accumulators[column // 2 :])
            if self.layout.store is Store.TMA:
                with when(self.block.lane < 1):
                    hopper.tma_store(self.block.c_map, left + column, top, buffer)
            else:
                self._store_elements(buffer, top, left + column)

    def finish(self) -> None:
        """The block's shared memory must outlive the copy engine's reads."""
        if self.layout.store is Store.TMA:
            hopper.wait_for_store_reads(0)

    def _stage(self, values: list[Value]) -> Value:
        """Fills the warp's next staging buffer, swizzled as TMA wants it, and returns its address."""
        block, layout = self.block, self.layout
        buffers, by_tma = layout.store_buffers, layout.store is Store.TMA
        offset = layout.staging_offset + (block.warp * buffers + self.slot) * layout.buffer_bytes
        buffer = register("buffer", block.shared + u32(offset), "uint32")
        assign(self.slot, T.truncmod(self.slot + 1, buffers))
        if by_tma:
            hopper.wait_for_store_reads(buffers - 1)
        T.evaluate(T.cuda.warp_sync())
        stage_piece = self._stage_halves if layout.store_bytes == 2 else self._stage_words
        for byte in range(0, layout.store_width, _PIECE_BYTES):
            stage_piece(buffer, byte, values[byte // layout.store_bytes // 2 :])
        if by_tma:
            ptx("fence.proxy.async.shared::cta")
        T.evaluate(T.cuda.warp_sync())
        return buffer

    def _stage_halves(self, buffer: Value, byte: int, values: list[Value]) -> None:
        """16 columns, as four 8×8 matrices."""
        pairs = [self._packed(values[index], values[index + 1]) for index in range(0, 8, 2)]
        lane = self.block.lane
        offset = tma.swizzled(lane % 16, byte + lane // 16 * 16, self.layout.store_width)
        ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", buffer + u32(offset), *pairs)

    def _stage_words(self, buffer: Value, byte: int, values: list[Value]) -> None:
        """8 columns, two at a time."""
        for index in (0, 2):
            row, column = wgmma.accumulator_position(self.block.lane, index)
            offset = tma.swizzled(row, byte + column * 4, self.layout.store_width)
            ptx("st.shared.v2.b32", buffer + u32(offset), values[index], values[index + 1])

    def _store_elements(self, buffer: Value, top: Value, left: Value) -> None:
        """Lanes take adjacent elements, so that a warp's stores coalesce at any alignment."""
        size, width, lane = self.layout.store_bytes, self.layout.store_width, self.block.lane
        columns = width // size
        lane_row, lane_column = (lane // columns, lane % columns) if columns < WARP_THREADS else (0, lane)
        corner = _Corner(self.block, top + lane_row, left + lane_column)
        places = [divmod(first, columns) for first in range(0, wgmma.WARP_ROWS * columns, WARP_THREADS)]
        for first in range(0, len(places), _LOADS_IN_FLIGHT):
            batch = places[first : first + _LOADS_IN_FLIGHT]
            values = registers("elements", len(batch), f"uint{8 * size}")
            for value, (row, column) in zip(values, batch, strict=True):
                offset = tma.swizzled(row + lane_row, (column + lane_column) * size, width)
                ptx(f"ld.shared.b{8 * size}", value, buffer + u32(offset))
            for value, (row, column) in zip(values, batch, strict=True):
                corner.store(row, column, [value], size)

    def _store_pairs(self, accumulators: list[Value], top: Value, left: Value) -> None:
        lane_row, lane_column = wgmma.accumulator_position(self.block.lane, 0)
        corner = _Corner(self.block, top + lane_row, left + lane_column)
        for index in range(0, len(accumulators), 2):
            pair = accumulators[index : index + 2]
            words = (
                [self._packed(*pair)]
                if self.layout.store_bytes == 2
                else [T.reinterpret("uint32", x) for x in pair]
            )
            corner.store(*wgmma.accumulator_position(0, index), words, 4)

    def _packed(self, low: Value, high: Value) -> Value:
        (pair,) = registers("pair", 1, "uint32")
        ptx(f"cvt.rn.{_PAIR_TYPES[self.layout.out_dtype]}.f32", pair, high, low)
        return pair


class _Corner:
    """A lane's first element of the output, from which its others are a constant step away."""

    def __init__(self, block: Block, row: Value, column: Value) -> None:
        self._pitch, self._size = block.c_pitch, block.layout.store_bytes
        offset = row.astype("int64") * block.c_pitch + column.astype("int64") * self._size
        self._address = register("corner", block.c + offset, "int64")
        self._rows_left, self._columns_left = (
            register("rows", block.m - row),
            register("columns", block.n - column),
        )

    def store(self, row: int, column: int, words: list[Value], word_bytes: int) -> None:
        inside = T.And(self._rows_left > row, self._columns_left > column)
        hopper.store_global(
            self._address + self._pitch * row + column * self._size, words, word_bytes, inside
        )
