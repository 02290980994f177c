"""A prologue or an epilogue as steps joined by `+`: the built-in ones, and formulas."""

import functools
import math
import re
from collections import Counter

from tuner.errors import InputError
from tuner.workload import notation
from tuner.workload.formula import (
    FLOAT,
    TENSOR_DTYPES,
    Node,
    Tensor,
    apply,
    converted,
    element,
    half_of,
    mean_square,
    number,
    read,
)

MAX_STEPS = 64
# The steps that bring a tensor of their own name: its kind, and what is done with it.
TENSOR_STEPS = {
    "bias": ("column", "add"),
    "addend": ("matrix", "fma"),
    "residual": ("matrix", "add"),
    "scale": ("scalar", "mul"),
    "row_scale": ("row", "mul"),
    "col_scale": ("column", "mul"),
}
GATES = ("swiglu", "clamped_swiglu")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", *GATES)
RMS_NORM, NORM_EPS = "rms_norm", "a_eps"  # a step, and the number that it brings
ELEMENTWISE_STEPS = (*TENSOR_STEPS, *ACTIVATIONS)
# See split_norm.py.
START_NORM, START_SUMMED_NORM, FINISH_NORM = "start_norm", "start_summed_norm", "finish_norm"
NORM_WEIGHT = "col_scale(bfloat16)"
NEXT_STEPS = {START_NORM: NORM_WEIGHT, START_SUMMED_NORM: f"residual+{NORM_WEIGHT}"}  # from C to the next A
SPLIT_NORM_STEPS = (*NEXT_STEPS, FINISH_NORM)
STEPS = (*ELEMENTWISE_STEPS, RMS_NORM, *SPLIT_NORM_STEPS)

_TYPED = re.compile(rf"({'|'.join(TENSOR_STEPS)})\s*\(\s*(\w+)\s*\)")
_TERM = re.compile(r"[(\s]*(x|-?[0-9.]+)[)\s]*")
_READS_X = re.compile(rf"[(,]x(?!\w|,({'|'.join(TENSOR_DTYPES)})\))")  # rather than a tensor named x
_JOINS = (
    "+ joins steps, each applied to the result of the one before, and does not add. "
    "Write a sum as a formula with add(...), such as add(mul(x,sigmoid(x)),x) for silu plus x"
)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # twice the usual, since (1 + tanh u) / 2 is sigmoid 2u
_GELU_CUBIC = 0.044715
_GATE_LIMIT, _GATE_SLOPE = 7, 1.702  # gpt-oss's


def split(text: str) -> list[str]:
    """The steps as a user wrote them. A plus within brackets, such as an exponent's, joins nothing."""
    steps, start, depth = [], 0, 0
    for place, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "+" and depth <= 0:
            steps.append(text[start:place])
            start = place + 1
    return [step.strip() for step in (*steps, text[start:])]


def joined(*texts: str | None) -> str:
    return "+".join(filter(None, texts))


def row_factor(*row: Node) -> Node:
    """What an RMSNorm multiplies a row by. Without one, the mean square is that of `a_rms`."""
    return apply("rsqrt", apply("add", mean_square(*row), number(NORM_EPS)))


def canonical(text: object, column: str, x_dtype: str, added_dtype: str) -> str:
    """The steps in their stored spelling. `added_dtype` is that of an added tensor that names no type."""
    if text is None or str(text).strip().lower() in ("", "none"):
        return ""
    steps = split(str(text))
    if len(steps) > MAX_STEPS:
        raise InputError(f"{column} has at most {MAX_STEPS} steps, and this has {len(steps)}")
    if len(steps) > 1 and (term := next(filter(_TERM.fullmatch, steps), None)):
        raise InputError(f"{column} has the step {term!r}, but {_JOINS}")
    spelt = []
    for step in steps:
        spelt.append(_spelling(step, column, x_dtype, added_dtype))
        x_dtype = formula_of(spelt[-1], x_dtype, added_dtype).dtype
    return "+".join(step for step in spelt if step != "x")


def mistaken_sum(text: str, column: str) -> str:
    """Why canonical steps seem to use `+` for a sum, or nothing. A step without `x` discards the product."""
    steps = text.split("+")
    for step in steps if len(steps) > 1 else ():
        if step.partition("(")[0] not in STEPS and not _READS_X.search(step):
            return f"the step {step!r} of {column} does not use x: {_JOINS}"
    return ""


@functools.lru_cache(maxsize=1024)
def formula_of(text: str, x_dtype: str, added_dtype: str, prefix: str = "") -> Node:
    """The formula of canonical steps. Names start with `prefix`, and end in 2 the second time."""
    x = element(x_dtype)
    uses: Counter[str] = Counter()
    for step in filter(None, text.split("+")):
        name, _, typed = step.removesuffix(")").partition("(")
        if name in TENSOR_STEPS:
            uses[name] += 1
            label = f"{prefix}{{}}{uses[name] if uses[name] > 1 else ''}"
            x = _with_tensor(x, name, typed or _default_dtype(name, added_dtype), label)
        elif name == RMS_NORM:
            x = converted(x, FLOAT, name)
            x = apply("mul", x, row_factor(x))
        elif name == FINISH_NORM:
            x = apply("mul", x, row_factor())
        elif name not in NEXT_STEPS:
            x = _activated(x, name) if name in ACTIVATIONS else notation.parse(step, x)
    return x


def _spelling(step: str, column: str, x_dtype: str, added_dtype: str) -> str:
    if step.lower() in STEPS:
        return step.lower()
    if typed := _TYPED.fullmatch(step.lower()):
        name, dtype = typed[1], notation.tensor_dtype(typed[2])
        return name if dtype == _default_dtype(name, added_dtype) else f"{name}({dtype})"
    if "(" not in step and step != "x":
        what = "an epilogue step" if column == "epilogue" else f"a step of {column}"
        known = ELEMENTWISE_STEPS + {"a_prologue": (RMS_NORM,), "epilogue": SPLIT_NORM_STEPS}.get(column, ())
        raise InputError(f"{what} must be one of {', '.join(known)}, or a formula, not {step!r}")
    text = notation.written(notation.parse(step, element(x_dtype)))
    return text if "(" in text or text == "x" else f"max({text},{text})"  # a bare number is no step


def _default_dtype(step: str, added_dtype: str) -> str:
    return FLOAT if step.endswith("scale") else added_dtype


def _with_tensor(x: Node, step: str, dtype: str, label: str) -> Node:
    kind, op = TENSOR_STEPS[step]
    if step != "addend":
        return apply(op, x, read(Tensor(label.format(step), kind, dtype)))
    alpha, beta = label.format("alpha"), label.format("beta")
    addend = read(Tensor(label.format(step), kind, dtype, factor=beta))
    return apply(op, number(alpha), x, apply("mul", number(beta), addend))


def _activated(x: Node, step: str) -> Node:
    match step:
        case "relu":
            return apply("max", x, 0)
        case "gelu":
            half = apply("mul", x, 0.5)
            return apply("fma", half, apply("erf", apply("mul", x, math.sqrt(0.5))), half)
        case "gelu_tanh":
            square = apply("mul", apply("float32", x), x)
            slope = apply("fma", square, _GELU_SLOPE * _GELU_CUBIC, _GELU_SLOPE)
            return apply("mul", x, apply("sigmoid", apply("mul", x, slope)))
        case "silu":
            return apply("mul", x, apply("sigmoid", x))
        case "clamped_swiglu":
            x = converted(x, FLOAT, step)
            gate, up = (apply("min", half_of(x, up), _GATE_LIMIT) for up in (False, True))
            gated = apply("mul", gate, apply("sigmoid", apply("mul", gate, _GATE_SLOPE)))
            return apply("mul", gated, apply("add", apply("max", up, -_GATE_LIMIT), 1))
    return apply("mul", _activated(half_of(x, up=False), "silu"), half_of(x, up=True))
