"""Our method for vLLM's expert layers. Routing, shared experts and the all-reduce stay with vLLM's runner."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMoEMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16_marlin as compressed_integers,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

from tuner.errors import InputError
from tuner.integrations.torch import op
from tuner.integrations.torch.workloads import key_for_cpp
from tuner.integrations.vllm import quantised
from tuner.runtime.checkpoints import converted
from tuner.runtime.expert_layers import ExpertLayer, why_not_in_vllm
from tuner.runtime.schemes import Packing, Scheme, Settings, scheme_of
from tuner.runtime.torch_tensors import dtype_name
from tuner.workload import HALVES, Gemm, packing

_PRODUCTS = "w13", "w2"  # with which the names of their tensors start
_ACTIVATIONS = {
    "silu": "swiglu",
    "swigluoai": "clamped_swiglu",
    "swigluoai_uninterleave": "clamped_swiglu",
    **{f"{name}_no_mul": name for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}
_CLAMPED = 7, 1.702, 1  # the limit, alpha and beta of `clamped_swiglu`

# By vLLM's exact class, since a subclass may compute something else.
SETTINGS: dict[type, Callable[[Any, Any], Settings | None]] = {
    UnquantizedFusedMoEMethod: lambda method, layer: None,
    AutoAWQMoEMethod: quantised.awq,
    AutoGPTQMoEMethod: quantised.gptq,
    Fp8MoEMethod: quantised.fp8,
    compressed_fp8.CompressedTensorsW8A8Fp8MoEMethod: quantised.fp8,
    compressed_integers.CompressedTensorsWNA16MarlinMoEMethod: (
        lambda method, layer: quantised.integers(method, method.actorder)
    ),
    GptOssMxfp4MoEMethod: lambda method, layer: {"quant_method": "mxfp4"},
}


class RoutedExpertsMethod(FusedMoEMethodBase):
    """The weights keep vLLM's names. Those of 16 or 8 floating bits stay as vLLM has loaded them."""

    skip_forward_padding = True  # which only vLLM's kernels need

    def __init__(self, earlier: Any, layer: Any, db: str) -> None:
        super().__init__(layer.moe_config)
        settings = SETTINGS[type(earlier)](earlier, layer)
        scheme = scheme_of(settings) if settings else None
        if reason := why_not_in_vllm(scheme, layer.moe_config.tp_size) or _obstacle(layer):
            raise InputError(reason)
        self.layer = _described(layer, scheme)
        self.gemm = self.layer.workload(scheme, constant_b=True)
        self.scheme = scheme and _as_named(scheme, layer)
        self.db, self._key = db, key_for_cpp(self.gemm)
        self._parts = [*(self.scheme.names[: 2 + self.gemm.zero_points] if self.scheme else ["weight"])]
        self._parts += ["bias"] * self.layer.has_bias

    def workload(self, layer: Any) -> Gemm:
        return self.gemm

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        raise InputError("a layer that tuner has taken cannot make new weights")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """There is none, so vLLM warms up no kernel of its own."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM also calls this when it has reloaded the weights. The layer changes only if all goes well."""
        if not (self.scheme and self.gemm.is_quantised):
            return
        tensors: dict[str, Tensor] = {}
        read = *self._parts, *quantised.said_to_be_trivial(self.scheme)
        for product in _PRODUCTS:
            loaded = {part: self._as_in_a_checkpoint(layer, product, part) for part in read}
            packed = converted(loaded, self.scheme, self.gemm.dtype).state_dict().values()
            own = [*packed, *(loaded[part].contiguous() for part in self._parts[len(packed) :])]
            tensors |= {f"{product}_{part}": each for part, each in zip(self._parts, own, strict=True)}
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if name in tensors:
                parameter.data = tensors[name]  # it keeps its loader, which skips other ranks' experts
            elif name.startswith(_PRODUCTS):
                delattr(layer, name)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        (w1, *first), (w2, *second) = (
            [getattr(layer, f"{product}_{part}") for part in self._parts] for product in _PRODUCTS
        )
        extras = [*first, w2.mT, *second, topk_ids.int(), topk_weights.float()]
        return op.matmul(x, w1.mT, extras, [], self._key, self.db)

    def _as_in_a_checkpoint(self, layer: Any, product: str, part: str) -> Tensor:
        """vLLM transposes the integers of compressed-tensors, and pads MXFP4."""
        assert self.scheme is not None
        tensor = getattr(layer, f"{product}_{part}")
        if self.scheme.packing is Packing.WORDS and getattr(tensor, "is_transposed", False):
            return tensor.data.mT
        if self.scheme.packing is not Packing.BYTES:
            return tensor.data
        hidden, width = self.layer.hidden, self.layer.width
        held = len(range(self.moe.intermediate_size)[width * self.moe.tp_rank :][:width])  # less at the end
        per_element = {"weight": 2, "weight_scale": packing.FLOAT4_GROUP}.get(part)

        def sizes(width: int) -> tuple[slice, ...]:
            n, k = (2 * width, hidden) if product == _PRODUCTS[0] else (hidden, width)
            return slice(None), slice(n), *([slice(k // per_element)] if per_element else [])

        result = torch.zeros_like(tensor.data[sizes(width)])  # a reload leaves the padding unwritten
        result[sizes(held)] = tensor.data[sizes(held)]
        return result


def method_for(earlier: Any, layer: Any, db: str) -> RoutedExpertsMethod:
    if type(layer) is not RoutedExperts:
        raise InputError(f"held by {type(layer).__name__}")
    return _named(type(earlier).__name__)(earlier, layer, db)


def is_left(layer: nn.Module) -> bool:
    return isinstance(layer, RoutedExperts) and not isinstance(layer.quant_method, RoutedExpertsMethod)


@functools.cache
def _named(name: str) -> type[RoutedExpertsMethod]:
    """vLLM's loader tells a checkpoint's layout by the name of the method's class, also in a reload."""
    return type(name, (RoutedExpertsMethod,), {})


def _obstacle(layer: Any) -> str | None:
    """An option of the server under which vLLM's kernels do more than ours."""
    config = layer.moe_config
    parallel = config.moe_parallel_config
    options = {
        f"--moe-backend asks for {config.moe_backend}": config.moe_backend != "auto",
        "LoRA": config.is_lora_enabled,
        "tokens are sent between ranks": max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1,
        "experts are moved between ranks": parallel.enable_eplb,
    }
    return next(filter(options.get, options), None)


def _described(layer: Any, scheme: Scheme | None) -> ExpertLayer:
    """The layer as `--for vllm` lists it."""
    config, name, dtype = layer.moe_config, layer.activation.value, dtype_name(layer.params_dtype)
    if dtype not in HALVES or config.in_dtype != layer.params_dtype:
        raise InputError(f"weights in {dtype} for activations in {dtype_name(config.in_dtype)}")
    is_gpt_oss, is_mxfp4 = name == "swigluoai", bool(scheme and scheme.b_dtype == packing.FLOAT4)
    if name not in _ACTIVATIONS or (is_mxfp4 and not is_gpt_oss):
        raise InputError(f"the activation {name}")
    given, is_clamped = (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta), "swigluoai" in name
    if given not in [_CLAMPED] * is_clamped + [(None, None, None)] * (is_gpt_oss or not is_clamped):
        raise InputError(f"the activation {name} with limit, alpha and beta of {given}")
    sizes = layer.local_num_experts, layer.top_k, config.hidden_dim_unpadded, config.intermediate_size
    whole = ExpertLayer(*sizes, dtype, _ACTIVATIONS[name], is_gpt_oss, hasattr(layer, "w13_bias"))
    own = whole.in_vllm(config.tp_size, scheme)
    if not is_mxfp4 and (own.hidden, own.width) != (layer.hidden_size, layer.intermediate_size_per_partition):
        raise InputError("padded weights")
    return own


def _as_named(scheme: Scheme, layer: Any) -> Scheme:
    """With the names that follow the product's in vLLM's layer."""
    usual = {"weights": "weight", "scales": "weight_scale"}
    others = {
        key: name for key, name in usual.items() if not hasattr(layer, f"w13_{getattr(scheme.names, key)}")
    }
    return scheme._replace(names=scheme.names._replace(**others))
