"""Every workload in NumPy, sharing no code with the kernels or verification.

Matrices are logical, however they are stored: A is [m, k] and B is [k, n], behind any batch axis. Each
operation of a formula is done in float64 and rounded once to float32.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np
from scipy import special

TYPES = {
    **{name: np.dtype(name) for name in ("float16", "float32", "int8", "uint8", "int32")},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
}


def stored(values, dtype):
    """Rounded to nearest even. Integers and float8 saturate, and NaN as an integer is 0."""
    values = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        if "int" in dtype:
            limits = np.iinfo(dtype)
            return np.clip(np.rint(np.nan_to_num(values)), limits.min, limits.max).astype(dtype)
        if "float8" in dtype:
            largest = float(ml_dtypes.finfo(TYPES[dtype]).max)
            values = np.clip(values, -largest, largest)
        return values.astype(np.float32).astype(TYPES[dtype])


def rounded(values, dtype):
    """The same values, as float64."""
    return stored(values, dtype).astype(np.float64)


def to_tf32(values):
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def _wrapped(values, dtype):
    return np.asarray(values).astype(np.int64).astype(dtype).astype(np.int64)


_MEANINGS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "pow": np.power,
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "mean_square": lambda x: np.mean(np.square(x), -1, keepdims=True),
    "erf": special.erf,
    "sigmoid": special.expit,
    "round": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "both": np.logical_and,
    "either": np.logical_or,
    "invert": np.logical_not,
    "select": np.where,
    "float32": lambda x: x,
    "int32": lambda x: stored(np.trunc(x), "int32"),
    "float16": lambda x: rounded(x, "float16"),
    "bfloat16": lambda x: rounded(x, "bfloat16"),
    "int8": lambda x: _wrapped(x, "int8"),
    "uint8": lambda x: _wrapped(x, "uint8"),
}


def evaluate(root, x, tensors=None, numbers=None):
    """Each tensor must broadcast against `x`: [1, 1], [rows, 1], [1, columns] or whole."""
    values, gated = {}, any(node.up for node in root.nodes)
    with np.errstate(all="ignore"):
        for node in root.nodes:
            if node.args:
                value = _MEANINGS[node.op](*(values[argument] for argument in node.args))
            else:
                value = _leaf(node, x, tensors or {}, numbers or {}, gated)
            if node.dtype == "float32":
                value = np.asarray(value).astype(np.float32).astype(np.float64)
            values[node] = _wrapped(value, "int32") if node.dtype == "int32" else value
    return np.broadcast_to(values[root], (*x.shape[:-1], x.shape[-1] // (1 + gated)))


def _leaf(node, x, tensors, numbers, gated):
    if node.op in ("constant", "number"):
        return node.value if node.op == "constant" else numbers[node.text]
    if node.op == "mean_square":
        return _MEANINGS[node.op](tensors["a_rms"])
    if node.op == "x":
        return np.split(x, 2, -1)[node.up] if gated else x
    if node.tensor.factor and numbers[node.tensor.factor] == 0:
        return 0
    value = np.asarray(tensors[node.tensor.name]).astype(np.float64)
    if later := _later_parts(tensors, node.tensor.name):
        value = np.concatenate([value, *later], -1)
    return np.split(value, 2, -1)[node.up] if node.tensor.gated else value


def _later_parts(extras, name):
    return [np.asarray(each, np.float64) for key, each in extras.items() if key.startswith(f"{name}_part")]


def _fields(dtype):
    """Of a chunk of 16 bytes, as [word, half, pair], the k of each."""
    word, half, pair = np.indices((4, 2, 4 if "4" in dtype else 2))
    return (8 * pair + 2 * word + half).ravel()


def _offset(dtype):
    return {"int4": 8, "int8": 128}.get(dtype, 0)


def packed(q, dtype):
    """Whole numbers [k, n] as a row of bytes for each n."""
    order, columns = _fields(dtype), q.shape[1]
    fields = (q.T.astype(np.int64) + _offset(dtype)).reshape(columns, -1, len(order))[:, :, order]
    fields = fields.reshape(columns, -1).astype(np.uint8)
    return np.ascontiguousarray(fields[:, ::2] | fields[:, 1::2] << 4 if "4" in dtype else fields)


def unpacked(rows, dtype):
    order = _fields(dtype)
    fields = np.stack([rows & 15, rows >> 4], -1) if "4" in dtype else rows
    q = fields.reshape(len(rows), -1, len(order))[:, :, np.argsort(order)]
    return q.reshape(len(rows), -1).T.astype(np.int64) - _offset(dtype)


def dequantised(gemm, q, extras):
    """Scales and zero points have a row for each group, and may be padded."""

    def spread(name):
        groups = np.asarray(extras[name]).astype(np.float64)[:, : gemm.n]
        return np.repeat(groups, gemm.group_size or gemm.k, axis=0)

    if "float4" in gemm.b_dtype:
        q = np.asarray(q).astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return rounded(
        (q - (spread("weight_zeros") if gemm.zero_points else 0)) * spread("weight_scales"), gemm.dtype
    )


def quantised(a, block):
    """The float8 values of A and their scales, with one for each `block` of a row or else for each row."""
    blocks = np.asarray(a, np.float32).reshape(len(a), -1, block or np.shape(a)[-1])
    largest = np.fmax.reduce(np.abs(blocks), -1, keepdims=True, initial=1e-10 if block else 2.0**-9)
    scales = largest / np.float32(448)
    with np.errstate(all="ignore"):
        return rounded(blocks / scales, "float8_e4m3fn").reshape(np.shape(a)), scales[..., 0]


def _block_scaled(gemm, a, b, extras):
    a, a_scales = quantised(a, 128) if gemm.quantise_a else (a, extras["a_block_scales"])
    b_scales = np.asarray(extras["b_block_scales"], np.float64).repeat(128, 0)[: gemm.n].repeat(128, 1)
    return a * np.asarray(a_scales, np.float64).repeat(128, 1), b * b_scales.T


def operands(gemm, a, b, extras=None, numbers=None):
    """The factors, scaled. Quantised weights are given as their whole numbers, or float4 as its bits."""
    a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
    if gemm.b_parts:  # `b` is the first, and the others are as they are stored
        b = np.concatenate([b.reshape(gemm.k, -1), *(part.T for part in _later_parts(extras, "b"))], -1)
    if gemm.compute_dtype == "tf32":
        return to_tf32(a), to_tf32(b)
    if gemm.a_prologue:
        a = rounded(evaluate(gemm.formula("a_prologue"), a, extras, numbers), gemm.dtype)
    if gemm.b_prologue:
        b = rounded(evaluate(gemm.formula("b_prologue"), b, extras, numbers), gemm.dtype)
    if gemm.block_scales:
        return _block_scaled(gemm, a, b, extras)
    if gemm.quantise_a:
        return np.multiply(*quantised(a, None)), b
    return a, dequantised(gemm, b, extras) if gemm.is_quantised else b


def result(gemm, a, b, extras=None, numbers=None, multiply=np.matmul):
    """The output, in its type. `extras["chained"]` is logical too: [width, chain]."""
    if gemm.experts:
        return (_of_a_layer if gemm.chain else _grouped)(gemm, a, b, extras, numbers, multiply)
    with np.errstate(all="ignore"):
        value = evaluate(gemm.formula(), multiply(*operands(gemm, a, b, extras, numbers)), extras, numbers)
        if gemm.chain:
            value = multiply(rounded(value, gemm.dtype), np.asarray(extras["chained"]).astype(np.float64))
    return stored(value, gemm.out_dtype)


def next_outputs(gemm, c, extras):
    """What a product that starts a norm writes beside C, by name."""
    if not gemm.starts_norm:
        return {}
    x = rounded(c.astype(np.float64) + extras.get("next_residual", 0), "float32")
    roots = np.sqrt(np.mean(np.square(x.reshape(len(x), -1, 16)), -1))
    return {"next_a": stored(x * extras["next_col_scale"], gemm.dtype), "next_rms": stored(roots, "float32")}


def _of_one_expert(gemm, expert, a, b, extras, numbers, multiply):
    """`b` and the extras that differ between experts have those along their first axis."""
    own = {each.name for each in gemm.extras if each.is_per_expert}
    b, extras = b[expert], {name: value[expert] if name in own else value for name, value in extras.items()}
    plain = replace(gemm, m=len(a), experts=None, top_k=None, interleaved_gate=False)
    if not gemm.interleaved_gate:
        return result(plain, a, b, extras, numbers, multiply)
    order = np.r_[0 : gemm.n : 2, 1 : gemm.n : 2]
    extras |= {tensor.name: extras[tensor.name][..., order] for tensor in gemm.tensors if tensor.gated}
    return result(plain, a, b, extras, numbers, lambda a, b: multiply(a, b)[..., order])


def _grouped(gemm, a, b, extras, numbers, multiply):
    """Rows that belong to no expert have all their bits set. With `pair_tokens`, it gathers A."""
    out = np.full((gemm.pairs, gemm.c.bytes // gemm.pairs), 0xFF, np.uint8).view(TYPES[gemm.out_dtype])
    ends = np.maximum.accumulate(np.clip(np.ravel(extras["group_ends"]), 0, gemm.pairs)).astype(int)
    by_row = [each.name for each in gemm.extras if each.axes[0] == "m"]
    for expert, rows in enumerate(map(np.arange, np.r_[0, ends[:-1]], ends)):
        if len(rows):
            read = np.ravel(extras["pair_tokens"])[rows].astype(int) if gemm.top_k else rows
            own = extras | {name: np.asarray(extras[name])[read] for name in by_row}
            out[rows] = _of_one_expert(gemm, expert, np.asarray(a)[read], b, own, numbers, multiply)
    return out


def _of_a_layer(gemm, a, b, extras, numbers, multiply):
    (first, second), ids = gemm.links, np.asarray(extras["topk_ids"])
    later = {name.removeprefix("chained_"): each for name, each in extras.items() if "chained_" in name}
    results = np.zeros((*ids.shape, gemm.out_n))
    for expert in set(ids.ravel().astype(int)) & set(range(gemm.experts)):
        tokens, slots = np.nonzero(ids == expert)
        middle = _of_one_expert(first, expert, np.asarray(a)[tokens], b, extras, numbers, multiply)
        own = _of_one_expert(second, expert, middle, extras["chained"], later, numbers, multiply)
        results[tokens, slots] = (
            own.astype(np.float64) * np.asarray(extras["topk_weights"])[tokens, slots, None]
        )
    total = np.zeros((gemm.m, gemm.out_n))
    for slot in range(gemm.top_k):
        total = rounded(total + results[:, slot], "float32")
    return stored(total, gemm.out_dtype)
