"""The instruction's left operand in registers: through a prologue, or from quantised weights.

A fragment is a warp's 16 rows by 16 of K, in four words. Word w holds two neighbours along K, in row
lane/4 + 8·(w mod 2) and from k = 2·(lane mod 4) + 8·(w div 2).
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable

from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, dequantise, hopper, tma, wgmma
from tuner.intrinsics.emit import Value, asm, kept, register, registers, u32
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.rounding import of_its_kind, packed, widened
from tuner.rules.wgmma.tensors import reads_of, tensor_of
from tuner.rules.wgmma.work import Place, Work
from tuner.workload import DTYPE_BITS, packing
from tuner.workload.formula import Node

FRAGMENT_K = 16
Fragment = list[Value]


class Fragments(ABC):
    """Makes one tile's fragments. `first_row` is where, in the tile, the consumer's rows start."""

    def __init__(self, block: Block, work: Work, first_row: Value) -> None:
        self.block, self.layout, self.work, self.tile = block, block.layout, work, block.layout.left
        self.warp_row = first_row + block.warp_row

    @abstractmethod
    def load(self, stage: Value, step: Value, half: int, row: int, ks: range) -> Callable[[], list[Fragment]]:
        """Starts to read the 64 rows from `row`. What it returns makes a fragment for each of `ks`."""

    def address(self, stage: Value, half: int, row: Value, byte: Value) -> Value:
        """Returns the shared address of a place in the tile as it is stored."""
        tile = self.tile
        offset = self.layout.offsets[tile.name] + half * tile.bytes + byte // tile.width * tile.slab_bytes
        return stage + u32(offset + tma.swizzled(row, byte % tile.width, tile.width))


def fragments_of(block: Block, work: Work, first_row: Value) -> Fragments:
    return (_Weights if block.layout.gemm.is_quantised else _Prologue)(block, work, first_row)


class _Prologue(Fragments):
    def __init__(self, block: Block, work: Work, first_row: Value) -> None:
        super().__init__(block, work, first_row)
        gemm, swap = self.layout.gemm, self.layout.decisions.swap
        self._root = gemm.formula("b_prologue" if swap else "a_prologue")
        self._outer = (self.work.left if swap else self.work.top) + self.warp_row + self.block.lane // 4
        self._outer_end = self.block.width if swap else self.block.height
        self._lasting: dict[tuple[Node, int, int], Value] = {}
        if leaves := reads_of(self._root):
            hopper.await_predecessor()
        rows = [row + low for row in range(0, self.layout.consumer_rows, wgmma.ROWS) for low in (0, 8)]
        for leaf, half, row in itertools.product(leaves, range(self.layout.halves if swap else 1), rows):
            if not self._follows_k(leaf):
                self._lasting[leaf, half, row] = self._fetch(leaf, half, row, 0)

    def load(self, stage: Value, step: Value, half: int, row: int, ks: range) -> Callable[[], list[Fragment]]:
        lane, loaded = self.block.lane, [registers("loaded", 4, "uint32") for _ in ks]
        for words, k in zip(loaded, ks, strict=True):
            outer, depth = self.warp_row + row + lane // 8 % 2 * 8, k + lane // 16 * 8
            down, across = (outer, depth) if self.tile.k_contiguous else (depth, outer)
            address = self.address(stage, half, down + lane % 8, 2 * across)
            copies.load_matrices(words, address, transposed=not self.tile.k_contiguous)
        first_k = register(
            "first_k", (self.work.first_step + step) * self.layout.decisions.tile_k + lane % 4 * 2
        )
        return lambda: [
            self._changed(words, half, row, first_k + k) for words, k in zip(loaded, ks, strict=True)
        ]

    def _changed(self, words: Fragment, half: int, first_row: int, first_k: Value) -> Fragment:
        dtype, tensors = self.layout.gemm.dtype, self.block.tensors
        places = [(first_row + index // 2 % 2 * 8, index // 4 * 8 + index % 2) for index in range(8)]
        fetched: dict[tuple[Node, int, int], Value] = {}
        reads: list[dict[Node, Value]] = [{} for _ in places]
        for leaf, (bits, (row, k)) in itertools.product(
            reads_of(self._root), zip(reads, places, strict=True)
        ):
            key = leaf, row * (tensor_of(leaf).kind == "matrix"), k
            if self._follows_k(leaf) and key not in fetched:
                fetched[key] = self._fetch(leaf, half, row, first_k + k)
            bits[leaf] = fetched[key] if self._follows_k(leaf) else self._lasting[leaf, half, row]
        results = []
        for index, (bits, (_, k)) in enumerate(zip(reads, places, strict=True)):
            values = {leaf: tensors.value(leaf, word) for leaf, word in bits.items()}
            result = tensors.evaluate(self._root, [widened(words[index // 2], dtype, index % 2)], values)
            # Past the end of K the other operand is zero, but zero times an infinity is not.
            kept = T.Select(first_k + k < self.block.depth, of_its_kind(result, dtype), 0.0)
            results.append(register("result", kept, "float32"))
        return packed(results, dtype)

    def _follows_k(self, leaf: Node) -> bool:
        return tensor_of(leaf).by_row if self.layout.decisions.swap else tensor_of(leaf).by_column

    def _fetch(self, leaf: Node, half: int, row: int, k: Value) -> Value:
        outer = self._outer + row
        inside = T.And(outer < self._outer_end, k < self.block.depth)
        place = (k, outer + half * self.layout.gemm.width) if self.layout.decisions.swap else (outer, k)
        return self.block.tensors.fetch(leaf, Place(*place, self.work.batch), inside)


class _Weights(Fragments):
    def __init__(self, block: Block, work: Work, first_row: Value) -> None:
        super().__init__(block, work, first_row)
        d, lane, width = self.layout.decisions, block.lane, self.tile.width
        self._pairs_of_chunks: list[Value] = []  # the lane's place in each, in the first slab
        self._scale_row: Value = None
        if d.early_reads:
            for byte in range(0, width, 2 * packing.CHUNK_BYTES):
                place = tma.swizzled(
                    self.warp_row + lane % 16, byte + lane // 16 * packing.CHUNK_BYTES, width
                )
                self._pairs_of_chunks.append(kept(place))
            self._scale_row = kept(self.warp_row + lane // 4).astype("int32")

    def load(self, stage: Value, step: Value, half: int, row: int, ks: range) -> Callable[[], list[Fragment]]:
        gemm, lane = self.layout.gemm, self.block.lane
        bits = DTYPE_BITS[gemm.b_dtype]
        chunk_k = 8 * packing.CHUNK_BYTES // bits
        words = registers("packed", 2 * len(ks) * FRAGMENT_K // chunk_k, "uint32")  # two rows of each chunk
        for first in range(0, len(words), 4):
            byte = (
                ks[0] * bits // 8 + (first // 2 + (lane // 16 if len(words) > 2 else 0)) * packing.CHUNK_BYTES
            )
            address = self.address(stage, half, self.warp_row + row + lane % 16, byte)
            if self._pairs_of_chunks and len(words) > 2:
                pair = (ks[0] * bits // 8 // packing.CHUNK_BYTES + first // 2) // 2
                slab, pair = divmod(pair, len(self._pairs_of_chunks))
                address = self.address(stage, half, row, slab * self.tile.width) + self._pairs_of_chunks[pair]
            copies.load_matrices(words[first : first + 4], address, transposed=False)
        groups = [k // gemm.group_size if gemm.group_size else 0 for k in ks]
        scales = {
            (group, low): self._scales(stage, half, group, row + 8 * low)
            for group, low in itertools.product(dict.fromkeys(groups), range(2))
        }

        def fragment(k: int, group: int) -> Fragment:
            chunk, within = divmod(k - ks[0], chunk_k)
            return [
                dequantise.pair(
                    words[2 * chunk + low], within // 8 + high, gemm.b_dtype, gemm.dtype, *scales[group, low]
                )
                for high, low in itertools.product(range(2), repeat=2)
            ]

        return lambda: [fragment(k, group) for k, group in zip(ks, groups, strict=True)]

    def _scales(self, stage: Value, half: int, group: int, row: int) -> list[Value]:
        """The scale, and the zero point if there is one, each in both halves of a word."""
        layout, planes = self.layout, len(self.layout.gemm.scale_names)
        entry = group * layout.decisions.tile_n + self.warp_row + row + self.block.lane // 4
        if self._scale_row is not None:
            entry = group * layout.decisions.tile_n + row + self._scale_row
        if layout.gemm.interleaved_gate:  # each half's box has the gate's and the up's of half the rows
            column, tile_n = 2 * (self.warp_row + row + self.block.lane // 4) + half, layout.decisions.tile_n
            half, entry = column // tile_n, group * tile_n + column % tile_n
        words = registers("scales", planes, "uint32")
        for plane, word in enumerate(words):
            offset = layout.offsets["scales"] + (half * planes + plane) * layout.scale_bytes + 2 * entry
            text = "{ .reg .b16 h; ld.shared.b16 h, [%1]; mov.b32 %0, {h, h}; }"
            asm(text, "=r r", word, stage + u32(offset))
        return words
