"""The table of quantisation schemes: what a `quantization_config` says of a linear layer.

Converting a checkpoint, listing a model's workloads and the plugin for vLLM all read it.
"""

import enum
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tuner.errors import InputError
from tuner.workload import packing, scaling

Settings = Mapping[str, Any]
FLOAT8 = scaling.QUANTISED_A_DTYPE
CHANNEL_SCALE = "col_scale"  # the step that applies float8 weights' scales, unless those are for blocks
_LAST_BY_WORD = 7, 3, 4  # of the releases of GPTQModel that are known to subtract from whole words


class Names(NamedTuple):
    """What a checkpoint calls a layer's tensors."""

    weights: str
    scales: str
    zeros: str = ""
    groups: str = ""  # the group of each k


class Packing(enum.Enum):
    """How the weights of [n, k] are stored."""

    AWQ = enum.auto()  # words of [k, n], with the even columns first in each
    GPTQ = enum.auto()  # words of [k, n], which run along k
    WORDS = enum.auto()  # words of [n, k], which run along k
    BYTES = enum.auto()  # bytes of [n, k], with an exponent for each group
    NONE = enum.auto()


class Zeros(enum.Enum):
    """What the stored zero points are."""

    MIDDLE = enum.auto()  # the weights are symmetric
    EXACT = enum.auto()
    LESS_ONE = enum.auto()  # as in GPTQ's first format
    WORD_LESS_ONES = enum.auto()  # the same, but a 0 has borrowed from its neighbour, as GPTQModel wrote it


class Scheme(NamedTuple):
    """How a layer's weights are quantised."""

    names: Names
    packing: Packing
    b_dtype: str
    group_size: int | None = None
    zeros: Zeros = Zeros.MIDDLE
    act_order: bool = False
    block_scales: bool = False
    # If our quantiser cannot make its 8-bit activations: why not, and the steps that apply both scales.
    refusal: str = ""
    scale_steps: str = ""
    static_groups: bool = False  # it was quantised with act-order, and its groups are said to be in order

    def columns(self, dtype: str) -> dict[str, Any]:
        """The columns of its workload, in a model of this type. A bias follows the epilogue."""
        if self.refusal:
            eight_bits = {"dtype": self.b_dtype, "b_dtype": self.b_dtype}
            return eight_bits | {"out_dtype": dtype, "epilogue": self.scale_steps}
        if self.b_dtype == FLOAT8:
            scales = {"block_scales": True} if self.block_scales else {"epilogue": CHANNEL_SCALE}
            return {"b_dtype": FLOAT8, "b_layout": "nk", "quantise_a": True, **scales}
        has_zeros = self.zeros is not Zeros.MIDDLE
        return {"b_dtype": self.b_dtype, "group_size": self.group_size, "zero_points": has_zeros}


def scheme_of(config: Any) -> Scheme:
    """Reads a `quantization_config`, as JSON or as transformers' object. Its errors name the setting."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise InputError(f"a quantization_config is a mapping, not {type(config).__name__}")
    return _METHODS[_one_of(settings, "quant_method", *_METHODS, default="")](settings)


def _one_of(settings: Settings, key: str, *choices: Any, default: Any = None) -> Any:
    """A setting that must be among the choices. The first is its default, unless another is given."""
    value = settings.get(key)
    value = value.value if isinstance(value, enum.Enum) else value
    if value is None:
        value = choices[0] if default is None else default
    value = value.lower() if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
    if value not in choices:
        found = "is missing" if settings.get(key) is None else f"is {value!r:.60}"
        raise InputError(f"{key} {found}, and tuner serves {' or '.join(map(str, choices))}")
    return choices[choices.index(value)]


def _absent(settings: Settings, *keys: str) -> None:
    for key in filter(settings.get, keys):
        raise InputError(f"{key} is set, which tuner does not serve")


def _group_size(settings: Settings, key: str = "group_size") -> int | None:
    if type(size := settings.get(key)) is not int or (size < 1 and size != -1):
        raise InputError(f"{key} is {size!r:.60}, and must be a size, or -1 for one group")
    return None if size == -1 else size


def _integers(names: Names, stored: Packing, bits: int, group_size: int | None, zeros: Zeros) -> Scheme:
    return Scheme(names, stored, f"{'int' if zeros is Zeros.MIDDLE else 'uint'}{bits}", group_size, zeros)


def _awq(settings: Settings) -> Scheme:
    for key in ("version", "format"):
        _one_of(settings, key, "gemm")
    if settings.get("backend") == "llm-awq":
        raise InputError("backend is 'llm-awq', whose layout tuner does not read")
    older = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    settings = {**older, **settings}
    zeros = Zeros.EXACT if _one_of(settings, "zero_point", True, False) else Zeros.MIDDLE
    bits, names = _one_of(settings, "bits", 4, default=0), Names("qweight", "scales", "qzeros")
    return _integers(names, Packing.AWQ, bits, _group_size(settings), zeros)


def _gptq(settings: Settings) -> Scheme:
    _absent(settings, "is_marlin_format", "rotation")
    _one_of(settings, "pack_dtype", "int32", "torch.int32")
    dynamic = settings.get("dynamic") or {}  # a pattern that starts with -: only spares layers
    if not isinstance(dynamic, Mapping) or any(not str(pattern).startswith("-:") for pattern in dynamic):
        raise InputError("dynamic gives some layers other settings")
    keys = [key for key in ("checkpoint_format", "format") if settings.get(key)]
    formats = {_one_of(settings, key, "gptq", "gptq_v2") for key in keys}
    if _one_of(settings, "sym", True, False):
        zeros = Zeros.MIDDLE
    elif len(formats) > 1:
        raise InputError("checkpoint_format and format differ, so the zero points are ambiguous")
    elif formats == {"gptq_v2"}:
        zeros = Zeros.EXACT
    else:
        zeros = Zeros.WORD_LESS_ONES if _subtracts_by_word(settings.get("meta")) else Zeros.LESS_ONE
    bits, group_size = _one_of(settings, "bits", 4, 8, default=0), _group_size(settings)
    scheme = _integers(Names("qweight", "scales", "qzeros", "g_idx"), Packing.GPTQ, bits, group_size, zeros)
    if not settings.get("desc_act") or group_size is None:
        return scheme
    is_static = bool(settings.get("static_groups"))
    return scheme._replace(act_order=not is_static, static_groups=is_static)


def _subtracts_by_word(meta: object) -> bool:
    """Later code of GPTQModel's subtracts from each field, and its files look the same."""
    writers = str(meta.get("quantizer")).lower() if isinstance(meta, Mapping) else ""
    version = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", writers)
    return version is not None and tuple(map(int, version.groups())) <= _LAST_BY_WORD


def _float8(settings: Settings, block_key: str, scales: str) -> Scheme:
    if has_blocks := settings.get(block_key) is not None:
        _one_of(settings, block_key, [scaling.BLOCK] * 2)
    return Scheme(Names("weight", scales), Packing.NONE, FLOAT8, block_scales=has_blocks)


def _fp8(settings: Settings) -> Scheme:
    _absent(settings, "weight_scale_semantics")  # GPTQModel's, whose scales divide under the same names
    _one_of(settings, "fmt", "e4m3", "float8_e4m3fn")
    has_blocks = settings.get("weight_block_size") is not None
    return _float8(settings, "weight_block_size", "weight_scale_inv" if has_blocks else "weight_scale")


def _eight_bits(b_dtype: str, refusal: str, by_token: bool, by_channel: bool) -> Scheme:
    steps = {"scale": not (by_token and by_channel), "row_scale": by_token, "col_scale": by_channel}
    names, scale_steps = Names("weight", "weight_scale"), "+".join(filter(steps.get, steps))
    return Scheme(names, Packing.NONE, b_dtype, refusal=refusal, scale_steps=scale_steps)


def _mxfp4(names: Names, settings: Settings) -> Scheme:
    return Scheme(names, Packing.BYTES, packing.FLOAT4, packing.FLOAT4_GROUP)


def _compressed(settings: Settings) -> Scheme:
    _absent(settings, "transform_config")
    if isinstance(sparsity := settings.get("sparsity_config"), Mapping):
        _one_of({"sparsity_config.format": sparsity.get("format")}, "sparsity_config.format", "dense")
    groups = settings.get("config_groups")
    match list(groups.values()) if isinstance(groups, Mapping) else None:
        case [{"targets": ["Linear"], "weights": dict(weights)} as group]:
            _absent(group, "output_activations")
            formats = ("pack", "float", "naive", "int", "mxfp4-pack")
            _one_of(
                group if group.get("format") else settings, "format", *map("{}-quantized".format, formats)
            )
            inputs = group.get("input_activations")
            return _with_inputs(weights, inputs) if isinstance(inputs, Mapping) else _weights_alone(weights)
    raise InputError("config_groups is not one group for every Linear")


def _weights_alone(weights: Settings) -> Scheme:
    names = Names("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx")
    bits = _one_of(weights, "num_bits", 8, 4)
    if _one_of(weights, "type", "int", "float") == "float":
        if bits == 8:
            raise InputError(
                "input_activations is missing, and tuner runs float8 weights only with float8 inputs"
            )
        _one_of(weights, "group_size", packing.FLOAT4_GROUP, default=0)
        return _mxfp4(Names(*names[:2]), weights)
    has_groups = _one_of(weights, "strategy", "group", "channel", default="") == "group"
    zeros = Zeros.MIDDLE if _one_of(weights, "symmetric", True, False) else Zeros.EXACT
    order = _one_of(weights, "actorder", False, "weight", "static", True, "group", "dynamic")
    scheme = _integers(names, Packing.WORDS, bits, _group_size(weights) if has_groups else None, zeros)
    return scheme._replace(act_order=order in (True, "group", "dynamic"))


def _with_inputs(weights: Settings, inputs: Settings) -> Scheme:
    kind = _one_of(weights, "type", "int", "float")
    for name, part in (("weights", weights), ("input_activations", inputs)):
        named = {f"{name}.{key}": value for key, value in {"type": "int", **part}.items()}
        for key, value in (("num_bits", 8), ("type", kind), ("symmetric", True)):
            _one_of(named, f"{name}.{key}", value)
    strategy = _one_of(weights, "strategy", "tensor", "channel", *["block"] * (kind == "float"))
    if strategy == "block":
        _one_of(inputs, "group_size", scaling.BLOCK, default=0)
        _one_of(weights, "block_structure", [scaling.BLOCK] * 2, default="")
    else:
        by_token = _one_of(inputs, "strategy", "tensor", "token") == "token"
        if kind == "int":
            return _eight_bits("int8", "its activations are int8", by_token, strategy == "channel")
    return _float8(weights, "block_structure", "weight_scale")


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: _eight_bits(FLOAT8, "activation_scale_ub limits its scales", True, True),
    "mxfp4": functools.partial(_mxfp4, Names("blocks", "scales")),
}
