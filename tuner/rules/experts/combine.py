"""The kernel that adds each token's pairs times their weights, in float32 and in the order of the slots."""

from typing import NamedTuple

from tuner.intrinsics import copies, hopper
from tuner.intrinsics.elementwise import float_op
from tuner.intrinsics.emit import T, Value, assign, register, registers, u32
from tuner.rules.experts.launch import WORD_BYTES, combining_threads, pieces_of, run_of
from tuner.rules.wgmma.parameters import Parameters
from tuner.rules.wgmma.rounding import packed, rounded, widened
from tuner.workload import Gemm, byte_width
from tuner.workload.formula import FLOAT

_SLOTS_AT_ONCE = 12  # whose loads a thread has on their way
_VECTOR_BYTES = 16


class _Pair(NamedTuple):
    row: Value  # of the results
    is_present: Value
    weight: Value  # its bits


def emit_combine(gemm: Gemm, values: Parameters, can_wait: bool, is_sorted: bool) -> None:
    run, pieces, threads, top_k = run_of(gemm), pieces_of(gemm), combining_threads(gemm), gemm.top_k or 1
    T.device_entry()
    block, thread = T.cta_id([values.blocks]), T.thread_id([threads])
    token = register("token", (block // pieces).astype("int64"), "int64")
    column = register("column", (block % pieces).astype("int64") * (threads * run) + thread * run, "int64")
    sums = [register("sum", 0.0, FLOAT) for _ in range(run)]
    for first in range(0, top_k, _SLOTS_AT_ONCE):
        slots = range(first, min(first + _SLOTS_AT_ONCE, top_k))
        pairs = [_pair(gemm, values, token, slot, is_sorted) for slot in slots]
        if can_wait and not first:
            hopper.await_predecessor()
            hopper.release_successor()
        results = [_fetch(gemm, values, pair, column) for pair in pairs]
        for pair, words in zip(pairs, results, strict=True):
            weight = T.Select(pair.is_present, widened(pair.weight, FLOAT), T.float32(0))
            factor = register("weight", weight, FLOAT)
            for at, total in enumerate(sums):
                value = widened(words[at // 2], gemm.dtype, at % 2)
                assign(total, float_op("fma", value, factor, total))
    with T.If(column < gemm.out_n), T.Then():
        _store(values.c + token * values.c_pitch + column * byte_width(gemm.out_dtype), sums, gemm.out_dtype)


def _pair(gemm: Gemm, values: Parameters, token: Value, slot: int, is_sorted: bool) -> _Pair:
    number = token * (gemm.top_k or 1) + slot
    weight = copies.load_index(values.weights + token * values.weights_token + values.weights_slot * slot)
    if is_sorted:
        row = copies.load_index(values.rows + number * WORD_BYTES)
        return _Pair(row.astype("int64"), T.reinterpret("int32", row) >= 0, weight)
    expert = copies.load_index(values.ids + token * values.ids_token + values.ids_slot * slot)
    return _Pair(number, expert < u32(gemm.experts or 1), weight)


def _fetch(gemm: Gemm, values: Parameters, pair: _Pair, column: Value) -> list[Value]:
    """A run of a pair's results, two to a word. An absent pair has zeros."""
    size, run = byte_width(gemm.dtype), run_of(gemm)
    words = registers("words", max(run // 2, 1), "uint32")
    address = values.results + (pair.row * gemm.out_n + column) * size
    is_wanted = T.And(pair.is_present, column < gemm.out_n)
    copies.load_strided(words, min(run * size, WORD_BYTES), address, 0, 0, is_wanted)
    return words


def _store(address: Value, sums: list[Value], dtype: str) -> None:
    """Stores vectors, where the output is aligned for them."""
    size = byte_width(dtype)
    vector_bytes = min(len(sums) * size, _VECTOR_BYTES)

    def one_by_one() -> None:
        for at, total in enumerate(sums):
            copies.store_global(address + at * size, [rounded(total, dtype)], size)

    if len(sums) == 1:
        one_by_one()
        return
    with T.If(T.EQ(address & vector_bytes - 1, T.int64(0))):
        with T.Then():
            for first in range(0, len(sums), vector_bytes // size):
                words = packed(sums[first:][: vector_bytes // size], dtype)
                copies.store_global(address + first * size, words, WORD_BYTES)
        with T.Else():
            one_by_one()
