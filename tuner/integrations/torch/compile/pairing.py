"""Joins a call of `tuner::matmul` with the one that normalises its result, so that they split the norm."""

import operator
from collections.abc import Callable, Sequence

from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Graph, Node

from tuner.integrations.torch import schemas
from tuner.integrations.torch.compile.forms import are_known
from tuner.integrations.torch.compile.nodes import rows_of, same, value
from tuner.integrations.torch.compile.rewriting import add_call, erase, move_before
from tuner.integrations.torch.workloads import named_workload
from tuner.workload import Gemm
from tuner.workload.split_norm import halves_of

# Gives the M at which to use both halves, for the first of the two calls.
Splitting = Callable[[tuple[Gemm, Gemm], Node], Sequence[range]]


def join_pairs(graph: Graph, splitting: Splitting) -> None:
    mutations = list(filter(is_mutation_op, graph.nodes))
    for second in graph.find_nodes(op="call_function", target=schemas.matmul):
        gemm = named_workload(second.args[4])
        names = [tensor.name for tensor in gemm.formula("a_prologue").tensors] if gemm.is_normalised else []
        if not (places := [place for place, each in enumerate(gemm.extras) if each.name in names]):
            continue
        a, b, extras, numbers, key, db = second.args
        # Of the two terms of a sum, either may be the first call's result.
        ways = [(a, list(extras))]
        if gemm.a_prologue.startswith("residual+"):
            ways.append((extras[places[0]], [*extras[: places[0]], a, *extras[places[0] + 1 :]]))
        for given, others in ways:
            first = rows_of(given)
            if not (
                _can_join(first, second, [b, *others], mutations) and same(value(first).shape, value(a).shape)
            ):
                continue
            halves = halves_of(named_workload(first.args[4]), gemm)
            if halves and (sizes := splitting(halves, first)):
                edges = [edge for each in sizes for edge in (each.start, each.stop)]
                split = *(each.key for each in halves), places, edges
                _join(first, second, (*first.args[:5], b, others, numbers, key, db, *split))
                break


def _can_join(first: Node, second: Node, read: list[Node], mutations: list[Node]) -> bool:
    """Whether the second call, which reads these besides the first's result, can move up to the first."""
    if first.target is not schemas.matmul or first.args[5] != second.args[5] or value(first).dim() != 2:
        return False
    return are_known(read, first) and not any(first < each < second for each in mutations)


def _join(first: Node, second: Node, arguments: tuple[Node, ...]) -> None:
    with first.graph.inserting_before(first):
        pair = add_call(schemas.pair, *arguments)
        results = [first.graph.call_function(operator.getitem, (pair, index)) for index in range(2)]
    for each in pair.all_input_nodes:
        move_before(pair, each)
    for old, new, fake in zip((first, second), results, value(pair), strict=True):
        new.meta["val"] = fake
        old.replace_all_uses_with(new)
    erase(second)
    erase(first)
