"""Reads transformers' modules of experts. It imports neither that nor PyTorch, and Dynamo can trace it."""

import operator
from types import FunctionType
from typing import Any

from tuner.runtime.expert_layers import ExpertLayer
from tuner.workload.steps import GATES

_FLOAT8_CLASS = "transformers.integrations.finegrained_fp8.FP8Experts"
_PACKED_CLASS = "tuner.integrations.torch.packed_experts.PackedExperts"
_TRITON_CLASS = "transformers.integrations.mxfp4.Mxfp4GptOssExperts"
_FLOAT8_GATE = "transformers.integrations.finegrained_fp8._apply_gate"
_PLAIN_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss._apply_gate"
CLAMPED = 1.702, 7.0  # the slope and the limit of `clamped_swiglu`
_ACTIVATIONS = {
    "torch.nn.functional.silu": "silu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}


def is_experts(kind: Any) -> bool:
    """Whether a class's forward has the meaning that transformers gives to all implementations of experts."""
    source = getattr(kind.forward, "__globals__", {}).get("__name__")
    return source == "transformers.integrations.moe" or is_float8_experts(kind) or is_packed_experts(kind)


def is_float8_experts(kind: Any) -> bool:
    return _name(kind) == _FLOAT8_CLASS


def is_packed_experts(kind: Any) -> bool:
    return _name(kind) == _PACKED_CLASS


def is_triton_experts(kind: Any) -> bool:
    """Whether it holds MXFP4 in the order of Triton's kernels, which depends on the GPU and their version."""
    return _name(kind) == _TRITON_CLASS


def stack_names(module: Any) -> tuple[str, str]:
    """The weights of the two products. A bias or the scales add to these names."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def activation_of(module: Any) -> tuple[str, bool] | None:
    """The activation, and whether its gate is interleaved. None if it is unknown, or no step computes it."""
    if is_packed_experts(type(module)):
        return "clamped_swiglu", True
    function = getattr(module, "act_fn", None)
    own = _ACTIVATIONS.get(_name(function if isinstance(function, FunctionType) else type(function)))
    if not module.has_gate:
        return (own, False) if own else None
    gate = "" if "_apply_gate" in module.__dict__ else _name(type(module)._apply_gate)
    if gate == _GPT_OSS_GATE:
        return ("clamped_swiglu", True) if (module.alpha, module.limit) == CLAMPED else None
    if gate == _FLOAT8_GATE:
        if (module.swiglu_alpha, module.swiglu_limit) == CLAMPED:
            return "clamped_swiglu", False
        is_plain = module.swiglu_alpha is None and module.limit is None
    else:
        is_plain = gate == _PLAIN_GATE and module.is_concatenated
    return ("swiglu", False) if is_plain and own == "silu" else None


def layer_of(module: Any, top_k: int, dtype: str) -> ExpertLayer | None:
    """What a module computes whose class `is_experts`. None if no workload does the same."""
    first, second = (getattr(module, name, None) for name in stack_names(module))
    activation = activation_of(module)
    if activation is None or first is None or second is None or (first.dim(), second.dim()) != (3, 3):
        return None
    is_kn = getattr(module, "is_transposed", False)
    experts, n, hidden = (first.mT if is_kn else first).shape
    per_element = 2 if is_packed_experts(type(module)) else 1
    hidden, width = hidden * per_element, n // 2 if activation[0] in GATES else n
    if second.shape != ((experts, width, hidden) if is_kn else (experts, hidden, width // per_element)):
        return None
    fixed = operator.index  # unlike `int`, it makes a constant of a symbolic size
    sizes = fixed(experts), fixed(top_k), fixed(hidden), fixed(width)
    return ExpertLayer(*sizes, dtype, *activation, bool(module.has_bias), "kn" if is_kn else "nk")


def _name(named: Any) -> str:
    """Dynamo misreads a function's qualified name."""
    return f"{named.__module__}.{named.__name__}"
