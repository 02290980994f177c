"""The quantiser's arithmetic, which `tuner/workload/scaling.py` defines.

An IEEE division takes about ten instructions and a branch. A product with the reciprocal takes one, but
changes a byte in a thousand. One correction by the remainder gives the division's scales and bytes, for
all pairs of 16-bit floats and any reciprocal within two last places. A test goes through them.
"""

import functools
import math
from collections.abc import Sequence

from tuner.intrinsics.elementwise import float_constant, float_op
from tuner.intrinsics.emit import T, Value, assign, register, u32
from tuner.intrinsics.inline import pure
from tuner.intrinsics.types import PTX_TYPES
from tuner.rules.wgmma.rounding import packed, widened
from tuner.workload import FORMATS
from tuner.workload.formula import FLOAT
from tuner.workload.scaling import QUANTISED_A_DTYPE

_LARGEST = FORMATS[QUANTISED_A_DTYPE].largest


def larger(left: Value, right: Value) -> Value:
    """Passes over a NaN."""
    return _call("fmaxf", left, right)


def largest_magnitude(words: Sequence[Value], dtype: str, least: float) -> Value:
    """Of pairs of 16-bit floats, in a register. Compared as pairs, they need not be held widened as well."""
    form = f"{PTX_TYPES[dtype]}x2"
    text = f"{{ .reg .b32 size; abs.{form} size, %1; max.{form} %0, %0, size; }}"
    pair = register("pair", 0, "uint32")
    for word in words:
        assign(pair, pure(text, "+r r", pair, word, returns="uint32"))
    return register("largest", functools.reduce(larger, _halves([pair], dtype), float_constant(least)), FLOAT)


def scale_for(magnitude: Value) -> Value:
    magnitude = register("magnitude", magnitude, FLOAT)
    quotient = _quotient(magnitude, float_constant(_LARGEST), float_constant(1 / _LARGEST))
    return register(
        "scale", _call("fminf", quotient, float_constant(math.inf)), FLOAT
    )  # infinity's remainder is NaN


def quantised(words: Sequence[Value], dtype: str, scale: Value) -> list[Value]:
    """Turns words of two 16-bit floats into words of four float8."""
    reciprocal = register(
        "reciprocal", pure("rcp.approx.ftz.f32 %0, %1;", "=f f", scale, returns=FLOAT), FLOAT
    )
    # Under an infinite scale, a finite element becomes zero, and so must have a finite remainder.
    divisor = register("divisor", _call("fminf", scale, float_constant(FORMATS[FLOAT].largest)), FLOAT)
    pairs = packed([_quotient(x, divisor, reciprocal) for x in _halves(words, dtype)], QUANTISED_A_DTYPE)
    return [u32(low) | u32(high) << u32(16) for low, high in zip(pairs[::2], pairs[1::2], strict=True)]


def _halves(words: Sequence[Value], dtype: str) -> list[Value]:
    return [widened(word, dtype, half) for word in words for half in range(2)]


def _quotient(dividend: Value, divisor: Value, reciprocal: Value) -> Value:
    """The excess is taken away, since adding a remainder would turn −0 into 0."""
    estimate = register("estimate", float_op("mul", dividend, reciprocal), FLOAT)
    excess = float_op("fma", estimate, divisor, dividend * T.float32(-1))
    return float_op("fma", excess, reciprocal * T.float32(-1), estimate)


def _call(function: str, *operands: Value) -> Value:
    return T.call_pure_extern(FLOAT, function, *operands)
