"""What a replaced layer runs. It is set on the instance, so its class, parameters and hooks stay."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tuner.errors import InputError
from tuner.integrations.torch import op
from tuner.integrations.torch.router import ROUTERS
from tuner.integrations.torch.workloads import Promises

PLAIN_TYPES = (Tensor, nn.Parameter)


class Forward:
    """Without `has_records` it only counts eager calls, and a compiler sees PyTorch's own operator."""

    def __init__(self, layer: nn.Linear, db: str, promises: Promises, has_records: bool) -> None:
        self.layer = weakref.ref(layer)  # a cycle would keep a dropped model's weights on the card
        self.db, self.promises, self.has_records = db, promises, has_records

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.layer(), self.db, self.promises, self.has_records)

    def run(self, input: Tensor) -> Tensor:
        layer = self.layer()
        if layer is None:
            raise InputError("this is a shallow copy of a layer that is gone: call tuner.torch.apply on it")
        if type(layer).forward is not nn.Linear.forward:  # its class has been changed since
            if self.promises.batch_invariant:
                raise InputError(f"batch_invariant cannot cover the forward of {type(layer).__name__}")
            return type(layer).forward(layer, input)
        weight, bias, promises = layer.weight, layer.bias, self.promises
        if promises.constant_b and not isinstance(weight, nn.Parameter):
            promises = Promises(False, promises.batch_invariant)  # it has just been computed
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing():
            if self.has_records and _is_ordinary(input):
                return self._dispatched(input, weight, bias, promises)
        elif _are_plain(input, weight, bias) and _is_ordinary(input):
            if torch._C._is_any_autocast_enabled() or (
                torch.is_grad_enabled() and torch._C._any_requires_grad(input, weight, bias)
            ):
                return self._dispatched(input, weight, bias, promises)
            # The dispatcher's way to a Python operator costs more than the launch.
            return ROUTERS.named(self.db).linear(input, weight, bias, promises)
        if promises.batch_invariant:
            raise InputError(
                "batch_invariant takes no nested or sparse tensor, tensor subclass, "
                "torch.func transform or forward-mode gradient"
            )
        return nn.functional.linear(input, weight, bias)

    def _dispatched(self, x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises) -> Tensor:
        constant_b, batch_invariant = promises
        return op.linear(x, weight, bias, db=self.db, constant_b=constant_b, batch_invariant=batch_invariant)


def _are_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        type(x) in PLAIN_TYPES and type(weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
    )


def _is_ordinary(x: Tensor) -> bool:
    """It is dense, and no `torch.func` transform or forward-mode gradient is under way."""
    is_dense = x.layout == torch.strided and not x.is_nested
    return is_dense and forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def forward_of(layer: nn.Module) -> Forward | None:
    found = getattr(vars(layer).get("forward"), "__self__", None)
    return found if isinstance(found, Forward) else None


def set_forward(layer: nn.Module, forward: Forward | None) -> None:
    """None gives the layer its class's again."""
    if forward is not None:
        layer.forward = forward.run  # export needs a real method, with its code
    elif forward_of(layer):
        del layer.forward
