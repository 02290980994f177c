"""An element-wise function, as a shape-free tree. Prologues and epilogues both become one."""

import functools
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.errors import InputError
from tuner.workload.dtypes import is_integer

FLOAT, INTEGER, BOOLEAN = "float32", "int32", "bool"
FLOAT_OVERFLOW = 2.0**128 - 2.0**103  # the least that float32 rounds to infinity
TENSOR_DTYPES = ("float16", "bfloat16", "float32", "int8", "uint8", "int32")
# How a tensor is indexed at element (i, j): by neither, by i, by j, or by both.
TENSOR_KINDS = ("scalar", "row", "column", "matrix")
MEAN_SQUARE = "mean_square"


class Signature(NamedTuple):
    arity: int
    takes: str  # empty for either kind of number: integers stay so, unless one argument is a float
    gives: str = ""  # empty for what it takes


# Floating-point operations round to float32 once, to nearest, unless `accuracy` gives them a bound. Integers
# wrap. `min` and `max` pass a NaN on, and `round` sends ties to even.
OPERATIONS = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), Signature(2, "")),
    **dict.fromkeys(("neg", "abs"), Signature(1, "")),
    **dict.fromkeys(("div", "pow"), Signature(2, FLOAT)),
    "fma": Signature(3, FLOAT),
    **dict.fromkeys(("exp", "log", "sqrt", "rsqrt", "sin", "cos"), Signature(1, FLOAT)),
    **dict.fromkeys(("tanh", "erf", "sigmoid", "floor", "ceil", "round", "trunc"), Signature(1, FLOAT)),
    **dict.fromkeys(("lt", "le", "eq", "ne"), Signature(2, "", BOOLEAN)),
    **dict.fromkeys(("both", "either"), Signature(2, BOOLEAN)),
    "invert": Signature(1, BOOLEAN),
    "select": Signature(3, ""),  # a condition, and then the two values
    "float32": Signature(1, INTEGER, FLOAT),
    "int32": Signature(1, FLOAT, INTEGER),  # towards zero, saturating
    **dict.fromkeys(("float16", "bfloat16"), Signature(1, FLOAT)),  # rounded to that type and back
    **dict.fromkeys(("int8", "uint8"), Signature(1, INTEGER)),  # wrapped to that type and back
}


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    dtype: str
    gated: bool = False  # read before `swiglu`, so that it spans the gate's columns and then the up's
    factor: str = ""  # a number. Where that is zero, the tensor must not be read, and counts as zeros

    @property
    def by_row(self) -> bool:
        return self.kind in ("row", "matrix")

    @property
    def by_column(self) -> bool:
        return self.kind in ("column", "matrix")


@dataclass(frozen=True)
class Node:
    """One of `OPERATIONS`, the `MEAN_SQUARE` of its argument along the row, or a leaf.

    The leaves are `x`, the element itself; a `constant`; a `number`, which is a float32 that each call gives;
    and a `read` of a tensor, widened to `dtype`.
    """

    op: str
    dtype: str
    args: tuple["Node", ...] = ()
    text: str = ""  # a constant's digits, or a number's name
    tensor: Tensor | None = None
    up: bool = False  # `x` or the tensor is taken N/2 columns further on

    @property
    def value(self) -> float:
        """A constant's value."""
        return float(self.text) if self.dtype == FLOAT else int(self.text)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.text, self.tensor, self.up))

    @functools.cached_property
    def has_x(self) -> bool:
        return any(node.op == "x" for node in self.nodes)

    @functools.cached_property
    def nodes(self) -> tuple["Node", ...]:
        """The distinct nodes of the tree, each after its arguments. The last is this one."""
        return (*dict.fromkeys(node for argument in self.args for node in argument.nodes), self)

    @property
    def leaves(self) -> tuple["Node", ...]:
        """The leaves whose values a kernel supplies."""
        return tuple(node for node in self.nodes if node.op in ("x", "number", "read"))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(node.tensor for node in self.nodes if node.tensor is not None))

    @property
    def mean_square(self) -> "Node":
        """The `MEAN_SQUARE` of a formula that has one."""
        return next(node for node in self.nodes if node.op == MEAN_SQUARE)

    @property
    def numbers(self) -> tuple[str, ...]:
        return tuple(node.text for node in self.nodes if node.op == "number")


def element(dtype: str) -> Node:
    return Node("x", dtype)


def mean_square(*row: Node) -> Node:
    return Node(MEAN_SQUARE, FLOAT, row)


def constant(value: float) -> Node:
    if isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise InputError(f"the constant {value} does not fit in int32")
        return Node("constant", INTEGER, text=str(value))
    try:
        (nearest,) = struct.unpack("<f", struct.pack("<f", value))
    except OverflowError:
        raise InputError(f"the constant {value} does not fit in float32") from None
    return Node("constant", FLOAT, text=repr(nearest))


def number(name: str) -> Node:
    return Node("number", FLOAT, text=name)


def read(tensor: Tensor) -> Node:
    return Node("read", INTEGER if is_integer(tensor.dtype) else FLOAT, tensor=tensor)


def apply(op: str, *operands: Node | float) -> Node:
    """The node for an operation. Integers turn into floats where needed, and nothing else is converted."""
    arity, takes, gives = OPERATIONS[op]
    if len(operands) != arity:
        raise InputError(f"{op} takes {arity} argument{'s' * (arity > 1)}, not {len(operands)}")
    nodes = [operand if isinstance(operand, Node) else constant(operand) for operand in operands]
    if op == nodes[0].dtype:
        return nodes[0]
    conditions = [converted(nodes.pop(0), BOOLEAN, op)] if op == "select" else []
    takes = takes or (FLOAT if any(node.dtype == FLOAT for node in nodes) else INTEGER)
    return Node(op, gives or takes, (*conditions, *(converted(node, takes, op) for node in nodes)))


def converted(node: Node, dtype: str, user: str) -> Node:
    if node.dtype == dtype:
        return node
    if (node.dtype, dtype) != (INTEGER, FLOAT):
        raise InputError(f"{user} needs {dtype}, and is given {node.dtype}")
    return constant(float(node.value)) if node.op == "constant" else Node("float32", FLOAT, (node,))


def half_of(root: Node, up: bool) -> Node:
    """The same function of the gate's columns, or of the up's."""
    moved: dict[Node, Node] = {}
    for node in root.nodes:
        if node.tensor is not None and node.tensor.by_column:
            moved[node] = replace(node, tensor=replace(node.tensor, gated=True), up=up)
        else:
            args = tuple(moved[argument] for argument in node.args)
            moved[node] = replace(node, args=args, up=up and node.op == "x")
    return moved[root]


def taken_as_x(root: Node, part: Node) -> Node:
    """The rest of a formula, as a function of the value of one of its nodes."""
    moved: dict[Node, Node] = {}
    for node in root.nodes:
        args = tuple(moved[argument] for argument in node.args)
        moved[node] = element(part.dtype) if node == part else replace(node, args=args)
    return moved[root]
