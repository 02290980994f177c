"""The linear layers of each `model_type`, as the code of transformers builds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

Bias = bool | str  # or the key of the configuration that says

KEY_VALUE_HEADS = "num_key_value_heads"
HEAD_DIM = "head_dim"


@dataclass(frozen=True)
class Architecture:
    qkv_bias: Bias = False
    output_bias: Bias = False
    mlp_bias: Bias = False
    head_bias: bool = False
    is_gated: bool = True
    is_fused: bool = False
    is_encoder: bool = False  # its head depends on the task
    has_experts: bool = False
    has_latent_attention: bool = False
    ignores: tuple[str, ...] = ()  # keys that would change other models
    b_layout: str = "nk"
    defaults: Mapping[str, int] = field(default_factory=dict)  # for the keys that a file leaves out
    keys: Mapping[str, str] = field(default_factory=dict)  # its own names for Llama's


def _with(architecture: Architecture, **defaults: int) -> Architecture:
    return replace(architecture, defaults=defaults)


_PLAIN = Architecture()
_ATTENTION_BIAS = Architecture("attention_bias", "attention_bias")
_LLAMA = replace(_ATTENTION_BIAS, mlp_bias="mlp_bias")
_QWEN2_VL = Architecture(qkv_bias=True, ignores=(HEAD_DIM,), defaults={KEY_VALUE_HEADS: 8})
_QWEN3 = _with(_ATTENTION_BIAS, num_key_value_heads=32, head_dim=128)
_GEMMA2 = _with(_ATTENTION_BIAS, num_key_value_heads=4, head_dim=256)
_EXPERTS = replace(_ATTENTION_BIAS, has_experts=True)
_DEEPSEEK = Architecture(has_experts=True, has_latent_attention=True)
_CLASSIC = Architecture(True, True, True, is_gated=False, ignores=(KEY_VALUE_HEADS, HEAD_DIM))
_BERT = replace(_CLASSIC, is_encoder=True)
_GPT2_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}

ARCHITECTURES = {
    "bert": _BERT,
    "cohere": _ATTENTION_BIAS,
    "cohere2": _ATTENTION_BIAS,
    "deepseek_v2": replace(_with(_DEEPSEEK, first_k_dense_replace=0), mlp_bias="mlp_bias"),
    "deepseek_v3": _with(_DEEPSEEK, first_k_dense_replace=3),
    "gemma": _with(_ATTENTION_BIAS, num_key_value_heads=16, head_dim=256),
    "gemma2": _GEMMA2,
    "gemma3_text": _with(_GEMMA2, **_GEMMA2.defaults, num_attention_heads=8, vocab_size=262_208),
    "gpt2": replace(_CLASSIC, is_fused=True, b_layout="kn", keys=_GPT2_KEYS),
    "gpt_neox": replace(
        _with(_CLASSIC, attention_bias=True),
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        is_fused=True,
    ),
    "gpt_oss": _with(_EXPERTS, num_key_value_heads=8, head_dim=64, attention_bias=True),
    "granite": _LLAMA,
    "llama": _LLAMA,
    "ministral": _with(_PLAIN, num_key_value_heads=8),
    "mistral": _with(_PLAIN, num_key_value_heads=8),
    "mixtral": replace(_with(_PLAIN, num_key_value_heads=8), has_experts=True),
    "olmo": _ATTENTION_BIAS,
    "olmo2": _ATTENTION_BIAS,
    "olmo3": _ATTENTION_BIAS,
    "olmoe": _EXPERTS,
    "phi": Architecture(True, True, True, head_bias=True, is_gated=False),
    "phi3": Architecture(is_fused=True),
    "qwen2": Architecture(qkv_bias=True, defaults={KEY_VALUE_HEADS: 32}),
    "qwen2_moe": Architecture("qkv_bias", has_experts=True, defaults={KEY_VALUE_HEADS: 16, "qkv_bias": True}),
    "qwen3": _QWEN3,
    "qwen3_moe": _with(_EXPERTS, num_key_value_heads=4),
    "qwen3_vl_text": _QWEN3,
    "roberta": _BERT,
    "smollm3": _with(_LLAMA, num_key_value_heads=4),
    "starcoder2": Architecture(
        "use_bias", "use_bias", "use_bias", is_gated=False, defaults={KEY_VALUE_HEADS: 2, "use_bias": True}
    ),
    "xlm-roberta": _BERT,
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _QWEN2_VL),
}
