"""What every public call becomes: a request for a product with an epilogue."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.runtime.views import View, Views

OUT = "out"
OPERAND_START, OPERAND_END = "operands['", "']"


class Options(NamedTuple):
    constant_b: bool
    fast_math: bool
    batch_invariant: bool
    out_dtype: Any
    compute_dtype: Any
    epilogue: Any = None
    a_prologue: Any = None
    b_prologue: Any = None
    switches: tuple[str, ...] = ()  # the other columns of the workload that are True


class Spelling(NamedTuple):
    """An epilogue that gives the call's result, and the arguments behind its tensors and numbers."""

    epilogue: Any
    sources: Mapping[str, tuple[str, ...]]
    block_scales: bool = False  # the sources have them


class Argument(NamedTuple):
    name: str
    view: View


@dataclass(frozen=True)
class Request:
    views: Views
    options: Options
    a: Argument  # [..., m, k]
    b: Argument  # [..., k, n]. Packed weights count as elements
    spellings: tuple[Spelling, ...]  # the closest first
    out_dtype: str
    extras: Mapping[str, Argument] = field(default_factory=dict)  # the operands that no formula reads
    columns: Mapping[str, Any] = field(default_factory=dict)  # of the workload, which those imply
    has_batch: bool = True  # leading dimensions may be read as a batch, and not only as more rows
    weight_scales: Spelling | None = None  # of packed float8, which come before any spelling

    @property
    def n(self) -> int:
        """B's columns, in all its parts."""
        return sum(self.columns.get("b_parts", self.b.view.shape[-1:]))


def operand_name(name: str) -> str:
    return f"{OPERAND_START}{name}{OPERAND_END}"
