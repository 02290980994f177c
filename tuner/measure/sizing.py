"""Chooses the sizes of a formula's inputs, so that a check sees all of it at work.

Curves must bend, clamps must bite, an added tensor must show, an 8-bit result must saturate now and then, and
float16 must not overflow. A size is a rough root mean square.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tuner.workload import FORMATS
from tuner.workload.formula import Node, Tensor

X = ""  # the name of `x` among those of the tensors
# A size at which some elements saturate, and most do not.
SATURATING = {name: 2.0 ** int(math.log2(row.largest + 1)) for name, row in FORMATS.items() if row.bits == 8}
FLOAT16_SIZES = (2.0**-4, 2.0**10)

_CURVED, _CURVED_SIZE = ("exp", "sigmoid", "tanh", "erf", "sin", "cos"), 1.5
_STEPPED, _STEPPED_SIZE = ("floor", "ceil", "round", "trunc", "int32"), 8.0
_THRESHOLDS = ("min", "max", "lt", "le")
_JOINING = ("add", "sub", "fma", "select", "eq", "ne", *_THRESHOLDS)
_NEEDING_POSITIVE = {"log": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "div": 1}  # which argument
_KEEPING_POSITIVE = ("add", "mul", "fma", "div", "float32", "float16", "bfloat16")
_TENSOR_SIZES = {"float16": (2.0**-10, 2.0**10), "int8": (1, 64), "uint8": (1, 128), "int32": (1, 2.0**28)}
_ANY_SIZE = (2.0**-60, 2.0**60)
# What it costs to miss a size by a factor of two. A curve's cost is 1.
_RESULT_COST, _X_COST, _FACTOR_COST = 16.0, 0.02, 0.001


class Choice(NamedTuple):
    """The size that something has if nothing speaks against it, and those that it can have."""

    natural: float
    least: float
    most: float


class Sizes(NamedTuple):
    of: dict[str, float]  # `X` and each tensor
    result: float
    positive: frozenset[str]  # the factors, and what a root, a logarithm or a division takes


@functools.lru_cache(maxsize=256)
def fit(root: Node, x: Choice, result_dtype: str) -> Sizes:
    """Searches one size at a time: first for the curves, then from the last factor back for the result."""
    factors = _factors(root)
    choices = {tensor.name: Choice(1.0, *_TENSOR_SIZES.get(tensor.dtype, _ANY_SIZE)) for tensor in factors}
    choices[X] = x
    chosen = {name: choice.natural for name, choice in choices.items()}

    def cost(sizes: dict[str, float], dtype: str) -> float:
        moved = (
            (_X_COST if name == X else _FACTOR_COST) * _miss(size, choices[name].natural)
            for name, size in sizes.items()
        )
        return sum(moved) + sum(_costs(root, _propagate(root, dict(sizes)), dtype))

    names = [tensor.name for tensor in factors]
    for order, dtype in ((names, ""), (names[::-1], result_dtype)):
        for name in (*order, X):
            natural, least, most = choices[name]
            options = natural, *(2.0**power for power in range(-40, 41) if least <= 2.0**power <= most)
            chosen[name] = min((cost(chosen | {name: size}, dtype), size) for size in options)[1]
    result = _propagate(root, chosen)[root]
    return Sizes(chosen, result, frozenset((*names, *_needing_positive(root))))


def _factors(root: Node) -> tuple[Tensor, ...]:
    """The tensors that something made of `x` is multiplied or divided by."""
    pairs = (node.args[:2] for node in root.nodes if node.op in ("mul", "div", "fma"))
    fixed = (side for pair in pairs if any(each.has_x for each in pair) for side in pair if not side.has_x)
    return tuple(dict.fromkeys(tensor for side in fixed for tensor in side.tensors))


def _needing_positive(root: Node) -> Iterator[str]:
    reached = {node.args[_NEEDING_POSITIVE[node.op]] for node in root.nodes if node.op in _NEEDING_POSITIVE}
    for node in reversed(root.nodes):
        is_square = node.op == "mul" and node.args[0] == node.args[1]
        if node in reached and node.op in _KEEPING_POSITIVE and not is_square:
            reached.update(node.args)
        elif node in reached and node.op in ("x", "read"):
            yield node.tensor.name if node.tensor else X


def _propagate(root: Node, named: dict[str, float]) -> dict[Node, float]:
    """Each node's size. A tensor that `named` lacks is added to it: half of what it joins, or else 1."""
    sizes: dict[Node, float] = {}

    def settle(*nodes: Node) -> None:
        for each in (below for node in nodes for below in node.nodes):
            if each not in sizes:
                size = _size(each, [sizes[argument] for argument in each.args], named)
                sizes[each] = min(max(size, _ANY_SIZE[0]), _ANY_SIZE[1])

    for node in (each for each in root.nodes if each.has_x):
        for joiner in node.args[2:] if node.op == "fma" else node.args:
            if node.op in _JOINING and joiner.tensors and not joiner.has_x:
                beside = max(sizes[argument] for argument in node.args if argument.has_x)
                least, most = _TENSOR_SIZES.get(joiner.tensors[0].dtype, _ANY_SIZE)
                if node.op == "fma":
                    settle(node.args[0], node.args[1])
                    beside = sizes[node.args[0]] * sizes[node.args[1]]
                named.setdefault(joiner.tensors[0].name, min(max(beside / 2, least), most))
        settle(node)
    settle(root)
    return sizes


def _size(node: Node, args: list[float], named: dict[str, float]) -> float:
    match node.op:
        case "x" | "read":
            return named.setdefault(node.tensor.name if node.tensor else X, 1.0)
        case "constant":
            return abs(node.value) if math.isfinite(node.value) else 0.0
        case "add" | "sub":
            return math.hypot(*args)
        case "mul" | "fma":
            return math.hypot(args[0] * args[1], *args[2:])
        case "div":
            return args[0] / args[1]
        case "min" | "max" | "select":
            values = list(zip(node.args, args, strict=True))[-2:]
            return max((value.has_x, size) for value, size in values)[1]
        case "sqrt" | "rsqrt":
            return args[0] ** (0.5 if node.op == "sqrt" else -0.5)
        case "mean_square":
            return args[0] ** 2 if args else 1.0
        case "pow":
            return args[0] ** min(args[1], 8)
        case "exp":
            return math.exp(min(2 * args[0], 40))
        case "tanh" | "erf" | "sin":
            return min(args[0], 1.0)
        case "neg" | "abs" | "float32" | "float16" | "bfloat16":
            return args[0]
    return args[0] if node.op in _STEPPED else 1.0


def _costs(root: Node, sizes: dict[Node, float], result_dtype: str) -> Iterator[float]:
    for node in (each for each in root.nodes if each.has_x):
        size = max((sizes[argument] for argument in node.args if argument.has_x), default=1.0)
        if node.op in _CURVED:
            yield _miss(size, _CURVED_SIZE)
        elif node.op in _STEPPED:
            yield _miss(size, _STEPPED_SIZE, 2.0**20)
        elif node.op == "float16":
            yield _miss(size, *FLOAT16_SIZES)
        elif node.op in _THRESHOLDS:
            limits = (abs(argument.value) for argument in node.args if argument.op == "constant")
            yield from (_miss(size, limit) for limit in limits if 2.0**-10 < limit < math.inf)
    if result_dtype in SATURATING:
        yield _RESULT_COST * _miss(sizes[root], SATURATING[result_dtype])
    elif result_dtype == "float16":
        yield _RESULT_COST * _miss(sizes[root], *FLOAT16_SIZES)
    elif result_dtype == "int32":
        yield _RESULT_COST * _miss(sizes[root], 2.0**6, 2.0**30)


def _miss(size: float, least: float, most: float | None = None) -> float:
    """The square of the octaves by which `size` lies outside the range."""
    return math.log2(size / min(max(size, least), most or least)) ** 2
