"""Routes a model's linear layers through a database's kernels."""

import itertools
import os
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import nn

from tuner.database import DEFAULT_PATH
from tuner.errors import InputError, MissingRecordError
from tuner.integrations.torch.compile import compiled_products, forgone_workloads, mark, refresh
from tuner.integrations.torch.coverage import Coverage
from tuner.integrations.torch.families import Families
from tuner.integrations.torch.forward import Forward, set_forward
from tuner.integrations.torch.layers import (
    ASKED,
    Layer,
    abridged,
    is_among,
    is_linear,
    layers_of,
    promises_for,
)
from tuner.integrations.torch.router import ROUTERS, UNTUNED, Calls, Router, name_of
from tuner.integrations.torch.workloads import shape_list
from tuner.runtime.sources import read_served
from tuner.workload import Gemm, check_switch
from tuner.workload.split_norm import wholes_of


class Applied:
    """The result of `apply`, which prints how much of the model is served.

    `replaced` has the layers' names, and `skipped` the reason for each other.
    """

    def __init__(
        self,
        db: str,
        router: Router,
        layers: Sequence[Layer] = (),
        families: Families | None = None,
        lacks: Mapping[str, str | None] = {},
        options: Mapping[str, object] = {},
    ) -> None:
        reasons = {layer.name: layer.obstacle or lacks[layer.name] for layer in layers}
        self.replaced = [name for name, reason in reasons.items() if not reason]
        self.skipped = {name: reason for name, reason in reasons.items() if reason}
        self._layers = [(name, weakref.ref(module), obstacle) for name, module, obstacle in layers]
        self._db, self._router, self._families, self._lacks = db, router, families, lacks
        self._options = options
        self._before, self._compiled_before = router.counts(), compiled_products(db)
        self._forgone_before = forgone_workloads(db)

    def calls(self) -> list[Calls]:
        """The calls made since, with their counts. A CUDA graph's replays do not count."""
        return _listed(self._router.counts() - self._before)

    def misses(self, path: str | os.PathLike[str] | None = None) -> list[Gemm]:
        """The workloads that lack tuning, so that PyTorch or a less fused kernel ran in their place.

        With `path`, they are written for `tune-gemm`.
        """
        counts: Counter[Gemm] = Counter()
        for gemm, reason in itertools.chain(self.calls(), *self._in_graphs()):
            if reason in UNTUNED:
                counts[gemm] += gemm.count
        return shape_list(counts, path)

    def undo(self) -> None:
        """Gives the layers back to PyTorch."""
        for layer in self._living_layers():
            set_forward(layer.module, None)
        self._layers.clear()

    def __repr__(self) -> str:
        layers = self._living_layers()
        if not layers and (self.replaced or self.skipped):
            return "tuner no longer routes the model."
        known = self._db, self._router.served, self._families, layers, self._lacks
        return "\n".join(Coverage(*known, self.calls(), *self._in_graphs(), self._options).lines())

    def _living_layers(self) -> list[Layer]:
        modules = ((name, reference(), obstacle) for name, reference, obstacle in self._layers)
        return [Layer(name, module, obstacle) for name, module, obstacle in modules if module is not None]

    def _in_graphs(self) -> tuple[list[Calls], list[Calls]]:
        """The products and the forgone workloads of new graphs, and of earlier ones if Dynamo reuses them.

        It does if the products fit the model, and all that are ours at some M have been called since.
        """
        products, forgone = compiled_products(self._db), forgone_workloads(self._db)
        fitting = self._fitting(products & self._compiled_before)
        called = {whole for gemm, _ in self.calls() for whole in wholes_of(gemm.any_m)}
        ours = [gemm for gemm, reason in fitting if reason is None]
        new_products, new_forgone = products - self._compiled_before, forgone - self._forgone_before
        if {gemm.m for gemm in ours} != {gemm.m for gemm in ours if gemm.any_m not in called}:
            new_products += fitting
            new_forgone += self._fitting(forgone & self._forgone_before)
        return _listed(new_products), _listed(new_forgone)

    def _fitting(self, counts: Counter[Calls]) -> Counter[Calls]:
        modules = [each.module for each in self._living_layers()]
        fitting = (each for each in counts if any(is_among(module, [each.gemm]) for module in modules))
        return Counter({each: counts[each] for each in fitting})


def _listed(counts: Counter[Calls]) -> list[Calls]:
    return [Calls(replace(gemm, count=count), reason) for (gemm, reason), count in counts.items()]


def apply(
    model: nn.Module,
    db: str | os.PathLike[str] = DEFAULT_PATH,
    *,
    constant_b: bool = False,
    batch_invariant: bool = False,
    skip: Collection[str] = (),
    allow_predicted: bool = False,
) -> Applied:
    """Routes a model's linear layers and experts, in place. Calling it then runs the database's native code.

    `constant_b` promises that no kernel which may still be running when a layer starts writes its weight.
    With `batch_invariant`, a layer or a call that no such record serves is an error. `skip` names modules
    to leave alone.
    """
    layers, name = layers_of(model, skip, batch_invariant), name_of(db)
    promises = promises_for(model, constant_b, batch_invariant)
    check_switch("allow_predicted", allow_predicted)
    served = read_served(name)
    families = Families(served.records, promises, allow_predicted)
    lacks = {each.name: families.lack(each.module) for each in layers if not each.obstacle}
    if batch_invariant:
        _check_all_are_served(layers, lacks)
    router = ROUTERS.open(name, allow_predicted, served)
    for each in layers:
        forward = None if each.obstacle else Forward(each.module, name, promises, not lacks[each.name])
        set_forward(each.module, forward)
    mark(layers, name, promises)
    options = {**promises._asdict(), "skip": [skip] if isinstance(skip, str) else list(skip)}
    return Applied(name, router, layers, families, lacks, options)


def use(db: str | os.PathLike[str] = DEFAULT_PATH, *, allow_predicted: bool = False) -> Applied:
    """Serves `torch.ops.tuner.linear` from `db`, also in a saved model that names another database."""
    check_switch("allow_predicted", allow_predicted)
    router = ROUTERS.use(db, allow_predicted)
    refresh()
    return Applied(name_of(db), router)


def _check_all_are_served(layers: Sequence[Layer], lacks: dict[str, str | None]) -> None:
    advice = "Name in `skip` the layers that may stay with PyTorch"
    linear = [layer for layer in layers if is_linear(layer.module)]
    if blocked := [f"{name} ({why})" for name, _, why in linear if why not in (None, ASKED)]:
        raise InputError(f"batch_invariant cannot cover {abridged(blocked)}. {advice}")
    if missing := [f"{name} ({why})" for name, why in lacks.items() if why]:
        raise MissingRecordError(
            f"batch_invariant cannot cover {abridged(missing)}. {advice}, "
            "or tune the list of tuner.torch.record(..., batch_invariant=True)"
        )
