"""The workload: one matrix product, with its operands, its key and its cost."""

import functools
import itertools
import json
import shlex
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from tuner.workload import routing
from tuner.workload.columns import FORMULA_COLUMNS, MAX_SIZE, MAX_SPLIT_NORM_M, Columns
from tuner.workload.operand import Operand, Role
from tuner.workload.table import operands_of


class Gemm(Columns):
    """C[m, n] = A[m, k] · B[k, n], with C row-major.

    `a_layout` and `b_layout` say how the operands are stored; `nk` is a Linear's weight. A type left
    empty follows `dtype`. `count` weighs the shape and is no part of its identity.

    A prologue or an epilogue is given as steps joined by `+`, or as a function in TE, and is kept as text.
    With `chain`, the result is rounded to `dtype` and multiplied by a second matrix with so many columns,
    which is stored as B is. Quantised weights are always packed, and count as `nk`.

    With `b_parts`, such as `2048+1024+1024`, B comes as separate matrices with so many of its columns each.
    So does each vector of the epilogue that spans them.

    `constant_b` is a promise that no kernel which may still be running when ours starts writes B, as with
    a model's weights. A kernel may then load B before it waits for its predecessor.

    `symmetric` is a promise that B is the transpose of A, so a kernel may sum one triangle and mirror it.
    The epilogue still runs on every element, so its tensors need not be symmetric.

    `batch_invariant` allows only kernels under which a row's bits are the same at every M.

    With `block_scales`, float8 factors have a scale for each block. With `quantise_a`, a 16-bit A is rounded
    to float8 after its prologue: by blocks if there are block scales, or else by rows. See `scaling.py`.

    With `experts`, there is a B for each, and rows are grouped by expert. With `top_k` and `chain` as well,
    it is a whole expert layer of `m` tokens. See `routing.py`. With `interleaved_gate`, a gated step finds
    the gate in B's even columns and the up in its odd ones.
    """

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Every tensor that a call brings: A, B, C and then the `extras`."""
        return operands_of(self)

    def parts_of(self, name: str) -> dict[int, Operand]:
        """The parts of an operand, by their first column. There are none if it comes whole."""
        parts = (each for each in self.operands if each.part_of == name)
        return dict(zip(itertools.accumulate(self.part_sizes, initial=0), parts, strict=False))

    @property
    def a(self) -> Operand:
        return self.operands[0]

    @property
    def b(self) -> Operand:
        return self.operands[1]

    @property
    def c(self) -> Operand:
        return self.operands[2]

    @property
    def extras(self) -> tuple[Operand, ...]:
        """The operands that calls and plans know by their names."""
        return self.operands[3:]

    @property
    def read_extras(self) -> tuple[Operand, ...]:
        return tuple(each for each in self.extras if each.role is not Role.OUTPUT)

    @property
    def any_m(self) -> "Gemm":
        """The workload at M = 1, which stands for all that differ from it only in M."""
        return self if self.m == 1 else resized(self, 1, self.n, self.k, self.batch, self.count)

    @property
    def only_m(self) -> int | None:
        """The one M that it can have, or None if it can have any."""
        return self.n if self.symmetric else None

    def possible_m(self, ranges: Iterable[range]) -> list[range]:
        """Those of the ranges' M that it can have. A symmetric product has its own, whatever they are."""
        if m := self.only_m:
            return [range(m, m + 1)]
        stop = (MAX_SPLIT_NORM_M if self.splits_norm else MAX_SIZE) + 1
        return [range(each.start, min(each.stop, stop)) for each in ranges if each.start < stop]

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COLUMNS}

    @property
    def key(self) -> str:
        """The workload as canonical JSON. Defaults are left out, so a new column keeps old keys valid."""
        named = {"m": self.m, "n": self.n, "k": self.k, **self.options()}
        return json.dumps(named, sort_keys=True, separators=(",", ":"))

    @staticmethod
    def from_key(key: str) -> "Gemm":
        return Gemm(**json.loads(key))

    @property
    def size_text(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def arguments(self) -> str:
        """How the command line names this workload."""
        flags = (flag_text(name, value) for name, value in self.options().items())
        return " ".join((self.size_text, *flags))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.pairs * (self.n * self.k + self.width * (self.chain or 0))

    @property
    def least_flops(self) -> int:
        """Those that no kernel can leave out."""
        return self.flops * (self.n + 1) // (2 * self.n) if self.symmetric else self.flops

    @functools.cached_property
    def bytes_moved(self) -> int:
        """The memory traffic if each input is read once and the output written once. Idle experts are not."""
        traffic = sum(operand.bytes for operand in self.operands) - self.symmetric * self.b.bytes
        if self.experts is None:
            return traffic
        idle = self.experts - routing.experts_in_use(self.experts, self.m, self.top_k or 1)
        return traffic - int(
            idle * sum(each.bytes // each.batch for each in self.operands if each.is_per_expert)
        )

    def __str__(self) -> str:
        others = (
            name if value is True else f"{name}={value}"
            for name, value in self.options().items()
            if name not in ("dtype", "b_layout")
        )
        return " ".join((self.size_text, self.dtype, self.b_layout, *others))


COLUMNS = tuple(f.name for f in fields(Gemm))
_LATE_COLUMNS = COLUMNS[COLUMNS.index("constant_b") :]


def resized(gemm: Gemm, m: int, n: int, k: int, batch: int, count: int) -> Gemm:
    """A fast `replace` for long lists. The caller has checked the numbers."""
    copy = object.__new__(Gemm)
    given = vars(gemm)
    columns = given.copy() if len(given) == len(COLUMNS) else gemm.columns()  # without what is cached
    columns["m"], columns["n"], columns["k"], columns["batch"], columns["count"] = m, n, k, batch, count
    object.__setattr__(copy, "__dict__", columns)
    return copy


def operations_of(gemm: Gemm) -> set[str]:
    """The operations in all of a workload's formulas."""
    return {node.op for column in FORMULA_COLUMNS for node in gemm.formula(column).nodes}


def late_columns_last(row: dict[str, Any]) -> dict[str, Any]:
    """Moves the columns from `constant_b` on behind all else, for programs that read by position."""
    return {name: row[name] for name in sorted(row, key=lambda name: name in _LATE_COLUMNS)}


def flag_text(column: str, value: object = True) -> str:
    """How the command line gives a column this value. A switch stands alone."""
    flag = f"--{column.replace('_', '-')}"
    return flag if value is True else f"{flag} {shlex.quote(str(value))}"
