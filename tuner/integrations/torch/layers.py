"""Finds a model's linear layers, and says which of them cannot be routed."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from tuner.errors import InputError
from tuner.integrations.torch.forward import PLAIN_TYPES, forward_of

ASKED = "`skip` names it"
_MAX_NAMED = 5  # in one message


class Layer(NamedTuple):
    name: str
    module: nn.Linear
    obstacle: str | None


def layers_of(model: nn.Module, skip: Collection[str]) -> list[Layer]:
    """Each once, under its first name. `skip` names modules, with all that they hold."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    obstacles = dict(_bypassed(model))
    for name in [skip] if isinstance(skip, str) else skip:
        try:
            obstacles |= dict.fromkeys(map(id, model.get_submodule(name).modules()), ASKED)
        except AttributeError:
            raise InputError(f"skip has {name!r}, which is no module of the model") from None
    return [
        Layer(name, module, obstacles.get(id(module)) or _obstacle(module))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    ]


def weight_like(layer: nn.Linear) -> torch.Tensor:
    """Computing a parametrised weight may change the layer's state, so an empty view stands for it."""
    if parametrize.is_parametrized(layer, "weight"):
        stored = next(layer.parametrizations.weight.parameters(), None)
        if stored is not None:
            return stored.new_empty(()).expand(layer.out_features, layer.in_features)
    return layer.weight


def _bypassed(model: nn.Module) -> Iterator[tuple[int, str]]:
    for parent in model.modules():
        if isinstance(parent, nn.MultiheadAttention):
            yield id(parent.out_proj), "nn.MultiheadAttention reads its weight and never calls it"
        elif isinstance(parent, nn.TransformerEncoderLayer) and torch.backends.mha.get_fastpath_enabled():
            reason = "its parent may bypass it, unless torch.backends.mha.set_fastpath_enabled(False)"
            if getattr(parent.self_attn, "batch_first", False):
                yield from ((id(child), reason) for child in parent.children())


def _obstacle(layer: nn.Linear) -> str | None:
    if type(layer).forward is not nn.Linear.forward:
        return f"{type(layer).__name__} has its own forward, which can call torch.ops.tuner.linear"
    if "forward" in vars(layer) and not forward_of(layer):
        return "something else has replaced its forward"
    weight = weight_like(layer)
    if nn.parameter.is_lazy(weight):
        return "it is lazy, and has not run yet"
    if type(weight) not in PLAIN_TYPES:
        return f"its weight is a {type(weight).__name__}"
    if weight.layout != torch.strided or weight.dim() != 2 or not weight.numel():
        return "its weight is sparse, empty or no matrix"
    return None


def abridged(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
    return "; ".join(items[:_MAX_NAMED]) + more
