"""The description of a tensor that a kernel reads or writes. `Gemm.operands` is the table of them."""

from enum import Enum, auto
from typing import NamedTuple

from tuner.workload.dtypes import DTYPE_BITS

A, B, C = "<a>", "<b>", "<c>"  # no tensor of a formula can be called so
CHAINED = "chained"  # a chain's second matrix
NEXT_A, NEXT_RMS, A_RMS = "next_a", "next_rms", "a_rms"  # see split_norm.py
RMS_GROUP = 16  # elements of a row that share one of those


def part_name(whole: str, index: int) -> str:
    """The name of one part of an operand that comes in several. The first has the whole's name."""
    return f"{whole.strip('<>')}_part{index + 1}" if index else whole


def chained_name(name: str) -> str:
    """What an expert layer calls an operand of its second product."""
    return CHAINED if name == B else f"{CHAINED}_{name}"


class Role(Enum):
    """What a kernel does with an operand. Those that do not say otherwise must have contiguous rows."""

    FACTOR = auto()  # the tensor cores multiply it
    SCALE = auto()  # it gives a quantised factor's values their meaning
    ELEMENTWISE = auto()  # a formula reads it, with any strides, 0 among them
    BLOCK_SCALE = auto()  # it multiplies a block of a factor, and has any strides
    INDEX = auto()  # it routes rows to experts, and has any strides
    OUTPUT = auto()


class Operand(NamedTuple):
    """One tensor of a workload, as a batch of dense matrices. That form is what is checked and timed.

    Rows and columns are as they are stored. Those of an `ELEMENTWISE` operand are those of the matrix that
    its formula works on, or 1 where it is broadcast.
    """

    name: str
    role: Role
    dtype: str
    rows: int
    columns: int
    batch: int = 1
    axes: tuple[str, str] = ("", "")  # the call's "m", "n" or "k", if plans take the rows or columns from it
    padding: int = 0  # elements after each row
    is_transposed: bool = False  # the product takes its rows as columns
    is_weight: bool = False  # `constant_b` covers it
    may_be_output: bool = False  # each element is read before the same element of C is written
    part_of: str = ""  # the name of the whole, if it comes in parts along N
    is_per_expert: bool = False  # its batch counts experts
    is_timed_by_columns: bool = (
        False  # it may have any strides, and callers mostly keep its columns contiguous
    )

    def transposed_if(self, condition: bool) -> "Operand":
        if not condition:
            return self
        return self._replace(rows=self.columns, columns=self.rows, axes=self.axes[::-1], is_transposed=True)

    @property
    def label(self) -> str:
        """Its name in messages and in generated code."""
        return self.name.strip("<>")

    @property
    def has_contiguous_rows(self) -> bool:
        return self.role not in (Role.ELEMENTWISE, Role.BLOCK_SCALE, Role.INDEX)

    @property
    def bits(self) -> int:
        return DTYPE_BITS[self.dtype]

    @property
    def pitch(self) -> int:
        return self.columns + self.padding

    @property
    def batch_stride(self) -> int:
        return self.rows * self.pitch if self.batch > 1 else 0

    @property
    def dense_strides(self) -> tuple[int, int, int]:
        """The strides of the batch, the rows and the columns in the form that is checked and timed."""
        return self.batch_stride, *((1, self.rows) if self.is_timed_by_columns else (self.pitch, 1))

    @property
    def elements(self) -> int:
        return self.batch * self.rows * self.pitch

    @property
    def bytes(self) -> int:
        return self.elements * self.bits // 8
