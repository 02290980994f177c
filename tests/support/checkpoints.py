"""Small quantised checkpoints of every scheme, made without our code.

compressed-tensors packs its own formats. The tests compare the other packers with independent ones.
"""

import json
from typing import NamedTuple

import numpy as np
import pytest
import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FLOAT4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Quantised(NamedTuple):
    tensors: dict
    exact: torch.Tensor  # the weights that they mean, as [n, k] in float64


def gptq(bits=4, group_size=64, **others):
    plain = {"quant_method": "gptq", "desc_act": False, "sym": True}
    return plain | {"bits": bits, "group_size": group_size} | others


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }


def integers(bits, **others):
    by_group = {"strategy": "group", "group_size": 64} if "strategy" not in others else {}
    return compressed(
        "pack-quantized", {"type": "int", "num_bits": bits, "symmetric": True, **by_group, **others}
    )


def float8(weights, inputs):
    kind = {"type": "float", "num_bits": 8, "symmetric": True}
    return compressed("float-quantized", kind | weights, kind | inputs)


BY_TOKEN = {"strategy": "token", "dynamic": True}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
    "gptq": gptq(),
    "gptq-8": gptq(8),
    "gptq-one-group": gptq(group_size=-1),
    "gptq-act-order": gptq(desc_act=True),
    "gptq-v1": gptq(sym=False),
    "gptq-v1-8": gptq(8, sym=False, desc_act=True),
    "gptq-v1-by-word": gptq(sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]}),
    "gptq-v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "int4": integers(4),
    "int4-zeros": integers(4, symmetric=False),
    "int4-act-order": integers(4, actorder="group"),
    "int8": integers(8, strategy="channel"),
    "int8-zeros": integers(8, symmetric=False),
    "float8-tensor": float8({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
    "float8-channel": float8({"strategy": "channel"}, BY_TOKEN),
    "float8-block": float8(
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def quantised(weight, config):
    """Rounds a 16-bit [n, k] to nearest. Layers with one K get one act-order, as merged layers need."""
    method = config["quant_method"]
    makers = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed, "fp8": _fp8, "mxfp4": _mxfp4}
    return makers[method](weight, config)


def words(fields, bits):
    """Packs each row, with its first field lowest."""
    shifted = fields.numpy().astype(np.uint32).reshape(len(fields), -1, 32 // bits) << np.arange(0, 32, bits)
    return torch.from_numpy(np.ascontiguousarray(shifted.sum(-1).astype(np.uint32).view(np.int32)))


def awq_words(fields):
    return words(fields.reshape(len(fields), -1, 8)[..., AWQ_ORDER].flatten(1), 4)


def _rounded(weight, bits, size, is_symmetric, act_order=False, least_zero=0):
    """Gives q and the zero points without a sign, the scales, the group of each k, and the exact weights."""
    n, k = weight.shape
    groups, top = torch.arange(k) // (k if size in (None, -1) else size), 2**bits - 1
    if act_order:
        groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))]
    grouped = weight.double()[:, groups.argsort()].view(n, int(groups.max()) + 1, -1)
    low, high = grouped.amin(2).clamp(max=0), grouped.amax(2).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if is_symmetric else high - low) / top).to(weight.dtype)
    zeros = (-low / scales).round().clamp(least_zero, top).long()
    zeros = torch.full_like(zeros, (top + 1) // 2) if is_symmetric else zeros
    q = ((weight.double() / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return q, zeros, scales, groups.int(), (q - zeros[:, groups]) * scales.double()[:, groups]


def _awq(weight, config):
    q, zeros, scales, _, exact = _rounded(weight, 4, config["group_size"], not config["zero_point"])
    tensors = {"qweight": awq_words(q.T), "qzeros": awq_words(zeros.T), "scales": scales.T.contiguous()}
    return Quantised(tensors, exact)


def _gptq(weight, config):
    bits, is_v1, is_by_word = config["bits"], "checkpoint_format" not in config, "meta" in config
    has_order = config["desc_act"] and not config.get("static_groups")
    options = config["group_size"], config["sym"], has_order, int(is_v1 and not is_by_word)
    q, zeros, scales, groups, exact = _rounded(weight, bits, *options)
    qzeros = words(zeros.T, bits) - 0x11111111 if is_by_word else words(zeros.T - int(is_v1), bits)
    tensors = {"qweight": words(q, bits).T.contiguous(), "qzeros": qzeros, "scales": scales.T.contiguous()}
    return Quantised(tensors | {"g_idx": groups}, exact)


def _compressed(weight, config):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    own, compressor = scheme.weights, BaseCompressor.get_value_from_registry(config["format"])
    if own.type == "float":
        scales, _, exact = _float8(weight, own.strategy, weight.dtype)
        state = {} if scheme.input_activations.dynamic else {"input_scale": torch.tensor([0.05])}
    else:
        has_order = own.actorder == "group"
        _, zeros, scales, groups, exact = _rounded(
            weight, own.num_bits, own.group_size, own.symmetric, has_order
        )
        state = {"weight_zero_point": (zeros - 2 ** (own.num_bits - 1)).to(torch.int8)}
        state |= {"weight_g_idx": groups} if has_order else {}
    tensors = compressor.compress(state | {"weight": exact.float(), "weight_scale": scales.float()}, scheme)
    return Quantised(tensors | {"weight_scale": scales}, exact)


def _float8(weight, strategy, dtype):
    n, k = weight.shape
    rows, columns = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}[strategy]
    largest = torch.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (largest / 440).to(dtype)
    spread = scales.double().repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)
    values = (weight / spread).to(torch.float8_e4m3fn)
    return scales.flatten() if strategy == "tensor" else scales, values, values.double() * spread


def _fp8(weight, config):
    has_blocks = "weight_block_size" in config
    scales, values, exact = _float8(weight, "block" if has_blocks else "tensor", torch.float32)
    return Quantised({"weight": values, "weight_scale_inv" if has_blocks else "weight_scale": scales}, exact)


def _mxfp4(weight, config):
    grouped = weight.double().view(len(weight), -1, 32)
    exponents = (grouped.abs().amax(2) / 6).log2().ceil().clamp(min=-127)
    codes = (grouped[..., None] / exponents.exp2()[..., None, None] - FLOAT4_VALUES).abs().argmin(3)
    blocks = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    exact = (FLOAT4_VALUES[codes] * exponents.exp2()[..., None]).flatten(1)
    return Quantised({"blocks": blocks, "scales": (exponents + 127).to(torch.uint8)}, exact)


def varied(n, k, dtype=torch.bfloat16):
    """Weights whose neighbouring rows, groups and blocks differ in their scales and their zero points."""
    by_group = torch.rand(n, k // 32, 1)
    weight = (torch.randn(n, k // 32, 32) + 6 * torch.rand(n, 1, 1) - 3) * (0.2 + by_group)
    return (weight.flatten(1) * torch.linspace(0.5, 2, n)[:, None] * torch.linspace(1, 3, k) / k).to(dtype)


def saved_model(folder, config, vocabulary=250):
    """Saves a small quantised Qwen3, and returns the model that it means, in float32."""
    import safetensors.torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = transformers.Qwen3Config(**sizes, num_hidden_layers=2, vocab_size=vocabulary)
    model, tensors = transformers.Qwen3ForCausalLM(settings), {}
    for name, weight in model.named_parameters():
        drawn = torch.rand_like(weight) + 0.5 if "norm" in name else weight.data
        own = {"weight": (exact := drawn.bfloat16())}
        if "_proj" in name:
            own, exact = quantised(exact * (torch.rand(len(exact), 1) + 0.5).bfloat16(), config)
        weight.data = exact.float()
        tensors |= {name.removesuffix("weight") + key: each.contiguous() for key, each in own.items()}
    described = settings.to_dict() | {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(described | {"quantization_config": config}))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model
