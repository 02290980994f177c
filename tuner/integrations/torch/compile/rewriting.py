"""Replaces the products of a graph, and what they absorb, with calls of `tuner::matmul`."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config
from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Graph, Node, map_arg

from tuner.integrations.torch import schemas
from tuner.integrations.torch.compile.copying import worthwhile_forms
from tuner.integrations.torch.compile.forms import Form
from tuner.integrations.torch.compile.nodes import rows_of, same, value
from tuner.integrations.torch.compile.pointwise import Read
from tuner.integrations.torch.compile.products import Product, products_of
from tuner.integrations.torch.workloads import key_for_cpp
from tuner.workload import B
from tuner.workload.operand import part_name
from tuner.workload.scaling import B_SCALES

aten = torch.ops.aten
Choice = Callable[[Sequence[Form]], Form | None]


def rewrite(graph: Graph, choose: Choice, sums: Collection[Node]) -> None:
    """Replaces each product with the form that `choose` picks from its forms, if it picks one."""
    pending, mutations = products_of(graph), list(filter(is_mutation_op, graph.nodes))
    for node in graph.find_nodes(op="call_function", target=schemas.mark):
        graph.erase_node(node)
    while pending:
        offered = worthwhile_forms(pending.pop(0), pending, sums)
        forms = [form for form in offered if not _crosses(form, mutations)]
        if forms and (form := choose(forms)):
            pending = [each for each in pending if each not in form.products]
            for old, new in _replace(form).items():
                for each in pending:
                    each.follow(old, new)


def _crosses(form: Form, mutations: Sequence[Node]) -> bool:
    """Whether it would move a read past a write. A graph's writes come last, unless a pass has moved them."""
    if not (earlier := [write for write in mutations if write < max(form.ends)]):
        return False
    a = rows_of(form.a) if len(form.products) > 1 else form.a  # each product may have its own copy
    given, first, pending = {a, *_beside_a(form)}, min(form.ends), set(form.ends)
    while pending:  # over the nodes that the form absorbs
        pending.remove(node := max(pending))
        first = min(first, node)
        pending |= {each for each in node.all_input_nodes if type(value(each)) is not torch.SymInt} - given
    return first < earlier[-1]


def _beside_a(form: Form) -> list[Node]:
    """The call's other tensors."""
    factors = (node for each in form.products for node in (each.b, *each.scales.values()))
    return [*factors, *(read.node for read in form.reads.values())]


def _replace(form: Form) -> dict[Node, Node]:
    """Puts the call in the graph, and gives the node that now stands for each of the form's ends."""
    place, graph, copied = min(form.ends), form.a.graph, form.copied
    for node in (form.a, *_beside_a(form)):
        move_before(place, node)
    with graph.inserting_before(place):
        results = [result := _call(form)]
        if len(form.ends) > 1:
            cuts = itertools.pairwise(itertools.accumulate(form.gemm.part_sizes, initial=0))
            results = [add_call(aten.slice.Tensor, result, 1, *cut) for cut in cuts]
    replaced = {}
    for end, result in zip(form.ends, results, strict=True):
        with graph.inserting_before(end):
            replaced[end] = _reshaped(_dense(result) if end in copied else result, _sizes(end))
        end.replace_all_uses_with(replaced[end])
        erase(end)
    return replaced


def _call(form: Form) -> Node:
    gemm, first = form.gemm, form.products[0]
    batch = [gemm.batch] if gemm.batch > 1 else []
    a = _reshaped(form.a, [*batch, -1, gemm.k])
    if gemm.a_layout == "mk" and not same(value(a).stride()[-1:], [1]):
        a = _dense(a)
    weights = {part_name(B, index): _weight(each, batch) for index, each in enumerate(form.products)}
    given = weights | first.scales
    if B_SCALES in first.scales and not first.layer:
        given[B_SCALES] = add_call(aten.permute.default, given[B_SCALES], [1, 0])
    extras = [given.get(each.name) or _extra(form.reads[each.name], batch) for each in gemm.extras]
    key = key_for_cpp(gemm) if config.cpp_wrapper else gemm.key
    return add_call(schemas.matmul, a, weights[B], extras, form.numbers, key, first.db)


def _weight(product: Product, batch: list[int]) -> Node:
    if product.is_linear:
        return add_call(aten.permute.default, product.b, [1, 0])
    is_stored = product.layer or product.only
    return product.b if is_stored else _reshaped(product.b, [*batch, product.k, product.n])


def _extra(read: Read, batch: list[int]) -> Node:
    is_matrix = read.kind == "matrix"
    return _reshaped(read.node, [*batch, -1, int(value(read.node).shape[-1])] if is_matrix else [-1])


def _dense(node: Node) -> Node:
    return add_call(aten.clone.default, node, memory_format=torch.contiguous_format)


def _reshaped(node: Node, sizes: list[Any]) -> Node:
    shape = value(node).shape
    pairs = zip(shape, sizes, strict=False)
    if len(shape) == len(sizes) and all(new == -1 or (type(old) is int and old == new) for old, new in pairs):
        return node
    return add_call(aten.reshape.default, node, sizes)


def _sizes(node: Node) -> list[Any]:
    """A node's shape as arguments. Each symbol is taken where it first appears, but for the last of them."""
    sizes = list(value(node).shape)
    symbolic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if len(symbolic) < 2:
        return [-1 if axis in symbolic else size for axis, size in enumerate(sizes)]
    origins = {axis: _origin(node.graph, sizes[axis]) for axis in symbolic}
    last = max(origins, key=lambda axis: origins[axis][0])
    for axis, (origin, its_axis) in origins.items():
        if axis == last:
            sizes[axis] = -1
        else:
            sizes[axis] = origin if its_axis is None else add_call(aten.sym_size.int, origin, its_axis)
    return sizes


def _origin(graph: Graph, size: torch.SymInt) -> tuple[Node, int | None]:
    """The first node that is a size, or that has it along some axis."""
    for node in graph.nodes:
        given = value(node)
        if isinstance(given, torch.SymInt) and same([given], [size]):
            return node, None
        for axis, each in enumerate(given.shape if isinstance(given, torch.Tensor) else ()):
            if same([each], [size]):
                return node, axis
    raise AssertionError(f"no node has the size {size}")


def add_call(target: Any, first: Node, *others: Any, **keywords: Any) -> Node:
    node = first.graph.call_function(target, (first, *others), keywords)
    with value(first).fake_mode, enable_python_dispatcher(), torch.no_grad():
        node.meta["val"] = target(*map_arg(node.args, value), **keywords)
    return node


def move_before(place: Node, node: Node) -> None:
    if node > place:
        for each in node.all_input_nodes:
            move_before(place, each)
        place.prepend(node)


def erase(node: Node) -> None:
    """Erases a node that nothing uses, and then those that only it used."""
    if node.op == "call_function" and not node.users and not node._erased and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase(each)
