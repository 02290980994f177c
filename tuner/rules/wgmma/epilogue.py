"""Each warp writes its 16 rows: registers → a swizzled staging buffer → a TMA store, which clips edges."""

from tvm.tirx.script import builder as T

from tuner.intrinsics import hopper, tma, wgmma
from tuner.intrinsics.emit import Value, assign, ptx, register, registers, u32, when
from tuner.rules.wgmma.block import Block

_PIECE_BYTES = 32  # of each row, for one round of stores
_PAIR_TYPES = {"float16": "f16x2", "bfloat16": "bf16x2"}


class Epilogue:
    def __init__(self, block: Block) -> None:
        self.block, self.layout = block, block.layout
        self.slot = register("slot", 0)

    def store(self, accumulators: list[Value], top: Value, left: Value) -> None:
        """Writes a warpgroup's 64 rows, whose first element is at (`top`, `left`)."""
        block, layout = self.block, self.layout
        buffers = layout.decisions.store_buffers
        stage_piece = self._stage_halves if layout.out_bytes == 2 else self._stage_words
        for column in range(0, layout.decisions.tile_n, layout.store_width // layout.out_bytes):
            offset = layout.staging_offset + (block.warp * buffers + self.slot) * layout.store_bytes
            buffer = register("buffer", block.shared + u32(offset), "uint32")
            hopper.wait_for_store_reads(buffers - 1)
            T.evaluate(T.cuda.warp_sync())
            for byte in range(0, layout.store_width, _PIECE_BYTES):
                stage_piece(buffer, byte, accumulators[(column + byte // layout.out_bytes) // 2 :])
            ptx("fence.proxy.async.shared::cta")
            T.evaluate(T.cuda.warp_sync())
            with when(block.lane < 1):
                hopper.tma_store(block.c_map, left + column, top + (block.warp & 3) * wgmma.WARP_ROWS, buffer)
            assign(self.slot, T.truncmod(self.slot + 1, buffers))

    def finish(self) -> None:
        """The block's shared memory must outlive the copy engine's reads."""
        hopper.wait_for_store_reads(0)

    def _stage_halves(self, buffer: Value, byte: int, values: list[Value]) -> None:
        """16 columns, as four 8×8 matrices."""
        pairs = registers("pairs", 4, "uint32")
        for index, pair in enumerate(pairs):
            ptx(
                f"cvt.rn.{_PAIR_TYPES[self.layout.out_dtype]}.f32",
                pair,
                values[2 * index + 1],
                values[2 * index],
            )
        lane = self.block.lane
        offset = tma.swizzled(lane % 16, byte + lane // 16 * 16, self.layout.store_width)
        ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", buffer + u32(offset), *pairs)

    def _stage_words(self, buffer: Value, byte: int, values: list[Value]) -> None:
        """8 columns, two at a time."""
        for index in (0, 2):
            row, column = wgmma.accumulator_position(self.block.lane, index)
            offset = tma.swizzled(row, byte + column * 4, self.layout.store_width)
            ptx("st.shared.v2.b32", buffer + u32(offset), values[index], values[index + 1])
