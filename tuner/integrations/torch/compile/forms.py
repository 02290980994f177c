"""Lists the workloads that could stand for a product and its neighbours, the most fused first."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from tuner.errors import InputError
from tuner.integrations.torch.compile import nodes
from tuner.integrations.torch.compile.nodes import name_of, rows_of, same, value
from tuner.integrations.torch.compile.norms import Prologue, prologue_of
from tuner.integrations.torch.compile.pointwise import Read, Step, followed, is_pointwise, tensor_step
from tuner.integrations.torch.compile.products import Product
from tuner.integrations.torch.workloads import allows_tf32
from tuner.runtime.torch_tensors import dtype_name
from tuner.workload import Gemm, untunable
from tuner.workload.operand import part_name
from tuner.workload.steps import TENSOR_STEPS, joined
from tuner.workload.support import MAX_PARTS


class Form(NamedTuple):
    """One call of `tuner::matmul`."""

    gemm: Gemm  # at M = 1
    products: Sequence[Product]  # one for each part of B
    a: Node
    reads: dict[str, Read]  # by their names in the workload
    numbers: list[float]
    ends: Sequence[Node]  # the nodes that it replaces, side by side along N

    @property
    def copied(self) -> list[Node]:
        """The ends that must keep their strides, and so become copies of their part of the result."""
        return [each for each in self.ends if len(self.ends) > 1 and not nodes.may_be_strided(each)]


class _Epilogue(NamedTuple):
    products: Sequence[Product]
    steps: Sequence[Sequence[Step]]  # for each product. Only the first has those from `swiglu` on
    ends: Sequence[Node]


def forms_of(product: Product, others: Sequence[Product], sums: Collection[Node]) -> Iterator[Form]:
    """The forms of a product, alone or with some of the `others`, which come after it in the graph.

    A form that reads one of the `sums` comes after the one that adds up its two terms instead.
    """
    if product.only:
        gemm = replace(product.only, constant_b=product.promises.constant_b)
        yield Form(gemm, [product], product.a, {}, [], [product.node])
        return
    if product.promises.batch_invariant:
        # What fits a fused form depends on the sizes, and each form rounds in its own way.
        own = _prefixes([product], [product.steps], len(product.steps))
        yield from filter(None, (_form(Prologue(product.a, []), each) for each in own))
        return
    users = set(nodes.users_of_rows(rows_of(product.a)))
    siblings = [each for each in others if each.node in users and _are_siblings(product, each)]
    families = [
        *(_gated_pair(*pair) for each in siblings for pair in ((product, each), (each, product))),
        *map(_side_by_side, _groups([product, *siblings])),
        [*_gated_halves(product), *_prefixes([product], [_steps_of(product)], len(product.steps))],
    ]
    for epilogues in filter(None, families):
        for prologue, epilogue in itertools.product(_prologues(epilogues[0].products), epilogues):
            if (with_terms := _with_terms(prologue, epilogue, sums)) != (prologue, epilogue):
                yield from filter(None, [_form(*with_terms)])
            yield from filter(None, [_form(prologue, epilogue)])


def _with_terms(
    prologue: Prologue, epilogue: _Epilogue, sums: Collection[Node]
) -> tuple[Prologue, _Epilogue]:
    """The same work, with each sum's terms in its place as a norm's input or as a residual."""
    if prologue.steps and prologue.x in sums:
        other, x = sorted(prologue.x.all_input_nodes, key=lambda each: is_contiguous_or_false(value(each)))
        prologue = Prologue(x, [tensor_step("residual", other, prologue.x), *prologue.steps])
    steps: list[Step] = []
    for step in epilogue.steps[0]:
        terms = (
            step.reads[0].node.all_input_nodes
            if step.name == "residual" and step.reads[0].node in sums
            else []
        )
        steps += [tensor_step("residual", term, step.end) for term in terms] or [step]
    return prologue, epilogue._replace(steps=[steps, *epilogue.steps[1:]])


def _steps_of(product: Product) -> list[Step]:
    return followed(product.steps, product.node, value(product.node).dtype)


def _prologues(products: Sequence[Product]) -> list[Prologue]:
    """With the norm, if these products are all that use its result, and then without."""
    a = rows_of(products[0].a)
    norm = set(nodes.users_of_rows(a)) == {each.node for each in products} and prologue_of(a)
    return [*([norm] if norm else []), Prologue(products[0].a, [])]


def _end(product: Product, steps: Sequence[Step]) -> Node:
    return steps[-1].end if steps else product.node


def _prefixes(products: Sequence[Product], steps: Sequence[list[Step]], fewest: int) -> list[_Epilogue]:
    """The epilogues with all of the first product's steps, and then with one fewer at a time."""
    firsts = (steps[0][:count] for count in range(len(steps[0]), fewest - 1, -1))
    return [_Epilogue(products, [first, *steps[1:]], [_end(products[0], first)]) for first in firsts]


def _are_siblings(first: Product, later: Product) -> bool:
    """Whether they share A, and the later one's other tensors are at hand when the first runs."""
    if later.only or rows_of(first.a) is not rows_of(later.a):
        return False
    traits = operator.attrgetter(
        "db", "promises", "fast_math", "quantisation", "batch", "a_layout", "b_layout"
    )
    tensors = [later.b, *(read.node for step in later.steps for read in step.reads)]
    types = [(value(each.b).dtype, value(each.node).dtype) for each in (first, later)]
    return traits(first) == traits(later) and types[0] == types[1] and are_known(tensors, first.node)


def are_known(tensors: Sequence[Node], place: Node) -> bool:
    """Whether they are computed before a place, or can be moved there."""
    return all(
        each < place
        or each.op == "get_attr"
        or ((nodes.is_view(each) or is_pointwise(each)) and are_known(each.all_input_nodes, place))
        for each in tensors
    )


def _shared_count(products: Sequence[Product], steps: Sequence[list[Step]]) -> int:
    """How many first steps the products share. Each brings its own vectors along N."""
    place = min(each.node for each in products)

    def is_shared(across: Sequence[Step]) -> bool:
        return len({(step.text, step.numbers) for step in across}) == 1 and all(
            (reads[0].kind == "column" or (reads[0].kind != "matrix" and len(set(reads)) == 1))
            and are_known([read.node for read in reads], place)
            for reads in zip(*(step.reads for step in across), strict=True)
        )

    return len(list(itertools.takewhile(is_shared, zip(*steps, strict=False))))


def _groups(siblings: Sequence[Product]) -> list[tuple[Product, ...]]:
    """The projections to merge with the first: all, then those that need no copy. Too many go in pairs."""
    first = siblings[0]
    alike = tuple(each for each in siblings[: MAX_PARTS + 1] if len(each.steps) == len(first.steps))
    in_place = tuple(each for each in alike if nodes.may_be_strided(each.node))
    groups = dict.fromkeys(each if len(each) <= MAX_PARTS else each[:2] for each in (alike, in_place))
    return [group for group in groups if first in group and len(group) > 1]


def _side_by_side(group: Sequence[Product]) -> list[_Epilogue]:
    """Projections as the parts of one product, the widest first."""
    parts = sorted(group, key=lambda each: -each.n)
    steps = [_steps_of(each) for each in parts]
    counts = range(_shared_count(parts, steps), len(parts[0].steps) - 1, -1)
    prefixes = ([each[:count] for each in steps] for count in counts)
    return [_Epilogue(parts, each, list(map(_end, parts, each))) for each in prefixes]


def _gating(gate: Sequence[Step], up: Sequence[Step]) -> list[Step]:
    """`swiglu` and the steps after it, if the two lists meet in silu(gate) * up."""
    match gate, up:
        case [Step("silu"), product, *rest], [other, *_] if product.end is other.end:
            if product.multiplies_by_matrix and other.multiplies_by_matrix:
                return [Step("swiglu", product.end), *rest]
    return []


def _gated_pair(gate: Product, up: Product) -> list[_Epilogue]:
    """SwiGLU from two weights."""
    gate_steps, up_steps = _steps_of(gate), _steps_of(up)
    count = _shared_count([gate, up], [gate_steps, up_steps])
    gating = _gating(gate_steps[count:], up_steps[count:])
    if not gating or count < max(len(gate.steps), len(up.steps)):
        return []
    return _prefixes([gate, up], [gate_steps[:count] + gating, up_steps[:count]], count + 1)


def _gated_halves(product: Product) -> list[_Epilogue]:
    """SwiGLU from one weight, whose result is cut in two."""
    steps = _steps_of(product)
    users = nodes.users_of_rows(_end(product, steps))
    cuts = [each for user in users for each in (user.users if _splits(user) else [user])]
    if len(cuts) != 2:
        return []
    for gate, up in itertools.permutations(cuts):
        if _is_half(gate, 0) and _is_half(up, 1):
            dtype = value(product.node).dtype
            if gating := _gating(followed([], gate, dtype), followed([], up, dtype)):
                return _prefixes([product], [steps + gating], len(steps) + 1)
    return []


def _splits(node: Node) -> bool:
    return name_of(node) in ("split", "split_with_sizes")


def _is_half(node: Node, index: int) -> bool:
    if name_of(node) != "slice" and not (node.target is operator.getitem and _splits(nodes.source(node))):
        return False
    half = value(node)
    whole = value(nodes.source(node if name_of(node) else nodes.source(node)))
    width = half.shape[-1]
    found = (*half.shape[:-1], 2 * width, half.stride(-1), whole.stride(-1), half.storage_offset())
    return same(found, (*whole.shape, 1, 1, whole.storage_offset() + index * width))


def _form(prologue: Prologue, epilogue: _Epilogue) -> Form | None:
    first, steps = epilogue.products[0], epilogue.steps[0]
    if not _is_worth_storing(epilogue):
        return None
    prologue_text, reads = _spelling(prologue.steps, "a_")
    epilogue_text, more = _spelling(steps, "")
    reads |= more
    for index, each in enumerate(epilogue.steps[1:], 1):
        reads |= {part_name(name, index): read for name, read in _spelling(each, "")[1].items()}
    if first.batch > 1 and any(read.kind == "row" for read in reads.values()):
        return None  # a workload's vectors are the same for every product of a batch
    dtype, sizes = value(first.a).dtype, [each.n for each in epilogue.products]
    gemm = _tunable(
        n=sum(sizes),
        k=first.k,
        batch=first.batch,
        dtype=dtype_name(dtype),
        out_dtype=dtype_name(value(epilogue.ends[0]).dtype),
        compute_dtype="tf32" if dtype == torch.float32 and allows_tf32() else "",
        a_layout="mk" if prologue.steps else first.a_layout,
        b_layout=first.b_layout,
        b_parts="+".join(map(str, sizes)) if len(sizes) > 1 else "",
        a_prologue=prologue_text,
        epilogue=epilogue_text,
        fast_math=first.fast_math,
        **first.promises._asdict(),
        **{"b_dtype": dtype_name(value(first.b).dtype)} | first.quantisation,
    )
    if gemm and first.is_symmetric and not any(untunable(halved := replace(gemm, symmetric=True))):
        gemm = halved
    numbers = [number for step in (*prologue.steps, *steps) for number in step.numbers]
    return Form(gemm, epilogue.products, prologue.x, reads, numbers, epilogue.ends) if gemm else None


def _is_worth_storing(epilogue: _Epilogue) -> bool:
    """Whether the result is dense, and no wider than PyTorch would have stored it.

    The float32 values on the way to a norm or a softmax never leave Inductor's kernel.
    """
    end, results = epilogue.ends[0], [value(each) for each in epilogue.ends]
    if not all(is_contiguous_or_false(each) and each.dtype == results[0].dtype for each in results):
        return False
    is_residual = any(step.name == "residual" for step in epilogue.steps[0][-1:])
    is_stored = is_residual or any(user.op == "output" for user in end.users)
    return is_stored or results[0].itemsize <= value(epilogue.products[0].node).itemsize


def _spelling(steps: Sequence[Step], prefix: str) -> tuple[str, dict[str, Read]]:
    """The steps as a workload has them, and their tensors by the names that it gives them."""
    texts, reads, uses, numbers = [], dict[str, Read](), Counter[str](), itertools.count(1)
    for step in steps:
        if step.name in TENSOR_STEPS:
            uses[step.name] += 1
            names = [f"{prefix}{step.name}{uses[step.name] if uses[step.name] > 1 else ''}"]
        else:
            names = [f"{prefix}t{next(numbers)}" for _ in step.reads]
        texts.append(step.text.format(*names))
        reads.update(zip(names, step.reads, strict=True))
    return joined(*texts), reads


@functools.lru_cache(maxsize=1024)
def _tunable(**columns: Any) -> Gemm | None:
    try:
        gemm = Gemm(1, **columns)
    except InputError:
        return None
    return None if any(untunable(gemm)) else gemm
