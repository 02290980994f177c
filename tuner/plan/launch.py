"""How to launch a cubin: data that the launcher runs, so that a record holds no host code."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.plan.expression import Expr, IntExpr
from tuner.workload import A, B, C


class Strided(NamedTuple):
    """The variables that say where an operand lies. Strides are in elements, and may be 0."""

    address: Expr
    row_stride: Expr
    column_stride: Expr
    batch_stride: Expr


@functools.lru_cache(maxsize=1024)
def variable_names(operand: str) -> tuple[str, ...]:
    """The names of an operand's variables, in the order of `Strided`. Stored plans hold them."""
    if operand in (A, B, C):
        label = operand.strip("<>")
        return label, f"{label}_pitch", f"{label}_column_stride", f"{label}_batch_stride"
    return tuple(f"{operand}.{part}" for part in Strided._fields)


class Call:
    """The variables of a plan. Addresses are in bytes; a pitch is the elements from row to row."""

    m = Expr("m")
    n = Expr("n")
    k = Expr("k")
    a = Expr("a")
    b = Expr("b")
    c = Expr("c")
    a_pitch = Expr("a_pitch")
    b_pitch = Expr("b_pitch")
    c_pitch = Expr("c_pitch")
    workspace = Expr("workspace")  # aligned to 256 bytes, not initialised
    multiprocessors = Expr("multiprocessors")
    batch = Expr("batch")  # only the plan of a batched workload reads this, or a batch stride

    @staticmethod
    def operand(name: str) -> Strided:
        return Strided(*map(Expr, variable_names(name)))

    @staticmethod
    def number(name: str) -> Expr:
        """The bits of a float32, as a signed integer."""
        return Expr(f"{name}.bits")


@dataclass(frozen=True)
class Scalar:
    """An integer or an address, for the kernel parameter called `name`."""

    name: str
    value: IntExpr
    bits: int = 32


@dataclass(frozen=True)
class TensorMap:
    """A tiled TMA descriptor, for the kernel parameter called `name`. Dimensions go innermost first."""

    name: str
    address: IntExpr
    element_bytes: int
    sizes: tuple[IntExpr, ...]
    stride_bytes: tuple[IntExpr, ...]  # of every dimension but the innermost
    box: tuple[IntExpr, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
    promotion_bytes: int = 256  # that the L2 fetches for a miss: 64, 128 or 256, or 0 for just what is asked
    rounds_to_tf32: bool = False


Argument = Scalar | TensorMap


@dataclass(frozen=True)
class Launch:
    entry: str  # the kernel's symbol in the cubin
    grid: tuple[IntExpr, IntExpr, IntExpr]
    block: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1  # blocks along x
    dependent: bool = False  # may start before its predecessor ends, and waits for it itself


@dataclass(frozen=True)
class Guard:
    """A condition on a call, which is served only where that is not zero."""

    condition: Expr
    needs: str  # completes "this kernel needs ..."


@dataclass(frozen=True)
class Plan:
    steps: tuple[Launch, ...]
    guards: tuple[Guard, ...] = ()
    workspace_bytes: IntExpr = 0


@dataclass(frozen=True)
class Kernel:
    """A binary and the plan that launches it."""

    cubin: bytes
    plan: Plan

    def with_dependent_launch(self, dependent: bool) -> "Kernel":
        """The same binary, with every step launched that way."""
        steps = tuple(replace(step, dependent=dependent) for step in self.plan.steps)
        return replace(self, plan=replace(self.plan, steps=steps))


def aligned(name: str, address: Expr, pitch_bytes: Expr, alignment: int) -> tuple[Guard, Guard]:
    """Guards that every row of the matrix `name` starts at a multiple of `alignment` bytes."""
    return (
        Guard((address % alignment).equals(0), f"{name} to start at a multiple of {alignment} bytes"),
        Guard((pitch_bytes % alignment).equals(0), f"{name}'s rows a multiple of {alignment} bytes apart"),
    )
