"""Picks, among a product's forms, the most fused one that its database serves."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from tuner.integrations.torch.compile.copying import worth_copying
from tuner.integrations.torch.compile.forms import Form, forms_of
from tuner.integrations.torch.compile.nodes import hint, value
from tuner.integrations.torch.compile.products import Product
from tuner.integrations.torch.compile.state import note, note_forgone, router_of
from tuner.integrations.torch.compile.sums import Sums, without_sums
from tuner.integrations.torch.router import UNTUNED
from tuner.integrations.torch.unfused import is_one_kernel
from tuner.workload import Gemm
from tuner.workload.columns import MAX_SIZE

Sizes = list[range]  # of M, in order
_EVERY_M = range(1, MAX_SIZE + 1)


class Chooser:
    """Chooses for one graph. It notes what it chose, and what was wanted and not served.

    A call is right at every M, but only a plain one goes back to PyTorch's kernel where that is faster.
    So with `may_guard`, a symbolic M gets up to three graphs: for the sizes at which all products have a
    fused form that wins, for those at which some have, and for the rest. Where one graph serves every M,
    `usual_m` may name the sizes that forms are judged at.
    """

    def __init__(self, products: list[Product], sums: Sums, may_guard: bool, usual_m: Sequence[int]) -> None:
        self._noted, self._missed = set[Product](), set[Product]()
        self._usual = [range(m, m + 1) for m in sorted(usual_m)]
        self._sums, wins = sums, _fused_wins(products, sums)
        self._sizes = {key: _sizes_of_graph(*each, may_guard) for key, each in wins.items()}

    def __call__(self, forms: Sequence[Form]) -> Form | None:
        wanted = without_sums(forms, self._sums)
        users = (user for form in forms for user in self._sums.get(form.ends[0], ()))
        chosen = next(filter(self._is_served, wanted if all(map(self._is_served, users)) else forms), None)
        if chosen is None and not forms[0].products[0].has_pytorchs_kernel:
            self._note(wanted[0], is_taken=False)
            return next(filter(_has_records, reversed(forms)), None)
        self._note(chosen or wanted[0], is_taken=chosen is not None)
        if any(form is chosen for form in wanted[1:]):
            self._note_forgone(wanted[0])
        return chosen

    def _is_served(self, form: Form) -> bool:
        """Whether it wins at some of the graph's M, or at most of them if it is fused."""
        if form.gemm.batch_invariant:
            return bool(_served(form))
        sizes = self._judged_at(form)
        wins = _count(_where(all, [sizes, _served(form)]))
        return wins > 0 if is_one_kernel(form.gemm) else 2 * wins > _count(sizes)

    def _judged_at(self, form: Form) -> Sizes:
        if isinstance(m := form.products[0].m, int):
            return [range(m, m + 1)]
        return self._usual or self._sizes.get(m.node.expr) or [_bounds(m)]

    def _note(self, form: Form, is_taken: bool) -> None:
        if (is_taken or self._noted.isdisjoint(form.products)) and (verdict := self._verdict(form, is_taken)):
            self._noted.update(form.products)
            self._missed.update(() if is_taken else form.products)
            note(form.products[0].db, *verdict)

    def _note_forgone(self, form: Form) -> None:
        """Notes a form that gave way to a less fused one, if tuning could change that."""
        if self._missed.isdisjoint(form.products) and (verdict := self._verdict(form, is_taken=False)):
            self._missed.update(form.products)
            if verdict[1] in UNTUNED:
                note_forgone(form.products[0].db, *verdict)

    def _verdict(self, form: Form, is_taken: bool) -> tuple[Gemm, str | None] | None:
        """At the traced M, unless a form that is not taken wins there: then at the first where it fails."""
        if not ((m := hint(form.products[0].m)) and (router := router_of(form.products[0].db))):
            return None
        if not is_taken and any(m in each for each in _served(form)):
            lost = _where(lambda has: has == [True, False], [self._judged_at(form), _served(form)])
            m = lost[0].start if lost else m
        gemm = replace(form.gemm, m=m)
        return gemm, None if is_taken else router.objection(gemm, value(form.a).device)


def where_to_split(halves: tuple[Gemm, Gemm], call: Node) -> Sizes:
    """The M of a call of `tuner::matmul` at which both halves of a split norm are served.

    A symbol's bounds are no limit: they start at 2, and vLLM also gives that graph a single row.
    """
    (m, _), device, router = value(call).shape, value(call).device, router_of(call.args[5])
    possible = range(m, m + 1) if isinstance(m, int) else _EVERY_M
    return _where(all, [[possible], *(router.served(each, device) for each in halves)]) if router else []


def _fused_wins(products: list[Product], sums: Sums) -> dict[object, tuple[Any, list[Sizes]]]:
    """Each symbolic M, with the sizes at which a fused form wins, for each product that has any."""
    products = [each for each in products if not isinstance(each.m, int)]
    wins: dict[Product, Sizes] = {}
    for index, product in enumerate(products):
        for form in forms_of(product, products[index + 1 :], sums):
            is_fused = not is_one_kernel(form.gemm) and not form.gemm.batch_invariant
            if is_fused and (served := _where(all, [_served(form), [worth_copying(form)]])):
                wins.update({each: _where(any, [wins.get(each, []), served]) for each in form.products})
    found: dict[object, tuple[Any, list[Sizes]]] = {}
    for product, sizes in wins.items():
        found.setdefault(product.m.node.expr, (product.m, []))[1].append(sizes)
    return found


def _sizes_of_graph(m: Any, wins: list[Sizes], may_guard: bool) -> Sizes:
    """The M that a graph is for, as far as they are known."""
    bounds = _bounds(m)
    if bounds.stop != _EVERY_M.stop:
        return [bounds]  # it may be the user's own range, which no guard may narrow
    everywhere, somewhere = (_where(all, [[bounds], _where(rule, wins)]) for rule in (all, any))
    if not (may_guard and hint(m)):
        return somewhere
    if _is_among(m, everywhere):
        return everywhere
    larger, smaller = (somewhere, everywhere) if _is_among(m, somewhere) else ([bounds], somewhere)
    return _where(lambda has: has == [True, False], [larger, smaller])


def _is_among(m: Any, sizes: Sizes) -> bool:
    """Adds one guard. It is a sum, since a hit in Inductor's cache would guard each side of an `or`."""

    def reaches(edge: int) -> Any:
        return (m + _EVERY_M.stop - edge) // _EVERY_M.stop

    return bool(sum(reaches(each.start) - reaches(each.stop) for each in sizes) > 0)


def _where(rule: Callable[[list[bool]], bool], sets: Sequence[Sizes]) -> Sizes:
    """The sizes that meet a rule about which of the sets have them."""
    edges = sorted({edge for sizes in sets for each in sizes for edge in (each.start, each.stop)})
    found: Sizes = []
    for start, stop in itertools.pairwise(edges):
        if rule([any(start in each for each in sizes) for sizes in sets]):
            found.append(range(found.pop().start if found and found[-1].stop == start else start, stop))
    return found


def _count(sizes: Sizes) -> int:
    return sum(map(len, sizes))


def _served(form: Form) -> Sizes:
    router = router_of(form.products[0].db)
    return router.served(form.gemm, value(form.a).device) if router else []


def _has_records(form: Form) -> bool:
    router = router_of(form.products[0].db)
    return router is not None and router.is_tuned_up_to(0, form.gemm, value(form.a).device)


def _bounds(m: Any) -> range:
    known = m.node.shape_env.bound_sympy(m.node.expr)
    return range(int(max(known.lower, 1)), int(min(known.upper, MAX_SIZE)) + 1)
