"""The rows of `mma.py` as TVM tensor intrinsics: a loop nest that states the meaning, and its replacement.

While it is scheduled, a buffer of fragments has its logical shape, and its scope names the shape of one
fragment. In a replacement, element `[0, slot]` of a fragment stands for that slot of the running lane;
the lowering then gives each lane only its own slots.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tvm import ir, tirx
from tvm.s_tir import TensorIntrin
from tvm.script import tirx as T

from tuner.errors import BuildError
from tuner.intrinsics import mma_calls
from tuner.intrinsics.mma import (
    ACCUMULATOR_SLOTS,
    LANES,
    MMA_M,
    MMA_N,
    MMAS,
    PLAIN,
    Ldmatrix,
    Mma,
    a_row_start,
    accumulator_element,
    b_ldmatrix,
    b_row_start,
)

PIPELINE = "tuner_mma"
RING_SCOPE = "shared.dyn"
STAGING_SCOPE = "shared"
# A call that does nothing. Our pipeline removes it, and any other one fails on it.
PIPELINE_CHECK = f"tuner.needs_pipeline_{PIPELINE}"

Shape = tuple[int, int]
Emit = Callable[..., None]
STORE_SHAPE = (MMA_M, 2 * MMA_N)


def fragment_scope(shape: Shape) -> str:
    return f"local.{shape[0]}x{shape[1]}"


def fragment_shape(scope: str) -> Shape | None:
    """None unless the scope is one of `fragment_scope`."""
    if not scope.startswith("local."):
        return None
    rows, columns = scope.removeprefix("local.").split("x")
    return int(rows), int(columns)


ACCUMULATOR_SCOPE = fragment_scope((MMA_M, MMA_N))


@dataclass(frozen=True)
class Load:
    name: str
    shape: Shape  # what one instruction reads
    scope: str


@dataclass(frozen=True)
class Intrinsics:
    """The registered names for one operand type and one layout of B."""

    load_a: Load
    load_b: Load
    clear: str
    multiply: str
    store: str


@functools.cache
def intrinsics_for(dtype: str, b_layout: str) -> Intrinsics:
    """Registers them on first use. A trace that names them replays only after this call."""
    mma = MMAS[dtype]
    ldmatrix = b_ldmatrix(mma, b_layout)

    def register(role: str, pair: tuple[tirx.PrimFunc, tirx.PrimFunc]) -> str:
        name = f"tuner_m{MMA_M}n{MMA_N}k{mma.k}_{mma.ptx_operand}_{b_layout}_{role}"
        TensorIntrin.register(name, *pair, override=True)
        return name

    def load(role: str, shape: Shape, fragment: Shape, emit: Emit) -> Load:
        scope = fragment_scope(fragment)
        return Load(register(role, _copy(shape, dtype, RING_SCOPE, scope, emit)), shape, scope)

    a_shape, b_shape = (MMA_M, mma.k), _as_stored(b_layout, mma.k, MMA_N)
    b_pair = _as_stored(b_layout, mma.k, 2 * MMA_N)
    store = functools.partial(_emit_store, ldmatrix)
    return Intrinsics(
        load_a=load("load_a", a_shape, a_shape, functools.partial(_emit_load_a, mma)),
        load_b=load("load_b", b_pair, b_shape, functools.partial(_emit_load_b, mma, b_layout)),
        clear=register("clear", _clear(mma.accumulator)),
        multiply=register("multiply", _multiply(mma, b_layout)),
        store=register("store", _copy(STORE_SHAPE, mma.accumulator, ACCUMULATOR_SCOPE, STAGING_SCOPE, store)),
    )


def _as_stored(b_layout: str, k: int, n: int) -> Shape:
    return (k, n) if b_layout == "kn" else (n, k)


def _emit_load_a(mma: Mma, source: tirx.Buffer, target: tirx.Buffer, lane: tirx.Var) -> None:
    third_register = target[0, 2 * mma.register_slots]
    T.evaluate(mma_calls.load_matrices(PLAIN, target[0, 0], third_register, source[a_row_start(mma, lane)]))


def _emit_load_b(mma: Mma, b_layout: str, source: tirx.Buffer, target: tirx.Buffer, lane: tirx.Var) -> None:
    ldmatrix = b_ldmatrix(mma, b_layout)
    fragments = target[0, 0], target[_as_stored(b_layout, 0, MMA_N)]
    T.evaluate(mma_calls.load_matrices(ldmatrix, *fragments, source[b_row_start(mma, ldmatrix, lane)]))


def _emit_store(ldmatrix: Ldmatrix, source: tirx.Buffer, target: tirx.Buffer, lane: tirx.Var) -> None:
    adjacent = T.unroll if ldmatrix.splits_bytes else T.vectorized
    for fragment in range(2):
        for first_slot in range(0, ACCUMULATOR_SLOTS, 2):
            row, n = accumulator_element(lane, first_slot)
            with adjacent(2) as step:
                value = source[0, fragment * MMA_N + first_slot + step]
                T.buffer_store(target, value, [row, ldmatrix.column(fragment, n + step)])


def _copy(
    shape: Shape, dtype: str, source_scope: str, target_scope: str, emit_lane: Emit
) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    rows, columns = shape

    def meaning(source: tirx.Buffer, target: tirx.Buffer) -> None:
        with T.grid(rows, columns) as loops, T.sblock("copy"):
            i, j = T.axis.remap("SS", loops)
            T.buffer_store(target, source[i, j], [i, j])

    def replacement(source: tirx.Buffer, target: tirx.Buffer) -> None:
        with T.thread_binding(LANES, thread="threadIdx.x") as lane:
            emit_lane(source, target, lane)

    def function(emit: Emit) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def copy(source_handle: T.handle, target_handle: T.handle) -> None:
            source = T.match_buffer(source_handle, shape, dtype, scope=source_scope, offset_factor=1)
            target = T.match_buffer(target_handle, shape, dtype, scope=target_scope, offset_factor=1)
            with T.sblock("root"):
                T.reads(source[0:rows, 0:columns])
                T.writes(target[0:rows, 0:columns])
                emit(source, target)

        return copy

    return function(meaning), function(replacement)


def _clear(dtype: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    zero = tirx.const(0, dtype)

    def meaning(c: tirx.Buffer) -> None:
        with T.grid(MMA_M, MMA_N) as loops, T.sblock("clear"):
            T.buffer_store(c, zero, T.axis.remap("SS", loops))

    def replacement(c: tirx.Buffer) -> None:
        T.evaluate(tirx.call_intrin("int32", PIPELINE_CHECK))
        with T.unroll(ACCUMULATOR_SLOTS) as slot:
            T.buffer_store(c, zero, [0, slot])

    def function(emit: Emit) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def clear(handle: T.handle) -> None:
            c = T.match_buffer(handle, (MMA_M, MMA_N), dtype, scope=ACCUMULATOR_SCOPE, offset_factor=1)
            with T.sblock("root"):
                T.reads()
                T.writes(c[0:MMA_M, 0:MMA_N])
                emit(c)

        return clear

    return function(meaning), function(replacement)


def _multiply(mma: Mma, b_layout: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    a_shape, b_shape, c_shape = (MMA_M, mma.k), _as_stored(b_layout, mma.k, MMA_N), (MMA_M, MMA_N)

    def meaning(a: tirx.Buffer, b: tirx.Buffer, c: tirx.Buffer) -> None:
        with T.grid(MMA_M, MMA_N, mma.k) as loops, T.sblock("multiply"):
            i, j, k = T.axis.remap("SSR", loops)
            left, right = (T.Cast(mma.accumulator, x) for x in (a[i, k], b[_as_stored(b_layout, k, j)]))
            T.buffer_store(c, c[i, j] + left * right, [i, j])

    def replacement(a: tirx.Buffer, b: tirx.Buffer, c: tirx.Buffer) -> None:
        T.evaluate(mma_calls.multiply_add(mma, a[0, 0], b[0, 0], c[0, 0]))

    def function(emit: Emit) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def multiply(a_handle: T.handle, b_handle: T.handle, c_handle: T.handle) -> None:
            a = T.match_buffer(a_handle, a_shape, mma.operand, scope=fragment_scope(a_shape), offset_factor=1)
            b = T.match_buffer(b_handle, b_shape, mma.operand, scope=fragment_scope(b_shape), offset_factor=1)
            c = T.match_buffer(c_handle, c_shape, mma.accumulator, scope=ACCUMULATOR_SCOPE, offset_factor=1)
            with T.sblock("root"):
                T.reads(c[0:MMA_M, 0:MMA_N], a[0:MMA_M, 0 : mma.k], b[0 : b_shape[0], 0 : b_shape[1]])
                T.writes(c[0:MMA_M, 0:MMA_N])
                emit(a, b, c)

        return multiply

    return function(meaning), function(replacement)


def _refuse_pipeline(_call: ir.Call) -> NoReturn:
    raise BuildError(
        f'a module tiled by the mma rule must be built with pipeline="{PIPELINE}", as '
        "tuner.rules.mma.meta_schedule.build does: other pipelines leave out its barriers"
    )


ir.register_op_attr(PIPELINE_CHECK, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
ir.register_op_attr(PIPELINE_CHECK, "default.FLowerIntrinsic", _refuse_pipeline)
