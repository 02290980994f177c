"""A PrimFunc as stages, each of which defines every element of one buffer. Anything else is refused."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import s_tir, tirx


class Unrecognised(Exception):
    """The message says why a function is no workload of ours."""


class Stage(NamedTuple):
    buffer: Any
    indices: list[Any]  # the variable that runs along each of its dimensions
    value: Any  # an element, or one term of the sum that gives it
    summed: Any = None  # the sum's IterVar


def stages_of(function: tirx.PrimFunc) -> list[Stage]:
    """In their order. Each reads only inputs and earlier stages, and the last alone writes a parameter."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        raise Unrecognised("it is not made of blocks")
    root = _plain_block(function.body)
    if root.iter_vars or root.init is not None:
        raise Unrecognised("it has no root block")
    nests = root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body]
    stages = [_stage(nest) for nest in nests]
    written = [stage.buffer for stage in stages]
    is_output = [position(buffer, root.alloc_buffers) is None for buffer in written]
    if any(is_output[:-1]) or position(written[-1], function.params) is None:
        raise Unrecognised("it does not end in its one output")
    if any(position(buffer, written) != place for place, buffer in enumerate(written)):
        raise Unrecognised("it writes a buffer twice")
    return stages


def position(item: Any, items: Sequence[Any]) -> int | None:
    """`==` on TVM's variables builds an expression."""
    return next((place for place, each in enumerate(items) if each.same_as(item)), None)


def same_size(left: Any, right: Any) -> bool:
    if isinstance(left, tirx.IntImm) and isinstance(right, tirx.IntImm):
        return bool(left.value == right.value)
    return bool(tvm_ffi.structural_equal(left, right))


def is_number(expr: Any, value: int) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == value


def _plain_block(realize: s_tir.SBlockRealize) -> s_tir.SBlock:
    if not is_number(realize.predicate, 1) or realize.block.match_buffers:
        raise Unrecognised(f"its block {realize.block.name_hint} has a predicate or a view")
    return realize.block


def _stage(nest: Any) -> Stage:
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(nest.block.body, tirx.BufferStore):
        raise Unrecognised("it is more than a sequence of loop nests with one store each")
    block, store = _plain_block(nest), nest.block.body
    spatial = [each for each in block.iter_vars if each.iter_type == tirx.IterVar.DataPar]
    covers = len(spatial) == len(store.indices) and all(
        index.same_as(each.var) and same_size(each.dom.extent, size)
        for each, index, size in zip(spatial, store.indices, store.buffer.shape, strict=True)
    )
    if not covers or not _runs_through_its_domain(nest, loops):
        raise Unrecognised(f"its block {block.name_hint} is scheduled, or does not fill its buffer in order")
    if len(spatial) == len(block.iter_vars) and block.init is None:
        return Stage(store.buffer, list(store.indices), store.value)
    return _sum(block, [each for each in block.iter_vars if each.iter_type != tirx.IterVar.DataPar])


def _runs_through_its_domain(realize: s_tir.SBlockRealize, loops: list[tirx.For]) -> bool:
    return len(loops) == len(realize.iter_values) and all(
        value.same_as(loop.loop_var)
        and loop.kind == tirx.ForKind.SERIAL
        and (loop.step is None or is_number(loop.step, 1))
        and is_number(loop.min, 0)
        and same_size(loop.extent, each.dom.extent)
        for loop, value, each in zip(loops, realize.iter_values, realize.block.iter_vars, strict=True)
    )


def _sum(block: s_tir.SBlock, reduced: list[Any]) -> Stage:
    store, start = block.body, block.init
    own = store.buffer[tuple(store.indices)]
    is_sum = (
        [each.iter_type for each in reduced] == [tirx.IterVar.CommReduce]
        and isinstance(start, tirx.BufferStore)
        and tvm_ffi.structural_equal(start.buffer[tuple(start.indices)], own)
        and is_number(start.value, 0)
        and isinstance(store.value, tirx.Add)
        and tvm_ffi.structural_equal(store.value.a, own)
    )
    if not is_sum:
        raise Unrecognised(f"its block {block.name_hint} is not a sum from zero along one axis")
    return Stage(store.buffer, list(store.indices), store.value.b, reduced[0])
