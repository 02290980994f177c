"""Calls of `Kernels.experts` and their results in float64, for tests with and without a GPU."""

from dataclasses import replace

import torch
from torch.nn import functional

import tuner
from tests.support.checkpoints import CONFIGS, quantised, varied
from tuner.runtime.expert_layers import ExpertLayer
from tuner.runtime.schemes import scheme_of

PLAIN = ExpertLayer(4, 2, 256, 128, "bfloat16")
GPT_OSS = PLAIN._replace(activation="clamped_swiglu", interleaved_gate=True, has_bias=True)
# Each layer, and the name of its checkpoint's format.
LAYERS = {
    "bfloat16": (PLAIN, None),
    "float16, ungated": (PLAIN._replace(dtype="float16", activation="relu2"), None),
    "gpt-oss in transformers": (GPT_OSS._replace(b_layout="kn"), None),
    "gpt-oss": (GPT_OSS, "mxfp4"),
    "block FP8": (PLAIN, "fp8-block"),
    "FP8 by channel": (PLAIN._replace(has_bias=True), "fp8"),
    "AWQ": (PLAIN, "awq"),
    "GPTQ with one group": (PLAIN, "gptq-one-group"),
}
PLANTED = ExpertLayer(4, 2, 64, 64, "bfloat16", activation="relu")


def workload(layer, name=None, tokens=1, **columns):
    return replace(layer.workload(name and scheme_of(CONFIGS[name])), m=tokens, **columns)


def stacked(experts, n, k, name, dtype=torch.bfloat16, gain=1):
    """A checkpoint's tensors for several experts, and the weights that they mean."""
    each = [quantised(varied(n, k, dtype) * gain, CONFIGS[name]) for _ in range(experts)]
    tensors = {key: torch.stack([own.tensors[key] for own in each]) for key in each[0].tensors}
    return tensors, torch.stack([own.exact for own in each])


def drawn(layer, name=None, tokens=5, device="cpu"):
    """The arguments and options of a call, and its result. Gates reach past gpt-oss's limit."""
    gemm, dtype = workload(layer, name), getattr(torch, layer.dtype)
    weights, exact = [], []
    for n, k, gain in (gemm.n, gemm.k, 32), (gemm.k, gemm.width, 1):
        if name:
            tensors, meant = stacked(layer.experts, n, k, name, dtype, gain)
            own = tuner.convert_weights(tensors, CONFIGS[name], dtype)
        else:
            meant = torch.stack([varied(n, k, dtype) * gain for _ in range(layer.experts)])
            own = meant.mT.contiguous().mT if layer.b_layout == "kn" else meant
        weights.append(own.to(device))
        exact.append(meant.double())
    biases = [torch.randn(each.shape[:2]).to(dtype) for each in exact if layer.has_bias]
    x, factors = torch.randn(tokens, layer.hidden).to(dtype), torch.rand(tokens, layer.top_k)
    ids = torch.randint(-1, layer.experts + 1, factors.shape, dtype=torch.int32)
    options = {"activation": layer.activation, "interleaved_gate": layer.interleaved_gate}
    x_there, *others = (each.to(device) for each in (x, factors, ids, *biases))
    return [x_there, *weights, *others], options, result_of(x, *exact, factors, ids, *biases, **options)


def result_of(x, w1, w2, factors, ids, bias1=None, bias2=None, activation="swiglu", interleaved_gate=False):
    total = torch.zeros(len(x), w2.shape[1], dtype=torch.float64, device=x.device)
    for expert in range(len(w1)):
        tokens, slots = torch.where(ids == expert)
        y = x[tokens].double() @ w1[expert].double().T + (0 if bias1 is None else bias1[expert])
        gate, up = (y[:, ::2], y[:, 1::2]) if interleaved_gate else y.chunk(2, dim=1)
        if activation == "clamped_swiglu":
            y = (up.clamp(-7, 7) + 1) * functional.silu(1.702 * gate.clamp(max=7)) / 1.702
        else:
            y = y.relu().square() if activation == "relu2" else functional.silu(gate) * up
        y = y @ w2[expert].double().T + (0 if bias2 is None else bias2[expert])
        total.index_add_(0, tokens, y * factors[tokens, slots, None])
    return total


def assert_near(found, expected, name=None):
    """Each token by itself. Float8 activations have 3 bits behind the first, and are made twice."""
    error = (found.cpu().double() - expected.cpu()).norm(dim=-1)
    assert (error <= (0.15 if "fp8" in str(name) else 0.02) * expected.cpu().norm(dim=-1)).all()


def planted(fault, device="cpu"):
    """The arguments with which the layer `PLANTED` meets a `Fault`."""
    floats = (torch.tensor(each).to(device, torch.bfloat16) for each in fault.tensors(PLANTED.hidden))
    return [*floats, torch.tensor(fault.ids, device=device)]
