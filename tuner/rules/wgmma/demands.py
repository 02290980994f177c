"""What a workload asks of a kernel, beyond a plain product. It is the same for every schedule."""

import functools
from typing import NamedTuple

from tuner.workload import Gemm

MATRIX_CHUNK_WORDS = 16  # of a matrix that the epilogue reads, fetched at once and one chunk ahead
RUN = 8  # neighbouring elements of a row that is normalised or quantised, which are one vector


class Demands(NamedTuple):
    halves: int  # products that share A: one, or the gate's and the up's
    in_registers: str  # the operand that is changed on its way to the tensor cores, if one is
    vectors: tuple[int, int]  # that the epilogue reads by row and by column
    matrices: int  # that it reads
    epilogue_registers: int  # for all else that it reads and computes
    sorts_columns: bool  # B's come as they lie, with the gate's and the up's in turn

    @property
    def swaps(self) -> tuple[int, ...]:
        """The legal values of `swap`. Only the instruction's left operand can come from registers."""
        return {"": (0,) if self.sorts_columns else (0, 1), "a": (0,), "b": (1,)}[self.in_registers]


@functools.lru_cache(maxsize=64)
def demands_of(gemm: Gemm) -> Demands:
    leaves = *gemm.formula().leaves, *gemm.next_formula.leaves
    tensors = [leaf.tensor for leaf in leaves if leaf.tensor is not None]
    kinds = [tensor.kind for tensor in tensors]
    changes_a = gemm.a_prologue and not gemm.is_normalised
    return Demands(
        halves=1 + gemm.is_gated,
        in_registers="a" if changes_a else "b" if gemm.b_prologue or gemm.is_quantised else "",
        vectors=(kinds.count("row"), kinds.count("column")),
        matrices=kinds.count("matrix"),
        epilogue_registers=kinds.count("scalar") + 3 * MATRIX_CHUNK_WORDS * kinds.count("matrix"),
        sorts_columns=gemm.interleaved_gate and gemm.b_layout == "kn",
    )


def may_stagger(gemm: Gemm) -> bool:
    """Whether tiles may start anywhere along K. Only the producer knows where, so no consumer may care."""
    return not (gemm.sums_in_order or demands_of(gemm).in_registers)


def keeps_to_a_part(gemm: Gemm, tile_n: int) -> bool:
    """Whether no tile so wide spans two parts of B. The gate and the up have tiles of their own."""
    return not gemm.b_parts or gemm.is_gated or all(size % tile_n == 0 for size in gemm.part_sizes[:-1])
