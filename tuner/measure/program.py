"""A formula as the steps that `evaluate` of reference.cu carries an interval through."""

from collections.abc import Mapping
from typing import NamedTuple

from tuner.measure.data import numbers
from tuner.measure.harness import OPS
from tuner.measure.tolerance import operation_bound
from tuner.workload import Gemm, Operand
from tuner.workload.accuracy import Bound
from tuner.workload.formula import FLOAT, INTEGER, MEAN_SQUARE, Node


class Matrix(NamedTuple):
    """A matrix of intervals, with their ends at two addresses. Those are the same if it is exact."""

    low: int
    high: int
    dtype: str
    batch_stride: int
    row_stride: int
    column_stride: int


class Step(NamedTuple):
    op: int
    dtype: str
    arguments: tuple[int, ...]
    bound: Bound
    constant: float
    tensor: Matrix
    stride: int
    shift: int


NO_MATRIX = Matrix(0, 0, FLOAT, 0, 0, 0)


def dense(address: int, dtype: str, rows: int, columns: int, transposed: bool = False) -> Matrix:
    """An exact dense matrix. `rows` and `columns` are as it is stored."""
    strides = (1, columns) if transposed else (columns, 1)
    return Matrix(address, address, dtype, rows * columns, *strides)


def program(
    gemm: Gemm,
    root: Node,
    addresses: Mapping[str, int],
    approximate: bool,
    operand: Matrix | None = None,
    means: Matrix = NO_MATRIX,
) -> tuple[Step, ...]:
    """A formula's steps. `x` is the element of `operand`, or else the sum. `means` has its mean squares."""
    places, given = {node: place for place, node in enumerate(root.nodes)}, numbers(gemm)
    tensors = {extra.name: _broadcast(extra, addresses.get(extra.name, 0)) for extra in gemm.extras}
    steps = []
    for node in root.nodes:
        op, constant, tensor, args = node.op, 0.0, NO_MATRIX, node.args
        if op in ("constant", "number"):
            op, constant = "constant", float(node.value if op == "constant" else given[node.text])
        elif node.tensor is not None:
            tensor = tensors[node.tensor.name]
        elif op == MEAN_SQUARE:
            op, tensor, args = "read", means, ()
        elif op == "x" and operand is not None:
            op, tensor = "read", operand
        arguments = (*(places[argument] for argument in args), -1, -1, -1)[:3]
        bound = operation_bound(gemm, node.op, approximate and bool(root.args))
        dtype, place = FLOAT if node.dtype == FLOAT else INTEGER, (1, node.up * gemm.width)
        if gemm.interleaved_gate and (node.tensor is None or node.tensor.gated):
            place = 2, int(node.up)
        steps.append(
            Step(OPS.index(op), dtype, arguments, Bound(*map(float, bound)), constant, tensor, *place)
        )
    return tuple(steps)


def _broadcast(extra: Operand, address: int) -> Matrix:
    strides = extra.batch_stride, (extra.rows > 1) * extra.pitch, int(extra.columns > 1)
    return Matrix(address, address, extra.dtype, *strides)
