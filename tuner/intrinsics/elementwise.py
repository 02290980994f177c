"""A formula as TIR expressions, for either family.

Every rounding is spelt out, so that the compiler can neither fuse a product into a sum nor split one.
"""

import math
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

from tuner.intrinsics import Value
from tuner.intrinsics.inline import CONSTRAINTS, places, pure
from tuner.intrinsics.types import PTX_TYPES
from tuner.workload.formula import FLOAT, INTEGER, Node

_LOG2_E = math.log2(math.e)
_LIBRARY = {
    **{op: f"__f{op}_rn" for op in ("add", "sub", "mul", "div", "sqrt")},
    **{op: f"{op}f" for op in ("pow", "exp", "log", "rsqrt", "sin", "cos", "tanh", "erf")},
    **{op: f"{op}f" for op in ("floor", "ceil", "trunc")},
    "fma": "__fmaf_rn",
    "abs": "fabsf",
    "round": "rintf",
}
_CONDITIONS: dict[str, Callable[..., Value]] = {
    "lt": tirx.LT,
    "le": tirx.LE,
    "both": tirx.And,
    "either": tirx.Or,
    "invert": tirx.Not,
    "select": tirx.Select,
}
_WRAPPING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def evaluate(
    root: Node,
    leaves: Mapping[Node, Value],
    fast_math: bool,
    keep: Callable[[Value, str], Value] = lambda value, _: value,
) -> Value:
    """Returns a formula's value, given its leaves and any mean square. `keep` may put one in a register."""
    values = dict(leaves)
    for node in root.nodes:
        if node.op == "constant":
            values[node] = _constant(node)
        elif node not in values:
            value = _operation(node, [values[argument] for argument in node.args], fast_math)
            values[node] = keep(value, node.dtype) if node.dtype in (FLOAT, INTEGER) else value
    return values[root]


def _constant(node: Node) -> Value:
    return float_constant(node.value) if node.dtype == FLOAT else tirx.const(node.value, INTEGER)


def float_constant(value: float) -> Value:
    """Spells a constant by its bits, which neither TVM's printer nor its simplifier can change."""
    (bits,) = struct.unpack("<i", struct.pack("<f", value))
    return tirx.call_pure_extern(FLOAT, "__int_as_float", tirx.const(bits, INTEGER))


def _operation(node: Node, args: list[Any], fast_math: bool) -> Value:
    op, takes = node.op, node.args[-1].dtype
    if takes == FLOAT and op in ("lt", "le", "eq", "ne"):  # TVM's simplifier knows no NaN
        return tirx.NE(_instruction(f"set.{'neu' if op == 'ne' else op}.s32.f32", INTEGER, *args), 0)
    if op in _CONDITIONS:
        return _CONDITIONS[op](*args)
    return _on_integers(op, args) if takes == INTEGER else _on_floats(op, args, fast_math)


def _on_integers(op: str, args: list[Any]) -> Value:
    if op in _WRAPPING:
        return _WRAPPING[op](*(argument.astype("uint32") for argument in args)).astype(INTEGER)
    match op:
        case "neg" | "abs":
            return _instruction(f"{op}.s32", INTEGER, *args)
        case "int8" | "uint8":
            return _instruction(f"cvt.s32.{PTX_TYPES[op]}", INTEGER, *args)
        case "float32":
            return tirx.call_pure_extern(FLOAT, "__int2float_rn", *args)
    return {"min": tirx.Min, "max": tirx.Max, "eq": tirx.EQ, "ne": tirx.NE}[op](*args)


def _on_floats(op: str, args: list[Any], fast_math: bool) -> Value:
    match op:
        case "min" | "max":
            return _instruction(f"{op}.NaN.f32", FLOAT, *args)
        case "neg":
            return _instruction("neg.f32", FLOAT, *args)
        case "int32":
            return tirx.call_pure_extern(INTEGER, "__float2int_rz", *args)
        case "float16" | "bfloat16":
            return _through_half(op, *args)
        case "sigmoid":
            return _sigmoid(args[0], fast_math)
        case "exp" if fast_math:
            return _instruction(
                "ex2.approx.ftz.f32", FLOAT, float_op("mul", args[0], float_constant(_LOG2_E))
            )
        case "tanh" if fast_math:
            return _instruction("tanh.approx.f32", FLOAT, *args)
        case "div" if fast_math:
            return _instruction("div.full.f32", FLOAT, *args)
    return float_op(op, *args)


def _sigmoid(x: Value, fast_math: bool) -> Value:
    if fast_math:
        half = float_constant(0.5)
        return float_op("fma", _instruction("tanh.approx.f32", FLOAT, float_op("mul", x, half)), half, half)
    power = _instruction("ex2.approx.ftz.f32", FLOAT, float_op("mul", x, float_constant(-_LOG2_E)))
    return _instruction("rcp.approx.ftz.f32", FLOAT, float_op("add", power, float_constant(1.0)))


def _through_half(dtype: str, x: Value) -> Value:
    back = "cvt.f32.f16 %0, h;" if dtype == "float16" else "mov.b32 %0, {0, h};"
    text = f"{{ .reg .b16 h; cvt.rn.{PTX_TYPES[dtype]}.f32 h, %1; {back} }}"
    # Adding −0 changes nothing, but ptxas serialises wgmma where an accumulator is converted directly.
    return pure(text, "=f f", float_op("add", x, float_constant(-0.0)), returns=FLOAT)


def float_op(op: str, *args: Value) -> Value:
    """One float32 operation, which is rounded by itself."""
    return tirx.call_pure_extern(FLOAT, _LIBRARY[op], *args)


def _instruction(spelling: str, dtype: str, *args: Value) -> Value:
    constraints = " ".join(CONSTRAINTS[each] for each in (dtype, *(str(arg.ty.dtype) for arg in args)))
    return pure(f"{spelling} {places(0, len(args) + 1)};", f"={constraints}", *args, returns=dtype)
