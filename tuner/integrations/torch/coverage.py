"""Says in a few lines how much of a model our kernels serve, what is left, and how to tune that.

Eager calls are counted as they run. A product that a compiled graph leaves to PyTorch never reaches us, so
it is known once for its graph. A skipped layer may be seen in neither, and then its weights stand for it.
"""

import functools
import itertools
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from tuner.errors import InputError
from tuner.integrations.torch import router
from tuner.integrations.torch.families import NO_RECORD_FOR, Families
from tuner.integrations.torch.layers import ASKED, Layer, abridged, is_among, weight_like, weights_of
from tuner.integrations.torch.router import UNTUNED, Calls
from tuner.workload import Gemm
from tuner.workload.routing import experts_in_use

_MAX_REASONS = 5
_MAX_SHARES = 3  # in a line about what can be served


class Coverage(NamedTuple):
    """A model's layers, and the products that have been seen since `apply`."""

    db: str
    served: Callable[[Gemm, torch.device], list[range]]  # the M at which our kernel wins
    families: Families | None
    layers: Sequence[Layer]
    lacks: Mapping[str, str | None]  # for each layer without an obstacle, why it has no record
    calls: Sequence[Calls]
    in_graphs: Sequence[Calls]
    forgone: Sequence[Calls]  # untuned workloads, in whose place the graphs run less fused ones
    options: Mapping[str, object]  # the keywords of `apply` that `tune` takes too

    def lines(self) -> Iterator[str]:
        routed = sum(not self._reason(layer) for layer in self.layers)
        what = f"routes {routed} of {len(self.layers)} layers" if self.families else "serves its operator"
        yield f"tuner {what} from {self.db}."
        unseen = [layer for layer in self.layers if self._reason(layer) and not self._is_seen(layer)]
        yield from self._served(unseen) if self.calls or self.in_graphs else self._servable()
        left = [
            *_left_products(self.in_graphs, "compiled product", self._seen_share(unseen)),
            *_left_products(self.calls, "call", self._seen_share(unseen)),
            *self._left_layers(unseen),
        ]
        if left:
            left.sort(key=lambda entry: -entry[0])
            yield "Left to PyTorch:"
            yield from (f"  {percent(share)} of {text}" for share, text in left[:_MAX_REASONS])
        if len(left) > _MAX_REASONS:
            yield f"  and {len(left) - _MAX_REASONS} more, which applied.skipped and applied.calls() name"
        yield from self._remedy(unseen)

    def _reason(self, layer: Layer) -> str | None:
        return layer.obstacle or self.lacks[layer.name]

    def _is_seen(self, layer: Layer) -> bool:
        """Whether a skipped layer's products are among those seen, as far as their sizes tell."""
        products = [
            *self.in_graphs,
            *(each for each in self.calls if each.gemm.experts or not layer.obstacle),
        ]
        return layer.obstacle != ASKED and is_among(layer.module, (gemm for gemm, _ in products))

    def _share(self, layers: Iterable[Layer]) -> float:
        return _weight_bytes(layers) / (_weight_bytes(self.layers) or 1)

    def _seen_share(self, unseen: Sequence[Layer]) -> float:
        return 1 - self._share(unseen)

    def _served(self, unseen: Sequence[Layer]) -> Iterator[str]:
        seen = self._seen_share(unseen)
        if graphs := self.in_graphs:
            yield f"Its kernels have {_tally(graphs, 'compiled product')}: {_shares(graphs, seen)}."
        if self.forgone:
            untuned = f"{_counted(self.forgone, 'product')} at M = {_sizes_of(self.forgone)}"
            yield f"Less fused kernels stand in for {untuned}, whose most fused form is not tuned."
        if not graphs or any(reason for _, reason in self.calls):
            yield f"Its kernels ran {_tally(self.calls, 'call')}: {_shares(self.calls, seen)}."
        elif self.calls:
            yield f"Its kernels ran {_counted(self.calls, 'call')}."

    def _servable(self) -> Iterator[str]:
        if not (self.families and self.layers):
            yield "No call has been counted yet."
            return
        yield "No call has been counted yet. It has kernels for this much of the GEMM FLOPs and weight bytes:"
        routed = [layer for layer in self.layers if not self._reason(layer)]
        served = functools.cache(self.served)
        for mode, workloads in (
            ("eager", self.families.eager),
            ("compiled, at most", self.families.compiled),
        ):
            shares = self._by_m(routed, workloads, served)
            found = [f"{percent(share)} at M = {_m_text(sizes)}" for share, sizes in shares[:_MAX_SHARES]]
            yield f"  {mode}: {'; '.join(found) or 'none'}{'; less at other M' * (len(shares) > _MAX_SHARES)}"
        weights = [weight_like(layer.module) for layer in routed]
        if any(weight.dtype == torch.float32 for weight in weights):
            yield "  Layers in float32 need autocast, or PyTorch's permission to use tf32."
        if not all(router.gpu_of(weight.device) for weight in weights):
            yield "  Layers count only while they are on a GPU."

    def _by_m(
        self,
        layers: Sequence[Layer],
        workloads: Callable[[nn.Module], list[Gemm]],
        served: Callable[[Gemm, torch.device], list[range]],
    ) -> list[tuple[float, list[range]]]:
        """Each share of the weights that winning kernels serve, with its M, from the largest share down."""
        weights: Counter[frozenset[range]] = Counter()
        for layer in layers:
            try:
                gemms, device = workloads(layer.module), weight_like(layer.module).device
            except InputError:  # it has been cast to a type that no workload has
                continue
            ranges = frozenset(each for gemm in gemms for each in served(gemm, device))
            weights[ranges] += _weight_bytes([layer])
        ends = sorted({end for sizes in weights for each in sizes for end in (each.start, each.stop)})
        found: dict[int, list[range]] = {}
        for first, stop in itertools.pairwise(ends):
            if total := sum(size for sizes, size in weights.items() if any(first in each for each in sizes)):
                found.setdefault(total, []).append(range(first, stop))
        return [(total / _weight_bytes(self.layers), found[total]) for total in sorted(found, reverse=True)]

    def _left_layers(self, unseen: Sequence[Layer]) -> Iterator[tuple[float, str]]:
        by_reason: dict[str, list[Layer]] = {}
        for layer in unseen:
            reason = self._reason(layer) or ""
            by_reason.setdefault("no record" if reason.startswith(NO_RECORD_FOR) else reason, []).append(
                layer
            )
        for reason, layers in by_reason.items():
            others = f" and {len(layers) - 1} more" * (len(layers) > 1)
            first = layers[0].name or "the model itself"
            yield self._share(layers), f"the weights, in {first}{others}: {reason}"

    def _remedy(self, unseen: Sequence[Layer]) -> Iterator[str]:
        if any(reason in UNTUNED for _, reason in (*self.calls, *self.in_graphs, *self.forgone)):
            yield 'To tune what has no record, call applied.misses("next.csv"), run this, and apply again:'
            yield f"  tune-gemm next.csv --db {shlex.quote(self.db)}"
        elif any(not layer.obstacle for layer in unseen):
            yield "To tune the layers that have no record for these options:"
            keywords = "".join(f", {name}={value!r}" for name, value in self.options.items() if value)
            yield f"  applied = tuner.torch.tune(model, inputs, {self.db!r}{keywords})"


def _weight_bytes(layers: Iterable[Layer]) -> int:
    return sum(each.numel() * each.element_size() for layer in layers for each in weights_of(layer.module))


def _flops(products: Iterable[Calls]) -> int:
    return sum(gemm.count * gemm.flops for gemm, _ in products)


def _bytes_read(products: Iterable[Calls]) -> float:
    weights = ((gemm, each) for gemm, _ in products for each in gemm.operands if each.is_weight)
    return sum(gemm.count * each.bytes * _share_in_use(gemm) for gemm, each in weights)


def _share_in_use(gemm: Gemm) -> float:
    return experts_in_use(gemm.experts, gemm.m, gemm.top_k or 1) / gemm.experts if gemm.experts else 1


def _count(products: Iterable[Calls]) -> int:
    return sum(gemm.count for gemm, _ in products)


def _counted(products: Iterable[Calls], noun: str) -> str:
    return f"{(count := _count(products)):,} {noun}{'s' * (count != 1)}"


def _tally(products: Sequence[Calls], noun: str) -> str:
    return f"{_count(each for each in products if each.reason is None):,} of {_counted(products, noun)}"


def _shares(products: Sequence[Calls], seen: float) -> str:
    ours = [each for each in products if each.reason is None]
    flops, weights = (percent(seen * measure(ours) / measure(products)) for measure in (_flops, _bytes_read))
    return f"{'about ' * (seen < 1)}{flops} of the GEMM FLOPs and {weights} of the weight bytes"


def _left_products(products: Sequence[Calls], noun: str, seen: float) -> Iterator[tuple[float, str]]:
    for reason in dict.fromkeys(reason for _, reason in products if reason):
        left = [each for each in products if each.reason == reason]
        share = seen * _flops(left) / _flops(products)
        yield share, f"the FLOPs, in {_counted(left, noun)} at M = {_sizes_of(left)}: {reason}"


def _sizes_of(products: Iterable[Calls]) -> str:
    return _m_text(range(m, m + 1) for m in sorted({gemm.m for gemm, _ in products}))


def _m_text(ascending: Iterable[range]) -> str:
    joined: list[range] = []
    for each in ascending:
        start = joined.pop().start if joined and joined[-1].stop == each.start else each.start
        joined.append(range(start, each.stop))
    return abridged([f"{each[0]}..{each[-1]}" if len(each) > 1 else str(each[0]) for each in joined], ", ")


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"
