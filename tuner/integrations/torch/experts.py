"""Runs transformers' experts as one call of `tuner::matmul`. Their weights stay as they are."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.errors import InputError
from tuner.integrations.torch.float8 import HALVES
from tuner.integrations.torch.plain import are_of, is_ordinary
from tuner.integrations.torch.workloads import Promises, key_for_cpp
from tuner.runtime.expert_layers import ExpertLayer
from tuner.runtime.expert_modules import (
    activation_of,
    is_float8_experts,
    is_packed_experts,
    is_triton_experts,
    layer_of,
    stack_names,
)
from tuner.runtime.schemes import scheme_of
from tuner.workload import Gemm, untunable
from tuner.workload.scaling import BLOCK

NEEDS_GRADIENT = "an expert layer is ours only without gradients, as under torch.no_grad()"
FOR_TRITON = "its MXFP4 is ordered for Triton; load it with quantization_config=tuner.torch.packed_mxfp4()"
MXFP4 = scheme_of({"quant_method": "mxfp4"})
_SCHEMES = {"fp8": scheme_of({"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}), "mxfp4": MXFP4}
_ARGUMENTS = "hidden_states", "top_k_index", "top_k_weights"


class Call(NamedTuple):
    """A call of a module that a workload computes."""

    key: str
    x: Tensor
    ids: Tensor
    factors: Tensor
    first: list[Tensor]  # a product's weights as [experts, k, n], and then any scales and bias
    second: list[Tensor]

    def needs_gradient(self) -> bool:
        tensors = self.x, self.factors, *self.first, *self.second
        return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)

    def operands(self, is_traced: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
        """A, B and the extras. The operator has no gradient."""
        b, *extras = (each.detach() for each in (*self.first, *self.second))
        ids = self.ids
        if ids.dtype == torch.int64 and not is_traced and ids.stride(1) == 1:
            ids = ids.view(torch.int32)[:, ::2]  # the low words, which saves a kernel
        return self.x, b, [*extras, ids.int(), self.factors.float()]


def stacks_of(module: nn.Module) -> list[Tensor]:
    return [getattr(module, name) for name in stack_names(module)]


def held_by_triton(module: nn.Module) -> dict[str, Tensor]:
    """The weights of transformers' own MXFP4 experts, once they are loaded and so no longer parameters."""
    names = ("gate_up_proj", "down_proj") if is_triton_experts(type(module)) else ()
    stored = {name: getattr(getattr(vars(module).get(name), "storage", None), "data", None) for name in names}
    return {name: each for name, each in stored.items() if isinstance(each, Tensor)}


def obstacle(module: Any) -> str | None:
    """Why no workload of ours is what the module computes, if none is."""
    kind = type(module).__name__
    if activation_of(module) is None:
        return f"{kind} has a gate or an activation that tuner does not know"
    if layer_of(module, 1, "bfloat16") is None or not all(each.numel() for each in stacks_of(module)):
        return f"the weights of {kind} do not have the shapes that its settings say"
    gemms = workloads(module, 1, constant_b=False)
    if not gemms:
        return f"the weights of {kind} are not float16, bfloat16 or block FP8 with dynamic activations"
    return next(untunable(gemms[0]), None)


def workloads(module: nn.Module, top_k: int, constant_b: bool) -> list[Gemm]:
    """A module's workload for each type of activations that its weights take."""
    layers = (layer_of(module, top_k, name) for dtype, name in HALVES.items() if _products(module, dtype))
    return [_workload(each, _format(module), constant_b) for each in layers if each]


def call_of(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    promises: Promises,
    types: tuple[type, ...],
) -> Call | None:
    """None unless a workload computes the call, and its tensors are of these `types`. Dynamo traces this."""
    given: list[Any] = [*args, *(kwargs.get(name) for name in _ARGUMENTS[len(args) :])]
    if len(args) + len(kwargs) != len(_ARGUMENTS) or not all(isinstance(each, Tensor) for each in given):
        return None
    if promises.batch_invariant or "parametrizations" in module._modules or not _are_routed_tokens(*given):
        return None
    x, ids, factors = given
    layer = layer_of(module, ids.shape[1], HALVES[x.dtype])
    if not (layer and x.shape[1] == layer.hidden and (products := _products(module, x.dtype))):
        return None
    stored = [*products[0], *products[1]]
    if not all(each.device == x.device and are_of(types, each, each, None) for each in (*given, *stored)):
        return None
    constant_b = promises.constant_b and all(isinstance(each, nn.Parameter) for each in stored)
    key = _key(*layer, _format(module), constant_b)
    first, second = ([b if layer.b_layout == "kn" else b.mT, *others] for b, *others in products)
    return Call(key, x, ids, factors, first, second) if key else None


def _are_routed_tokens(x: Tensor, ids: Tensor, factors: Tensor) -> bool:
    has_types = x.dtype in HALVES and ids.dtype in (torch.int32, torch.int64) and factors.is_floating_point()
    if not (has_types and is_ordinary(x) and x.dim() == ids.dim() == 2):
        return False
    return ids.shape == factors.shape and ids.shape[0] == x.shape[0]


def _format(module: Any) -> str:
    """The key of its scheme, if it is quantised."""
    if is_float8_experts(type(module)) and module.down_proj.dtype == torch.float8_e4m3fn:
        return "fp8"
    return "mxfp4" if is_packed_experts(type(module)) else ""


def _products(module: Any, dtype: torch.dtype) -> list[list[Tensor]]:
    """Each product's tensors as they are stored, or nothing unless their types suit these activations."""
    types = {"": dtype}
    if _format(module) == "mxfp4":
        types = {"": torch.uint8, "_scales": dtype}
    elif _format(module):
        if tuple(module.block_size or ()) != (BLOCK, BLOCK) or module.activation_scheme != "dynamic":
            return []
        types = {"": torch.float8_e4m3fn, "_scale_inv": torch.float32}
    if module.has_bias:
        types["_bias"] = dtype
    products = [[getattr(module, name + end) for end in types] for name in stack_names(module)]
    return products if all([each.dtype for each in own] == list(types.values()) for own in products) else []


def _workload(layer: ExpertLayer, scheme: str, constant_b: bool) -> Gemm:
    return layer.workload(_SCHEMES.get(scheme), constant_b)


@functools.lru_cache(maxsize=256)
def _known_key(*fields: Any) -> str:
    """Empty if no kernel could run the layer."""
    try:
        gemm = _workload(ExpertLayer(*fields[:-2]), *fields[-2:])
    except InputError:  # a size is 0
        return ""
    return "" if any(untunable(gemm)) else key_for_cpp(gemm)


def _key(*fields: Any) -> str:
    return _known_key(*fields)


# As `torch.compiler.assume_constant_result` does, which would import Dynamo. That cannot trace a `Gemm`.
_key._dynamo_marked_constant = True  # type: ignore[attr-defined]
