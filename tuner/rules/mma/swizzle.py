"""Where each byte of an operand's tile lies in shared memory."""

from dataclasses import dataclass

from tuner.intrinsics.mma import MATRIX_ROW_BYTES, MATRIX_ROWS, Index

BANK_LINE_BYTES = 128  # once across all banks


@dataclass(frozen=True)
class Swizzle:
    """XORs the 16-byte chunks of each row, so that the rows of one matrix fall in different banks.

    Moving by `row_period` rows, or by `line_bytes` along a row, moves an offset as it would without it.
    """

    row_bytes: int  # a power of two
    rows_in_pairs: bool = False  # a matrix is rows 0, 1, 4, 5, 8, 9, 12, 13, as when bytes are transposed

    @property
    def line_bytes(self) -> int:
        return min(self.row_bytes, BANK_LINE_BYTES)

    @property
    def row_period(self) -> int:
        return 2 * MATRIX_ROWS if self.rows_in_pairs else MATRIX_ROWS

    def offset(self, row: Index, byte: Index) -> Index:
        if self.rows_in_pairs:  # store each matrix's rows together
            row = row // 16 * 16 + row // 2 % 2 * MATRIX_ROWS + row // 4 % 4 * 2 + row % 2
        line = self.line_bytes
        key = row // (BANK_LINE_BYTES // line) % (line // MATRIX_ROW_BYTES)
        chunk = (byte % line // MATRIX_ROW_BYTES) ^ key
        return row * self.row_bytes + byte // line * line + chunk * MATRIX_ROW_BYTES + byte % MATRIX_ROW_BYTES
