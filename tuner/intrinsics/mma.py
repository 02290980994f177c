"""`mma.sync` and `ldmatrix` as table rows. Nothing here imports TVM.

The layouts are those of the PTX ISA's "Matrix Fragments for mma.m16n8k16" and "for mma.m16n8k32". They
are plain arithmetic, so they take integers and TIR expressions alike.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from tuner.workload import byte_width

Index: TypeAlias = Any  # an int or a TIR expression

LANES = 32
MMA_M = 16
MMA_N = 8
REGISTER_BYTES = 4
MATRIX_ROWS = 8  # of each of the four matrices that one ldmatrix reads
MATRIX_ROW_BYTES = 16
ACCUMULATOR_SLOTS = MMA_M * MMA_N // LANES


@dataclass(frozen=True)
class Mma:
    """C[16, 8] += A[16, k] · B[k, 8], across one warp. A slot numbers the values that one lane holds."""

    k: int
    operand: str
    accumulator: str
    ptx_operand: str
    ptx_accumulator: str

    @property
    def spelling(self) -> str:
        types = (self.ptx_accumulator, self.ptx_operand, self.ptx_operand, self.ptx_accumulator)
        return f"mma.sync.aligned.m{MMA_M}n{MMA_N}k{self.k}.row.col.{'.'.join(types)}"

    @property
    def register_slots(self) -> int:
        """The operand values in one register."""
        return REGISTER_BYTES // byte_width(self.operand)

    def a_element(self, lane: Index, slot: Index) -> tuple[Index, Index]:
        """(m, k)"""
        register = slot // self.register_slots
        return lane // 4 + register % 2 * 8, self._depth(lane, slot, half=register // 2)

    def b_element(self, lane: Index, slot: Index) -> tuple[Index, Index]:
        """(k, n)"""
        return self._depth(lane, slot, half=slot // self.register_slots), lane // 4

    def _depth(self, lane: Index, slot: Index, half: Index) -> Index:
        return half * (self.k // 2) + lane % 4 * self.register_slots + slot % self.register_slots


def accumulator_element(lane: Index, slot: Index) -> tuple[Index, Index]:
    """(m, n)"""
    return lane // 4 + slot // 2 * 8, lane % 4 * 2 + slot % 2


MMAS = {
    row.operand: row
    for row in (
        Mma(k=16, operand="float16", accumulator="float32", ptx_operand="f16", ptx_accumulator="f32"),
        Mma(k=16, operand="bfloat16", accumulator="float32", ptx_operand="bf16", ptx_accumulator="f32"),
        Mma(k=32, operand="int8", accumulator="int32", ptx_operand="s8", ptx_accumulator="s32"),
    )
}


@dataclass(frozen=True)
class Ldmatrix:
    """Reads four matrices from shared memory into four registers. Lane 8i + j names row j of matrix i."""

    name: str
    transposes: bool
    # The instruction transposes only 16-bit units. For bytes, a permute then gathers the even columns
    # into one fragment and the odd ones into the next, and the accumulators keep that order.
    splits_bytes: bool = False

    @property
    def spelling(self) -> str:
        return f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if self.transposes else ''}.shared.b16"

    def column(self, fragment: Index, n: Index) -> Index:
        """Which of the 16 columns of B that were read is column `n` of the first or second fragment."""
        return n * 2 + fragment if self.splits_bytes else fragment * MMA_N + n


PLAIN = Ldmatrix("ldmatrix", transposes=False)
TRANSPOSING = Ldmatrix("ldmatrix_transposed", transposes=True)
TRANSPOSING_BYTES = Ldmatrix("ldmatrix_transposed_bytes", transposes=True, splits_bytes=True)


def b_ldmatrix(mma: Mma, b_layout: str) -> Ldmatrix:
    if b_layout == "nk":
        return PLAIN
    return TRANSPOSING_BYTES if byte_width(mma.operand) == 1 else TRANSPOSING


def a_row_start(mma: Mma, lane: Index) -> tuple[Index, Index]:
    """The element that a lane names to read one fragment of A."""
    return mma.a_element(lane % MATRIX_ROWS * 4, lane // MATRIX_ROWS * mma.register_slots)


def b_row_start(mma: Mma, ldmatrix: Ldmatrix, lane: Index) -> tuple[Index, Index]:
    """The element, as B is stored, that a lane names to read two adjacent fragments."""
    matrix, row = lane // MATRIX_ROWS, lane % MATRIX_ROWS
    if ldmatrix.splits_bytes:  # a lane gets two rows from a matrix, and needs four in succession
        return matrix // 2 * 16 + row // 2 * 4 + matrix % 2 * 2 + row % 2, 0
    if ldmatrix.transposes:
        return matrix % 2 * MATRIX_ROWS + row, matrix // 2 * MMA_N
    k, n = mma.b_element(row * 4, matrix % 2 * mma.register_slots)
    return matrix // 2 * MMA_N + n, k
