"""Runs any workload in the emulator, with its tensors at awkward strides, against the NumPy reference."""

from dataclasses import dataclass, field

import numpy as np

from tests.emulator.driver import allocate, poison
from tests.support import reference
from tuner.compiler.codegen import generate
from tuner.hardware import H100
from tuner.rules.families import family_of
from tuner.rules.mma.decisions import Decisions
from tuner.runtime.values import float_bits
from tuner.workload import CHAINED, DTYPE_BITS, B, Role, is_integer, packing
from tuner.workload.operand import A_RMS

SMALL = Decisions(warps_m=2, warps_n=2, warp_m=16, warp_n=16, k_steps=2, stages=3)


def source_of(gemm, decisions=SMALL, gpu=H100):
    schedule = decisions.schedule
    return generate(family_of(schedule).program(gemm, schedule, gpu), gpu.arch)


@dataclass
class Data:
    """Logical values, as the reference takes them. An axis of one is passed with a stride of 0."""

    a: np.ndarray
    b: np.ndarray
    extras: dict = field(default_factory=dict)
    numbers: dict = field(default_factory=dict)
    written: dict = field(default_factory=dict)


def whole_numbers(gemm, seed=0):
    """Small enough that every sum is exact in any order."""
    random = np.random.default_rng(seed)

    def drawn(dtype, *shape):
        if not is_integer(dtype) and dtype != packing.FLOAT4:
            return random.integers(-3, 4, shape).astype(np.float64)
        low = -packing.stored_offset(dtype)
        return random.integers(low, low + 2 ** DTYPE_BITS[dtype], shape)

    def batch(operand):
        return (operand.batch,) * (operand.batch > 1 or operand.is_per_expert)

    a = drawn(gemm.dtype, *batch(gemm.a), gemm.m, gemm.k)
    data = Data(a, drawn(gemm.b_dtype, *batch(gemm.b), gemm.k, gemm.part_sizes[0]))
    if gemm.symmetric:
        data.b = a.swapaxes(-1, -2)  # a view, so that it follows what is done to A
    for extra in gemm.read_extras:
        shape = (*batch(extra), extra.rows, extra.columns)
        if extra.name == CHAINED:
            shape = *batch(extra), gemm.width, gemm.chain
        data.extras[extra.name] = drawn(
            gemm.b_dtype if extra.name.endswith(packing.ZEROS) else extra.dtype, *shape
        )
    data.numbers = dict(zip(gemm.numbers, (-2.0, 0.5, 3.0, 0.25), strict=False))
    return data


class Placed:
    """A tensor among poison, with `padding` elements after each row and each matrix."""

    def __init__(self, values, dtype, padding=0, *, transposed=False, misaligned=False):
        values = np.asarray(values).reshape(-1, *np.shape(values)[-2:])
        values = values.swapaxes(1, 2) if transposed else values
        (batch, rows, columns), kind = values.shape, reference.TYPES[dtype]
        size = rows * (columns + padding)
        self.memory = poison(allocate((batch, size + padding), kind, misaligned * kind.itemsize))
        self.view = self.memory[:, :size].reshape(batch, rows, -1)[..., :columns]
        self.view[...] = values
        self.address, self.pitch = self.memory.ctypes.data, columns + padding
        self.batch_stride = (size + padding) * (batch > 1)
        steps = self.pitch * (rows > 1), int(columns > 1)
        self.strides = steps[::-1] if transposed else steps


def placed_packed(values, dtype, **options):
    """Quantised weights, whose strides count weights."""
    matrices = np.reshape(values, (-1, *np.shape(values)[-2:]))
    placed = Placed([reference.packed(each, dtype) for each in matrices], "uint8", **options)
    placed.pitch *= 8 // DTYPE_BITS[dtype]
    placed.batch_stride *= 8 // DTYPE_BITS[dtype]
    placed.strides = placed.pitch, 1
    return placed


def run(emulator, gemm, source, data, *, padding=16, misaligned=False, in_place=None, dense=False):
    """Gives the output. `in_place` names the matrix among the extras that it overwrites.

    With `dense`, the formulas' tensors lie as A does. Any further outputs are left in `data.written`.
    """
    options = {"padding": padding, "misaligned": misaligned}
    a = Placed(data.a, gemm.dtype, transposed=gemm.a_layout == "km", **options)
    if gemm.is_quantised:
        b = placed_packed(data.b, gemm.b_dtype, **options)
    else:
        b = Placed(data.b, gemm.b_dtype, transposed=gemm.b_layout == "nk", **options)
    c = _unwritten(gemm.c, options)
    others = {each.name: _unwritten(each, options) for each in gemm.extras if each.role is Role.OUTPUT}
    extras = {extra.name: _extra(gemm, extra, data, padding, dense) for extra in gemm.read_extras}
    if in_place:
        c.view[...], extras[in_place] = data.extras[in_place], c
    values = {"m": gemm.m, "n": gemm.n, "k": gemm.k, "batch": gemm.batch}
    for name, matrix in zip("abc", (a, b, c), strict=True):
        values |= {
            name: matrix.address,
            f"{name}_pitch": matrix.pitch,
            f"{name}_batch_stride": matrix.batch_stride,
        }
    for name, extra in (extras | others).items():
        numbers = (0, 1, 1, 1) if extra is None else (extra.address, *extra.strides, extra.batch_stride)
        parts = ("address", "row_stride", "column_stride", "batch_stride")
        values |= {f"{name}.{part}": number for part, number in zip(parts, numbers, strict=True)}
    values |= {f"{name}.bits": float_bits(number) for name, number in data.numbers.items()}
    inputs = [each.memory for each in (a, b, *extras.values()) if each not in (None, c)]
    placed = {B: b, **extras}
    weights = [placed[each.name].memory for each in gemm.operands if each.is_weight and gemm.constant_b]
    further = [each.memory for each in others.values()]
    emulator.run_call(source, values, inputs, c.memory, constants=weights, further=further)
    data.written = {name: _taken(each)[0] for name, each in others.items()}
    return _taken(c) if gemm.batch > 1 else _taken(c)[0]


def _unwritten(operand, options):
    placed = Placed(np.zeros((operand.batch, operand.rows, operand.columns)), operand.dtype, **options)
    poison(placed.memory)
    return placed


def _taken(placed):
    output = placed.view.copy()
    poison(placed.view)
    assert (placed.memory.view(np.uint8) == 0xFF).all(), "an output's padding changed"
    return output


def _extra(gemm, extra, data, padding, dense):
    """A formula's tensor is stored transposed, so that neither of its strides is 1. None has no memory."""
    if (values := data.extras[extra.name]) is None:
        return None
    if extra.name == CHAINED and gemm.is_quantised:
        return placed_packed(values, extra.dtype, padding=padding)
    if extra.name == CHAINED:
        return Placed(values.swapaxes(-1, -2) if gemm.b_layout == "nk" else values, extra.dtype, padding)
    if extra.part_of == B:
        return Placed(values, extra.dtype, 2 * padding)
    if extra.name.endswith((packing.SCALES, packing.ZEROS)):
        return Placed(values, extra.dtype, extra.padding)
    if dense or extra.name == A_RMS:
        return Placed(values, extra.dtype, padding)
    return Placed(values, extra.dtype, 3, transposed=True, misaligned=True)


def check(emulator, gemm, decisions=SMALL, data=None, *, tolerance=0, **options):
    """`tolerance` is relative, and absolute near zero. It is for inexact functions alone."""
    data = data or whole_numbers(gemm)
    found = run(emulator, gemm, source_of(gemm, decisions), data, **options).astype(np.float64)
    expected = reference.result(gemm, data.a, data.b, data.extras, data.numbers).astype(np.float64)
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), rtol=tolerance, atol=tolerance)
    return found
