"""Our method for vLLM's quantised linear layers, and the settings that vLLM's methods stand for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQLinearMethod, AutoAWQMarlinLinearMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

from tuner.errors import InputError
from tuner.integrations.torch import op
from tuner.integrations.torch.workloads import key_for_cpp
from tuner.runtime.checkpoints import converted
from tuner.runtime.schemes import FLOAT8, Packing, Scheme, Settings, Zeros, scheme_of
from tuner.runtime.torch_tensors import dtype_name
from tuner.workload import Gemm


def awq(method: Any, layer: Any) -> Settings:
    return {**method.quant_config.full_config, "quant_method": "awq"}


def gptq(method: Any, layer: Any) -> Settings:
    """Each layer's `quant_config` already has what `dynamic` says of it."""
    own = method.quant_config
    settings = {"bits": own.weight_bits, "group_size": own.group_size, "desc_act": own.desc_act}
    return {**own.full_config, **settings, "quant_method": "gptq", "sym": own.is_sym, "dynamic": None}


def fp8(method: Any, layer: Any) -> Settings:
    return {"quant_method": "fp8", "weight_block_size": method.weight_block_size}


def _compressed(method: Any, layer: Any) -> Settings:
    """Layers may be in different groups, and `layer.scheme` tells this one's."""
    own = layer.scheme
    if (name := type(own).__name__) == "CompressedTensorsW8A8Fp8":
        return fp8(own, layer)
    if name != "CompressedTensorsWNA16":
        raise InputError(f"tuner does not serve {name}")
    return integers(own, own.has_g_idx)


def integers(own: Any, order: object) -> Settings:
    """Those of compressed-tensors."""
    weights = {key: getattr(own, key) for key in ("num_bits", "strategy", "group_size", "symmetric")}
    group = {"targets": ["Linear"], "weights": weights | {"actorder": order}}
    return {"quant_method": "compressed-tensors", "config_groups": {"": group}}


# By vLLM's exact class, since a subclass may compute something else.
SETTINGS: dict[type, Callable[[Any, Any], Settings]] = {
    AutoAWQMarlinLinearMethod: awq,
    AutoAWQLinearMethod: awq,
    AutoGPTQLinearMethod: gptq,
    Fp8LinearMethod: fp8,
    CompressedTensorsLinearMethod: _compressed,
}


def said_to_be_trivial(scheme: Scheme) -> list[str]:
    """The tensors that vLLM reads, although by the settings, which may be wrong, they change nothing."""
    zeros = scheme.packing is Packing.AWQ and scheme.zeros is Zeros.MIDDLE
    return [scheme.names.zeros] * zeros + [scheme.names.groups] * scheme.static_groups


class RoutedQuantisedMethod(LinearMethodBase):
    """A layer's method once its weights are ours. They keep vLLM's names, as under its own kernels."""

    def __init__(self, earlier: Any, layer: Any, db: str) -> None:
        scheme = scheme_of(SETTINGS[type(earlier)](earlier, layer))
        if not hasattr(layer, scheme.names.scales):
            scheme = scheme._replace(names=scheme.names._replace(scales="weight_scale"))
        self.scheme: Scheme = scheme
        names = scheme.names
        needed = *names[:2], names.zeros * (scheme.zeros is not Zeros.MIDDLE), names.groups * scheme.act_order
        self._read = [*filter(None, needed), *said_to_be_trivial(scheme)]
        self.db, self.quant_config = db, getattr(earlier, "quant_config", None)
        n, k = sum(layer.output_partition_sizes), _own_k(layer)
        dtype = dtype_name(layer.params_dtype)
        self.plain = Gemm(1, n, k, dtype, constant_b=True, **scheme.columns(dtype))
        self.with_bias = replace(self.plain, epilogue=f"{self.plain.epilogue}+bias".lstrip("+"))
        self._plain_key, self._key_with_bias = key_for_cpp(self.plain), key_for_cpp(self.with_bias)
        self._extras = (scheme.names.scales, scheme.names.zeros)[: 1 + self.plain.zero_points]

    def workload(self, layer: Any) -> Gemm:
        """That of the layer's calls. Of the ranks that sum their results, only the first adds the bias."""
        is_added = layer.bias is not None and not layer.skip_bias_add
        return self.with_bias if is_added and not (_is_summed(layer) and layer.tp_rank) else self.plain

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        raise InputError("a layer whose weights tuner has converted cannot make new ones")

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM also calls this when it has reloaded the weights. The layer changes only if all goes well."""
        scheme, names = self.scheme, self.scheme.names
        tensors = {name: getattr(layer, name).data for name in self._read}
        if scheme.b_dtype == FLOAT8 and tensors[names.scales].dim() == 1:
            tensors[names.scales] = _by_channel(tensors[names.scales], layer.output_partition_sizes)
        weights = converted(tensors, scheme, self.plain.dtype)
        for name, tensor in zip(
            names, (weights.data, weights.scales, weights.zeros, weights.order), strict=True
        ):
            if name and hasattr(layer, name):
                delattr(layer, name)
            if tensor is not None:
                layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        vars(layer).pop("input_quant_key", None)  # which invites others to quantise its input

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        names = self.scheme.names
        if self.scheme.act_order:
            x = x.index_select(-1, getattr(layer, names.groups))
        key, biases = (self._plain_key, []) if bias is None else (self._key_with_bias, [bias])
        extras = [getattr(layer, name) for name in self._extras] + biases
        return op.matmul(x, getattr(layer, names.weights).T, extras, [], key, self.db)


def _own_k(layer: Any) -> int:
    return getattr(layer, "input_size_per_partition", layer.input_size)


def _is_summed(layer: Any) -> bool:
    return _own_k(layer) != layer.input_size


def _by_channel(scales: Tensor, widths: list[int]) -> Tensor:
    """Each merged projection has a scale. If the file has them merged, the later ones stay negative."""
    scales = scales.where(scales >= 0, scales[0])
    return torch.cat([scale.expand(width) for scale, width in zip(scales, widths, strict=True)])


def method_for(earlier: Any, layer: Any, db: str) -> RoutedQuantisedMethod:
    if not isinstance(layer, LinearBase) or getattr(layer, "is_bmm", False):
        raise InputError("no plain linear layer")
    method = RoutedQuantisedMethod(earlier, layer, db)
    if (method.scheme.act_order or method.scheme.static_groups) and _is_summed(layer):
        raise InputError("act-order with a slice of K")
    return method
