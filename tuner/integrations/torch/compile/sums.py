"""Finds the residual sums that need not be stored, since both of their users can add the terms again.

Each stored sum is rounded to 16 bits, and Inductor stores few. Leaving out every other one keeps a deep
model about as accurate as Inductor does.
"""

from collections.abc import Iterator, Sequence

from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Graph, Node

from tuner.integrations.torch.compile.copying import worthwhile_forms
from tuner.integrations.torch.compile.forms import Form
from tuner.integrations.torch.compile.nodes import name_of, narrowest, same, value
from tuner.integrations.torch.compile.products import Product, products_of

Sums = dict[Node, list[Form]]  # each with the forms that take its terms
_USES = 3  # the norm's square, the norm's result and the next sum


def unstored_sums(graph: Graph) -> Sums:
    """The sums that one product would end with, a second normalises and a third has as its residual."""
    calls, mutations = list(_calls(products_of(graph))), list(filter(is_mutation_op, graph.nodes))
    sums: Sums = {}
    for index, (form, *_) in enumerate(calls):
        total = form.ends[0]
        if not (_is_sum(total) and len(set(_uses(total))) == _USES) or any(
            _adds(form, each) for each in sums
        ):
            continue
        norms = [each for each in calls[index + 1 :] if each[0].a is total and each[0].gemm.is_normalised]
        adders = [each for each in calls[index + 1 :] if _adds(each[0], total)]
        if len(norms) == len(adders) == 1:
            users = [next(worthwhile_forms(first, others, [total])) for _, first, others in (*norms, *adders)]
            last = max(end for user in users for end in user.ends)
            if not any(_reads(user, total) for user in users) and not any(
                total < each < last for each in mutations
            ):
                sums[total] = users
    return sums


def without_sums(forms: Sequence[Form], sums: Sums) -> Sequence[Form]:
    """A product's forms but for those that would store one of the sums."""
    return [form for form in forms if form.ends[0] not in sums] or forms


def _calls(pending: list[Product]) -> Iterator[tuple[Form, Product, list[Product]]]:
    """The most fused form of each call if every sum were stored, with the products that it was made from."""
    while pending:
        first, *pending = pending
        if form := next(worthwhile_forms(first, pending, ()), None):
            yield form, first, pending
            pending = [each for each in pending if each not in form.products]


def _is_sum(node: Node) -> bool:
    """Whether it adds two matrices of its own shape and type."""
    terms = [value(each) for each in node.all_input_nodes]
    if name_of(node) != "add" or node.kwargs or len(terms) != 2:
        return False
    return all(
        same(getattr(each, "shape", ()), value(node).shape) and each.dtype == value(node).dtype
        for each in terms
    )


def _uses(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from [user] if narrowest(user) is user else _uses(user)


def _adds(form: Form, total: Node) -> bool:
    return any(name.startswith("residual") and read.node is total for name, read in form.reads.items())


def _reads(form: Form, total: Node) -> bool:
    return total in (form.a, *(read.node for read in form.reads.values()))
