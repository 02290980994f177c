"""Turns the tensors of a quantised checkpoint's layer into packed weights.

Every format stores an integer as we do, plus half its range if it is signed, so only the order changes. What
is wrong with the values is gathered on the device, and read once.
"""

import sys
from collections.abc import Mapping
from typing import Any

from tuner.errors import InputError
from tuner.runtime.packed import PackedWeights, by_group, check_sizes, nibbles, overflows, packed_bytes
from tuner.runtime.schemes import FLOAT8, Packing, Scheme, Zeros, scheme_of
from tuner.runtime.torch_tensors import dense, dtype_name, is_torch, torch_dtype
from tuner.workload import DTYPE_BITS, HALVES, canonical_dtype, scaling

WEIGHTS_AT_ONCE = 2**24  # so that the temporary tensors stay under 100 MiB
_STATIC_SCALES = ("input_scale", "activation_scale")  # of float8 activations, which we scale on each call
_OTHER_SCALE_NAMES = {"weight_scale_inv": "weight_scale", "weight_scale": "weight_scale_inv"}
_SHAPE = "weight_shape"
_EXPONENTS = ("uint8", "float8_e8m0fnu")
_SCALE_TYPES = (*HALVES, "float32")


def convert_weights(tensors: Mapping[str, Any], config: Any, dtype: Any = None) -> PackedWeights:
    """Converts one linear layer of a quantised checkpoint, on the device where its tensors are.

    `tensors` has them by the last part of their names, such as `qweight`. `config` is the model's
    `quantization_config`. `dtype` is the activations' type: by default the scales', or else bfloat16.
    Tensors with one more dimension, which comes first, give the stacked weights of so many experts.
    """
    return converted(tensors, scheme_of(config), dtype)


def converted(tensors: Mapping[str, Any], scheme: Scheme, dtype: Any = None) -> PackedWeights:
    if scheme.refusal:
        raise InputError(f"{scheme.refusal}: quantise the activations yourself, and call scaled_mm")
    if dtype is not None and (dtype := canonical_dtype(dtype)) not in HALVES:
        raise InputError(f"dtype is the activations' type, {' or '.join(HALVES)}, not {dtype}")
    layer = _Layer(tensors, scheme)
    if experts := layer.experts():
        return PackedWeights.stack([converted(each, scheme, dtype) for each in experts])
    weights = _float8(layer) if scheme.b_dtype == FLOAT8 else _repacked(layer, dtype)
    layer.check_values()
    return weights


class _Layer:
    """A layer's tensors, and the faults that their values may have."""

    def __init__(self, tensors: Mapping[str, Any], scheme: Scheme) -> None:
        if not isinstance(tensors, Mapping):
            raise InputError(f"tensors must map names to tensors, and is a {type(tensors).__name__}")
        self.scheme, self.faults, names = scheme, dict[str, Any](), scheme.names
        unused = "bias", *_STATIC_SCALES * (scheme.b_dtype == FLOAT8)
        given = {name: each for name, each in tensors.items() if each is not None and name not in unused}
        if (
            scheme.b_dtype == FLOAT8
            and names.scales not in given
            and _OTHER_SCALE_NAMES[names.scales] in given
        ):
            given[names.scales] = given.pop(_OTHER_SCALE_NAMES[names.scales])  # both multiply
        known = [*filter(None, names), *[_SHAPE] * (scheme.packing is not Packing.NONE)]
        for name, tensor in given.items():
            if name not in known:
                raise InputError(f"tuner does not know what {name!r:.80} does; it reads {', '.join(known)}")
            if not is_torch(tensor):
                raise InputError(f"{name} must be a PyTorch tensor, not {type(tensor).__name__}")
        self.tensors = {name: tensor.detach() for name, tensor in given.items()}
        if len(devices := {str(each.device) for name, each in given.items() if name != _SHAPE}) > 1:
            raise InputError(f"the tensors are on {' and '.join(sorted(devices))}")

    def tensor(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Any:
        """A tensor that must have one of these types and shapes. With no shape, it is any matrix."""
        if (tensor := self.tensors.get(name)) is None:
            raise InputError(f"{name} is missing; the tensors are {', '.join(self.tensors) or 'none'}")
        shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
        if dtype not in dtypes or not (shape in shapes if shapes else len(shape) == 2 and all(shape)):
            wanted = " or ".join(map(str, shapes)) or "two dimensions"
            raise InputError(f"{name} must be {' or '.join(dtypes)} of {wanted}, and is {dtype} of {shape}")
        return tensor

    def experts(self) -> list[dict[str, Any]]:
        """Each expert's tensors, if they are stacked. MXFP4's bytes may have three dimensions anyway."""
        names = self.scheme.names
        telling = self.tensors.get(names.scales if self.scheme.packing is Packing.BYTES else names.weights)
        if telling is None or telling.dim() != 3:
            return []
        for name, tensor in self.tensors.items():
            if tensor.shape[:1] != telling.shape[:1]:
                raise InputError(
                    f"there are {len(telling)} experts, and {name} has the shape {tuple(tensor.shape)}"
                )
        return [{name: each[expert] for name, each in self.tensors.items()} for expert in range(len(telling))]

    def check_values(self) -> None:
        found = sys.modules["torch"].stack([each.any() for each in self.faults.values()]).tolist()
        if any(found):
            raise InputError("; ".join(text for text, is_so in zip(self.faults, found, strict=True) if is_so))


def _float8(layer: _Layer) -> PackedWeights:
    names = layer.scheme.names
    n, k = (weights := layer.tensor(names.weights, (FLOAT8,))).shape
    if layer.scheme.block_scales:
        if k % scaling.BLOCK:
            raise InputError(f"block scales need K to be a multiple of {scaling.BLOCK}, not {k}")
        blocks = -(-n // scaling.BLOCK), k // scaling.BLOCK
        scales = layer.tensor(names.scales, (*_SCALE_TYPES, *_EXPONENTS), blocks)
        scales = _powers(scales) if dtype_name(scales.dtype) in _EXPONENTS else scales.float()
    else:
        scales = layer.tensor(names.scales, _SCALE_TYPES, (), (1,), (1, 1), (n,), (n, 1))
        scales = scales.float().reshape(-1).expand(n)
    layer.faults[f"{names.scales} is not finite"] = ~scales.isfinite()
    return PackedWeights(FLOAT8, dense(weights), dense(scales), None)


def _repacked(layer: _Layer, dtype: str | None) -> PackedWeights:
    scheme, names, bits = layer.scheme, layer.scheme.names, DTYPE_BITS[layer.scheme.b_dtype]
    stored, n, k = _stored(layer)
    groups, own = -(-k // (scheme.group_size or k)), layer.tensors.get(names.scales)
    if dtype is None:
        dtype = dtype_name(own.dtype) if own is not None and dtype_name(own.dtype) in HALVES else "bfloat16"
    check_sizes(n, k, dtype, scheme.b_dtype, scheme.group_size if groups > 1 else None)
    if scheme.packing is Packing.BYTES:
        exact = _powers(layer.tensor(names.scales, _EXPONENTS, (n, groups)))
    elif scheme.packing is Packing.WORDS:
        exact = layer.tensor(names.scales, _SCALE_TYPES, (n, groups))
    else:
        exact = layer.tensor(names.scales, _SCALE_TYPES, (groups, n)).T
    zeros, order = _zero_points(layer, n, groups), _order(layer, k, groups)
    data = stored.new_empty((n, k * bits // 8), dtype=torch_dtype("uint8"))
    rows = max(WEIGHTS_AT_ONCE // k // 8, 1) * 8
    is_used = []
    for first in range(0, n, rows):
        fields = _rows(stored, scheme, first, first + rows)
        data[first : first + rows] = packed_bytes(
            fields if order is None else fields[:, order], scheme.b_dtype
        )
        if scheme.packing is Packing.BYTES:
            is_used.append((fields & 7).view(len(fields), groups, -1).amax(2) > 0)
    if is_used:
        exact = _exponents_held(layer, exact, sys.modules["torch"].cat(is_used), dtype)
    scales = exact.to(torch_dtype(dtype))
    fault = f"{names.scales} is not finite, or gives weights that {dtype} does not hold"
    layer.faults[fault] = overflows(scales, zeros, scheme.b_dtype)
    padded = [None if each is None else by_group(each, scales.dtype) for each in (scales, zeros)]
    return PackedWeights(scheme.b_dtype, data, padded[0], padded[1], order)


def _stored(layer: _Layer) -> tuple[Any, int, int]:
    """The matrix of words or bytes, with N and K."""
    scheme, name = layer.scheme, layer.scheme.names.weights
    if scheme.packing is Packing.BYTES and name in layer.tensors and layer.tensors[name].shape[2:] == (16,):
        layer.tensors[name] = layer.tensors[name].flatten(1)  # from a row of bytes for each group
    stored = layer.tensor(name, ("uint8" if scheme.packing is Packing.BYTES else "int32",))
    (rows, columns), fields = stored.shape, 8 * stored.element_size() // DTYPE_BITS[scheme.b_dtype]
    sizes = {Packing.AWQ: (columns * fields, rows), Packing.GPTQ: (columns, rows * fields)}
    n, k = sizes.get(scheme.packing, (rows, columns * fields))
    if _SHAPE in layer.tensors:
        shape = layer.tensor(_SHAPE, ("int64", "int32"), (2,)).to(stored.device)
        layer.faults[f"{_SHAPE} is not that of {name}, {n}x{k}"] = (shape[0] != n) | (shape[1] != k)
    return stored, n, k


def _rows(stored: Any, scheme: Scheme, first: int, stop: int) -> Any:
    """Some rows of [n, k], with a byte for each weight."""
    if scheme.packing is Packing.AWQ:
        return _fields(stored[:, first // 8 : stop // 8], scheme).T.contiguous()
    return _fields((stored.T if scheme.packing is Packing.GPTQ else stored)[first:stop], scheme)


def _fields(words: Any, scheme: Scheme) -> Any:
    """Unpacks each row of a matrix."""
    fields = words.flatten().contiguous().view(torch_dtype("uint8"))
    if DTYPE_BITS[scheme.b_dtype] == 4:
        fields = nibbles(fields)
    if scheme.packing is Packing.AWQ:
        fields = fields.view(-1, 2, 4).transpose(1, 2)
    return fields.reshape(len(words), -1)


def _zero_points(layer: _Layer, n: int, groups: int) -> Any:
    """As [n, groups], or None for symmetric weights."""
    scheme, name, bits = layer.scheme, layer.scheme.names.zeros, DTYPE_BITS[layer.scheme.b_dtype]
    if scheme.zeros is Zeros.MIDDLE and name not in layer.tensors:
        return None
    count, middle = -(-n * bits // 32), 1 << bits - 1
    if scheme.packing is Packing.WORDS:
        words = layer.tensor(name, ("int32",), (count, groups)).T
    else:
        words = layer.tensor(name, ("int32",), (groups, count))
    if scheme.zeros is Zeros.WORD_LESS_ONES:
        words = words + (2**32 - 1) // (2**bits - 1)
    zeros = _fields(words, scheme)[:, :n].T
    if scheme.zeros is Zeros.MIDDLE:  # files of GPTQ may be of either format, whatever they say
        is_other = (zeros != middle) & (zeros != middle - (scheme.packing is Packing.GPTQ))
        layer.faults[f"the weights are said to be symmetric, and {name} is not"] = is_other | (
            zeros != zeros[0, 0]
        )
        return None
    if scheme.zeros is Zeros.LESS_ONE:
        fault = f"{name} holds {2**bits - 1}, which writers of GPTQ's first format use in different ways"
        layer.faults[f"{fault}: save the checkpoint as gptq_v2"] = zeros == 2**bits - 1
        return zeros + 1
    return zeros


def _order(layer: _Layer, k: int, groups: int) -> Any:
    """Under act-order, the k that sort the weights by group."""
    name, torch = layer.scheme.names.groups, sys.modules["torch"]
    if name not in layer.tensors and not layer.scheme.act_order:
        return None
    found, order = layer.tensor(name, ("int32", "int64"), (k,)), None
    fault = f"{name} is not in order, and the settings have no act-order"
    if layer.scheme.act_order:
        found, order = found.sort(stable=True)
        fault = f"{name} does not give each group {k // groups} weights"
    layer.faults[fault] = found != torch.arange(k, device=found.device) // (k // groups)
    return None if order is None else order.int()


def _powers(exponents: Any) -> Any:
    """2^(b − 127) for each byte b, or NaN for 255."""
    return exponents.view(torch_dtype("float8_e8m0fnu")).float()


def _exponents_held(layer: _Layer, powers: Any, is_used: Any, dtype: str) -> Any:
    """MXFP4's scales. A group of zeros often has one that is out of range, and gets 1."""
    powers = powers.where(is_used | powers.isnan(), 1.0)
    is_lost = ((powers / 2).to(torch_dtype(dtype)) == 0) & is_used
    layer.faults[f"{layer.scheme.names.scales} gives weights that are too small for {dtype}"] = is_lost
    return powers
