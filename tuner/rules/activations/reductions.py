"""Combines a float32 of each thread, in a fixed order. Every thread gets the result."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tuner.intrinsics.elementwise import float_op
from tuner.intrinsics.emit import T, Value, assign, ptx, register, registers, u32, when
from tuner.rules.activations.launch import FLOAT_BYTES
from tuner.rules.wgmma.layout import WARP_THREADS

Combine = Callable[[Value, Value], Value]


class Team(NamedTuple):
    """The warps that share a row, from the block's first."""

    thread: Value
    warps: int
    meet: Callable[[], None]  # synchronises them


def sum_of_squares(values: Iterable[Value]) -> Value:
    """Of a thread's own values, in their order."""
    total = register("total", 0.0, "float32")
    for x in values:
        assign(total, float_op("fma", x, x, total))
    return total


def over_lanes(values: Sequence[Value], combine: Combine, lanes: int, apart: int = 1) -> Sequence[Value]:
    """Each value by itself, among each so many lanes. The values are registers, and are overwritten."""
    while lanes := lanes // 2:
        for value in values:
            other = T.tvm_warp_shuffle_xor(u32(0xFFFFFFFF), value, lanes * apart, 32, 32)
            assign(value, combine(value, other))
    return values


def over_team(values: Sequence[Value], combine: Combine, team: Team, shared: Value) -> Sequence[Value]:
    """`shared` is the address of a word for each value and warp, which nothing else uses."""
    over_lanes(values, combine, WARP_THREADS)
    if team.warps == 1:
        return values
    starts = [shared + u32(index * team.warps * FLOAT_BYTES) for index in range(len(values))]
    with when(team.thread % WARP_THREADS < 1):
        for start, value in zip(starts, values, strict=True):
            ptx("st.shared.b32", start + u32(team.thread // WARP_THREADS * FLOAT_BYTES), value)
    team.meet()
    parts = [registers("totals", team.warps, "float32") for _ in values]
    for start, totals in zip(starts, parts, strict=True):
        for warp, each in enumerate(totals):
            ptx("ld.shared.b32", each, start + u32(FLOAT_BYTES * warp))
    return [functools.reduce(combine, totals) for totals in parts]
