"""Random checkpoints and inputs, and the float64 results that every contender is held to."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tuner.measure.routes import timed_routing
from tuner.report.rivals.lineup import ROUTINGS, format_of
from tuner.workload import Gemm
from tuner.workload.packing import FLOAT4_GROUP
from tuner.workload.scaling import BLOCK

E4M3 = torch.float8_e4m3fn
_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_UNROUTED = -1e4  # a logit


class Weights(NamedTuple):
    """One product's, as its checkpoint has them. Those of experts have one more dimension, first.

    int4 is symmetric GPTQ, whose tensors have K first. The other formats have N first.
    """

    data: Tensor
    scales: Tensor = None
    bias: Tensor = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        return Weights(*(None if each is None else function(each) for each in self))


class Tokens(NamedTuple):
    """A linear layer's input, in each form that a contender wants."""

    x: Tensor
    padded: Tensor  # to a multiple of 4 rows
    # Of a float8 x:
    padded_scales: Tensor = None  # with M contiguous
    by_column: Tensor = None  # the same without padding
    by_row: Tensor = None


class Routed(NamedTuple):
    """An expert layer's input."""

    x: Tensor
    weights: Tensor
    ids: Tensor
    logits: Tensor  # whose softmax over the top k gives those


Call = Callable[[Any], Tensor]  # what is timed, on `Tokens` or on `Routed`
Contender = Callable[..., Call]  # takes the workload and each product's `Weights`


def quantisation_config(gemm: Gemm) -> dict[str, Any]:
    configs: dict[str, dict[str, Any]] = {
        "block FP8": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
        "integers": {"quant_method": "gptq", "bits": 4, "group_size": gemm.group_size},
        "MXFP4": {"quant_method": "mxfp4"},
    }
    return configs[format_of(gemm)]


def checkpoint(gemm: Gemm, device: str) -> list[Weights]:
    """The weights of each product. gpt-oss's gates reach past their limit."""
    with torch.device(device):
        if not gemm.is_expert_layer:
            return [_weights(gemm, (), gemm.n, gemm.k)]
        sizes = (gemm.n, gemm.k, 3 if "clamped" in gemm.epilogue else 1), (gemm.out_n, gemm.width, 1)
        return [_weights(gemm, (gemm.experts or 1,), *each) for each in sizes]


def _weights(gemm: Gemm, experts: tuple[int, ...], n: int, k: int, gain: int = 1) -> Weights:
    """Neighbouring scales differ by up to 4 times, so that a wrong one shows."""
    dtype, deviation = getattr(torch, gemm.out_dtype), gain / math.sqrt(k)

    def scales(rows: int, columns: int, unit: float) -> Tensor:
        return deviation / unit * 2 ** (2 * torch.rand(*experts, rows, columns) - 1)

    def nibbles(rows: int, columns: int) -> Tensor:
        return torch.randint(256, (*experts, rows, columns // 2), dtype=torch.uint8)

    def normal(deviation: float) -> Tensor:
        return torch.empty(*experts, n, k, dtype=dtype).normal_(std=deviation)

    bias = torch.randn(*experts, n, dtype=dtype) if "bias" in gemm.epilogue else None
    match format_of(gemm):
        case "block FP8":
            return Weights(
                normal(100).clamp_(-448, 448).to(E4M3), scales(-(-n // BLOCK), k // BLOCK, 100), bias
            )
        case "integers":
            words = nibbles(k // 8, 8 * n).view(torch.int32)
            return Weights(words, scales(k // (gemm.group_size or k), n, 4.6).to(dtype), bias)
        case "MXFP4":
            exponents = scales(n, k // FLOAT4_GROUP, 3).log2().round() + 127
            return Weights(nibbles(n, k), exponents.to(torch.uint8), bias)
    return Weights(normal(deviation), None, bias)


def inputs(gemm: Gemm, routing: str | None, number: int, device: str) -> Any:
    """Those of the call with this number. Without a routing, calls alternate between the two."""
    with torch.device(device):
        padded = torch.randn(gemm.m + -gemm.m % 4, gemm.k, dtype=getattr(torch, gemm.out_dtype))
        if gemm.is_expert_layer:
            return _routed(
                gemm, padded[: gemm.m], 2 * number + ROUTINGS.index(routing) if routing else number
            )
    if gemm.quantise_a or not gemm.block_scales:
        return Tokens(padded[: gemm.m], padded)
    padded, scales = quantised(padded)
    own = scales[: gemm.m]
    return Tokens(padded[: gemm.m], padded, scales.T.contiguous().T, own.T.contiguous().T, own)


def _routed(gemm: Gemm, x: Tensor, number: int) -> Routed:
    ids = torch.tensor(timed_routing(gemm, number).ids).view(gemm.m, gemm.top_k)
    own = torch.rand(ids.shape, dtype=x.dtype)
    logits = x.new_full((gemm.m, gemm.experts), _UNROUTED).scatter_(1, ids, own)
    return Routed(x, own.float().softmax(1), ids.int(), logits)


def quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Float8 and its scales, by blocks and with vLLM's rounding."""
    blocks = x.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scales).clamp(-448, 448).to(E4M3).flatten(1), scales[..., 0]


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.double().unflatten(1, (scales.shape[1], -1)) * scales.double()[..., None]).flatten(1)


def _nibbles(packed: Tensor) -> Tensor:
    packed = packed.contiguous().view(torch.uint8)
    return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).long()


def meant(gemm: Gemm, weights: Weights) -> Tensor:
    """One product's weights, as [n, k] in float64."""
    data, scales, _ = weights
    match format_of(gemm):
        case "block FP8":
            return _scaled(data, scales.repeat_interleave(BLOCK, 0)[: len(data)])
        case "integers":
            return _scaled(_nibbles(data.T) - 8, scales.T)
        case "MXFP4":
            values = torch.tensor([*_FLOAT4_VALUES, *(-each for each in _FLOAT4_VALUES)], device=data.device)
            return _scaled(values[_nibbles(data)], 2 ** (scales.double() - 127))
    return data.double()


def _product(gemm: Gemm, x: Tensor, weights: Weights) -> Tensor:
    y = (_scaled(*quantised(x)) if gemm.quantise_a else x.double()) @ meant(gemm, weights).T
    return y if weights.bias is None else y + weights.bias


def gated(gemm: Gemm, y: Tensor) -> Tensor:
    gate, up = (y[:, ::2], y[:, 1::2]) if gemm.interleaved_gate else y.chunk(2, dim=1)
    if "clamped" not in gemm.epilogue:
        return functional.silu(gate) * up
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


def expected(gemm: Gemm, products: Sequence[Weights], given: Any) -> Tensor:
    if not gemm.is_expert_layer:
        return _product(gemm, given.x if given.by_row is None else _scaled(given.x, given.by_row), *products)
    total = given.x.new_zeros(gemm.m, gemm.out_n, dtype=torch.float64)
    for expert in given.ids.unique().tolist():
        tokens, slots = torch.where(given.ids == expert)
        first, second = (each.map(itemgetter(expert)) for each in products)
        y = _product(gemm, gated(gemm, _product(gemm, given.x[tokens], first)), second)
        total.index_add_(0, tokens, y * given.weights[tokens, slots, None])
    return total


def allowed_error(gemm: Gemm) -> float:
    """Contenders round between their products in their own ways, and so may round to another float8.

    In a layer, that alone puts the worst of 8,192 tokens up to 5% off.
    """
    if gemm.is_expert_layer:
        return 0.08 if gemm.quantise_a else 0.02
    return 0.03 if gemm.quantise_a else 0.01


def error_of(found: Tensor, right: Tensor) -> float:
    """Of the worst token, over its root mean square. One element's error counts for a tenth. NaN stays."""
    if found.shape != right.shape:
        return math.inf
    errors = (found.double() - right) / right.square().mean(1, keepdim=True).sqrt()
    return torch.maximum(errors.square().mean(1).sqrt().max(), errors.abs().max() / 10).item()
