"""The test data that operands are filled with."""

import functools
import math
from dataclasses import dataclass, replace
from enum import Enum

from tuner.measure.sizing import FLOAT16_SIZES, SATURATING, Choice, Sizes, X, fit
from tuner.workload import CHAINED, FLOAT8, HALVES, A, B, C, Gemm, Operand, Role, packing, routing, scaling
from tuner.workload.dtypes import byte_width, is_integer, whole_range
from tuner.workload.operand import A_RMS, RMS_GROUP, chained_name

_NUMBERS = (0.75, -1.5, 1.25, -0.625)
# Up to here the output type holds every whole number, so that rounding cannot hide a lost term.
_WHOLE_NUMBERS = {"bfloat16": 256, "float16": 2048, "float32": 2048}
_LARGEST_POSITIVE_SUM = 2**14  # far under float16's 65,504
# The deviation of an exact sum, in units. Eight of them fit the accumulator, and four a 16-bit output.
# Those for a float32 output do not fit 16 bits.
_ACCUMULATOR_DEVIATION = {"float16": 2**8, **dict.fromkeys(FLOAT8, 2**10)}
_OUTPUT_DEVIATION, _NARROW_DEVIATION, _QUANTISED_DEVIATION = {"float16": 2**9, "float32": 2**12}, 2**6, 2**18
_THINNED_TERMS = {"float32": 1024, "float16": 128}  # by the accumulator
_THINNED_FLOAT8_TERMS = 16
_FLOAT4_VARIANCE = 137 / 16
_FLOAT8_DIVISOR = 7  # 448 over a power of two, so the quantiser keeps such numbers exactly
_UNSIGNED_TERMS = 16  # with many, all sums would be alike, and could all saturate
_TF32_NOISE = 2.0**-13  # rounding takes it off a whole number again, and truncation does not
_FLOAT8_SIZES = (2.0**-4, 2.0**7)
_LARGEST_SUM, _LARGEST_FLOAT8_SUM = 2.0**22, 2.0**15
_FINE = 2**19  # steps to half a factor's size


class Data(Enum):
    EXACT = "whole numbers"
    SIGNED = "normal data"
    POSITIVE = "positive data"  # every truncation then errs the same way


@dataclass(frozen=True)
class Integers:
    low: int
    high: int
    density: float = 1.0  # the others are zero
    unit: float = 1.0  # multiplies each
    noise: float = 0.0  # relative
    run: int = 0  # so many in a row share a random factor of a half, 1 or 2

    def moment(self, order: int) -> float:
        whole = range(self.low, self.high + 1)
        return self.density * sum((value * self.unit) ** order for value in whole) / len(whole)


@dataclass(frozen=True)
class Normal:
    scale: float
    positive: bool
    run: int = 0  # as for `Integers`


Source = Integers | Normal


@dataclass(frozen=True)
class Input:
    """The test data of one operand."""

    name: str
    dtype: str  # as `Harness.fill` takes it
    bytes: int
    source: Source

    @property
    def count(self) -> int:
        return self.bytes // byte_width(self.dtype)


def numbers(gemm: Gemm) -> dict[str, float]:
    """The alpha and beta of every check and timing."""
    return {name: _NUMBERS[index % len(_NUMBERS)] for index, name in enumerate(gemm.numbers)}


def is_bare_product(gemm: Gemm) -> bool:
    """Whether it only multiplies 16-bit floats in float32, or int8 in int32, in any layout and batch."""
    is_bare = not (gemm.a_prologue or gemm.b_prologue or gemm.epilogue or gemm.joined.extras)
    if not is_bare or gemm.b_dtype != gemm.dtype:
        return False
    if gemm.dtype in HALVES:
        return gemm.compute_dtype == "float32" and gemm.out_dtype in _WHOLE_NUMBERS
    return (gemm.dtype, gemm.out_dtype) == ("int8", "int32")


def is_exact(gemm: Gemm, data: Data) -> bool:
    """Whether a sum of floats is the same in any order."""
    overfills = gemm.is_quantised and gemm.compute_dtype == "float16"
    return data is Data.EXACT and not (gemm.a_prologue or gemm.b_prologue or overfills)


def is_one_sided(gemm: Gemm, data: Data) -> bool:
    """Whether all terms of a sum of floats are positive. Otherwise their signs are random."""
    return data is Data.POSITIVE and not (gemm.a_prologue or gemm.b_prologue or gemm.is_quantised)


def thinned_terms(gemm: Gemm, data: Data) -> int:
    """The number of nonzero terms in a sum. Where whole numbers cannot make it exact, few keep it close."""
    if data is not Data.EXACT or is_exact(gemm, data) or (gemm.a_prologue and gemm.is_quantised):
        return gemm.k
    return min(gemm.k, _THINNED_FLOAT8_TERMS if gemm.quantise_a else _THINNED_TERMS[gemm.compute_dtype])


def operand_dtype(gemm: Gemm, operand: Operand) -> str:
    """An operand's type for the harness: tf32 for a float32 that will be rounded, bytes if it is packed."""
    if operand.name in (B, CHAINED) and gemm.is_quantised:
        return "uint8"
    return "tf32" if gemm.compute_dtype == "tf32" and operand.role is Role.FACTOR else operand.dtype


@functools.lru_cache(maxsize=64)
def inputs(gemm: Gemm, data: Data) -> tuple[Input, ...]:
    """The data of each operand but outputs and indices, in the table's order. Timings use `Data.SIGNED`."""
    sources = _of_an_expert_layer(gemm, data) if gemm.is_expert_layer else _sources(gemm, data)
    read = (each for each in gemm.operands if each.role not in (Role.OUTPUT, Role.INDEX))
    return tuple(
        Input(each.name, operand_dtype(gemm, each), each.bytes, sources[each.part_of or each.name])
        for each in read
    )


def _of_an_expert_layer(gemm: Gemm, data: Data) -> dict[str, Source]:
    first, second = gemm.links
    own, later = _sources(first, data), _sources(second, Data.SIGNED)
    # The second's data is sized for an A of its own. Its weights make up for the size of the one it gets.
    scales = (name for name in (packing.SCALES, scaling.B_SCALES, "col_scale") if name in later)
    if name := next(scales, None if gemm.b_dtype in FLOAT8 else B):
        later[name] = _times(later[name], _size_of(later[A]) / _size_of(own[C]))
    chained = {chained_name(name): source for name, source in later.items()}
    return own | chained | {routing.WEIGHTS: _factor(gemm.m / gemm.pairs)}


def _size_of(source: Source) -> float:
    return source.scale if isinstance(source, Normal) else math.sqrt(source.moment(2))


def _times(source: Source, ratio: float) -> Source:
    if isinstance(source, Normal):
        return replace(source, scale=source.scale * ratio)
    return replace(source, unit=source.unit * ratio)


def _sources(gemm: Gemm, data: Data) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    if is_bare_product(gemm):
        sources[A] = sources[B] = distribution(gemm, data)
    elif is_integer(gemm.dtype):
        sources[A], sources[B] = _integer_operands(gemm, data, sources)
    elif gemm.a_prologue and gemm.is_quantised:
        sources[A], sources[B] = _a_norm_and_weights(gemm, data, sources)
    elif gemm.a_prologue or gemm.b_prologue or gemm.is_quantised:
        sources[A], sources[B] = _operands_through_registers(gemm, data, sources)
    elif gemm.quantise_a:
        sources[A], sources[B] = _operands_to_quantise(gemm, data, sources)
    else:
        sources[A], sources[B] = _float_operands(gemm, data, sources)
    scales = Integers(1, 7, unit=0.25) if data is Data.EXACT else _factor(1.0)
    sources |= {each.name: scales for each in gemm.extras if each.role is Role.BLOCK_SCALE}
    if gemm.finishes_norm:  # without a factor for each row, their means would all be alike
        sources[A_RMS] = replace(scales, run=gemm.k // RMS_GROUP)
    for tensor in gemm.next_formula.tensors:
        sources[tensor.name] = sources[C] if tensor.by_row else Normal(1.0, positive=False)
    return sources


def distribution(gemm: Gemm, data: Data) -> Source:
    """The data of both operands of a bare product."""
    if is_integer(gemm.dtype):
        return Integers(0 if data is Data.POSITIVE else -128, 127)
    if data is Data.EXACT:
        return _exactly_summable(gemm)
    return Normal(min(1.0, math.sqrt(_LARGEST_POSITIVE_SUM / gemm.k)), positive=data is Data.POSITIVE)


def _exactly_summable(gemm: Gemm) -> Integers:
    """Whole numbers whose sums are exact in float32 in any order, and nearly always in the output type."""
    # A sum's deviation is √k times an operand's variance. Three deviations must fit.
    variance = _WHOLE_NUMBERS[gemm.out_dtype] / 3 / math.sqrt(gemm.k)
    if gemm.symmetric:  # the diagonal adds up K squares
        variance = min(variance, _LARGEST_POSITIVE_SUM / gemm.k)
    largest = max((size for size in range(1, 5) if size * (size + 1) / 3 <= variance), default=1)
    return Integers(-largest, largest, density=min(1.0, variance / (largest * (largest + 1) / 3)))


def _integer_operands(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, Source]:
    """The data of integer A and B. Signed data takes the whole range, or a wrong signedness could pass."""
    a, b = (_range_of(dtype) for dtype in (gemm.dtype, gemm.b_dtype))
    if data is Data.POSITIVE:
        a, b = replace(a, low=0), replace(b, low=0)
    order = 1 if a.low == b.low == 0 else 2  # terms of one sign add their means, and others their squares
    is_thinned = order == 1 and data is Data.EXACT and gemm.out_dtype != "int32"
    terms = min(gemm.k, _UNSIGNED_TERMS) if is_thinned else gemm.k
    natural = (terms * a.moment(order) * b.moment(order)) ** (1 / order)
    size = _fit_epilogue(gemm, Choice(natural, natural if data is Data.SIGNED else 2.0, natural), extras)
    if size != natural:
        a = _narrowed(a, order, math.sqrt(size**order / terms))
        b = _narrowed(b, order, size**order / terms / a.moment(order))
    share = math.sqrt(terms / gemm.k)
    return replace(a, density=a.density * share), replace(b, density=b.density * share)


def _float_operands(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, Source]:
    most = _LARGEST_FLOAT8_SUM if gemm.dtype in FLOAT8 else _LARGEST_SUM
    if data is Data.EXACT:
        deviation = min(
            _OUTPUT_DEVIATION.get(gemm.dtype if gemm.chain else gemm.out_dtype, _NARROW_DEVIATION),
            *(_ACCUMULATOR_DEVIATION.get(dtype, math.inf) for dtype in (gemm.compute_dtype, gemm.dtype)),
        )
        whole = _narrowed(Integers(-127, 127), 2, deviation / math.sqrt(gemm.k))
        whole = replace(whole, noise=_TF32_NOISE * (gemm.compute_dtype == "tf32"))
        power = round(math.log2(_fit_epilogue(gemm, _float_sum(gemm, deviation, most), extras) / deviation))
        return replace(whole, unit=2.0 ** (power // 2)), replace(whole, unit=2.0 ** (power - power // 2))
    natural = gemm.k * 2 / math.pi if data is Data.POSITIVE else math.sqrt(gemm.k)
    choice = _float_sum(gemm, natural, most)
    if gemm.dtype in FLOAT8:
        choice = Choice(natural, *(natural * size**2 for size in _FLOAT8_SIZES))
    normal = Normal(math.sqrt(_fit_epilogue(gemm, choice, extras) / natural), data is Data.POSITIVE)
    return normal, normal


def _operands_to_quantise(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, Source]:
    """The data of a 16-bit A, which sizes the sum and whose neighbouring scales differ, and of B."""
    run, _ = scaling.sharing_a_scale(gemm.k, gemm.block_scales)
    if data is Data.EXACT:
        a = Integers(-2, 2, unit=_FLOAT8_DIVISOR, run=run)
        visible = _FLOAT8_DIVISOR * _OUTPUT_DEVIATION.get(gemm.out_dtype, _NARROW_DEVIATION)
        natural: float = min(visible, _ACCUMULATOR_DEVIATION[gemm.b_dtype])
        b = _narrowed(Integers(-4, 4), 2, natural**2 / gemm.k / a.moment(2))
        natural = math.sqrt(gemm.k * a.moment(2) * b.moment(2))
    else:
        natural = gemm.k * 2 / math.pi if data is Data.POSITIVE else math.sqrt(gemm.k)
    ratio = _fit_epilogue(gemm, Choice(natural, natural * 2.0**-10, natural * 2.0**10), extras) / natural
    if data is Data.EXACT:
        return replace(a, unit=a.unit * 2.0 ** round(math.log2(ratio))), b
    return Normal(ratio, data is Data.POSITIVE, run), Normal(1.0, data is Data.POSITIVE)


def _operands_through_registers(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, Source]:
    """The data of A and B if one is transformed. The other has random signs, and gives the sum its size."""
    changed, size = _weights(gemm, data, extras) if gemm.is_quantised else _prologue(gemm, data, extras)
    other: Source = Normal(1.0, positive=False)
    variance = 1.0
    if data is Data.EXACT:
        other = Integers(-31, 31) if gemm.out_dtype == "float32" else Integers(-2, 2)
        fitting = (_QUANTISED_DEVIATION * _weight_unit(gemm) / size) ** 2 / other.moment(2)
        terms = min(gemm.k, fitting) if is_exact(gemm, data) else thinned_terms(gemm, data)
        other = replace(other, density=terms / gemm.k)
        variance = other.moment(2)
    natural = size * math.sqrt(gemm.k * variance)
    choice = _float_sum(gemm, natural, natural * FLOAT16_SIZES[1])
    if gemm.quantise_a:
        choice = Choice(natural, natural * _FLOAT8_SIZES[0], natural * 2.0**3)  # 31 times that fits
    ratio = _fit_epilogue(gemm, choice, extras) / natural
    if isinstance(other, Normal):
        other = replace(other, scale=ratio)
    else:
        other = replace(other, unit=2.0 ** round(math.log2(ratio)) if is_exact(gemm, data) else ratio)
    return (changed, other) if gemm.a_prologue else (other, changed)


def _a_norm_and_weights(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, Source]:
    """The data of A and B if both are transformed. The weights' scales give the sum its size."""
    (a, a_size), (b, b_size) = _prologue(gemm, Data.SIGNED, extras), _weights(gemm, data, extras)
    natural = a_size * b_size * math.sqrt(gemm.k)
    ratio = _fit_epilogue(gemm, Choice(natural, natural * 2.0**-6, natural * 2.0**2), extras) / natural
    extras[packing.SCALES] = _factor(4 * _weight_unit(gemm) * ratio)
    return a, b


def _prologue(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, float]:
    """The data of the prologue's operand, and the size of its result."""
    column = "a_prologue" if gemm.a_prologue else "b_prologue"
    sizes = fit(gemm.formula(column), Choice(1.0, *FLOAT16_SIZES), "float16")
    extras.update(_tensors(gemm, column, sizes))
    size = min(max(sizes.result, FLOAT16_SIZES[0]), FLOAT16_SIZES[1])
    return Normal(sizes.of[X], data is Data.POSITIVE or X in sizes.positive), size


def _weights(gemm: Gemm, data: Data, extras: dict[str, Source]) -> tuple[Source, float]:
    """The data of quantised weights' bytes, and the weights' size once they are scaled."""
    unit, variance = _weight_unit(gemm), _FLOAT4_VARIANCE
    extras[packing.SCALES] = Integers(1, 7, unit=unit) if data is Data.EXACT else _factor(4 * unit)
    if is_integer(gemm.b_dtype):
        extras[packing.ZEROS] = q = _range_of(gemm.b_dtype)
        variance = 2 * (q.moment(2) - q.moment(1) ** 2) if gemm.zero_points else q.moment(2)
    return _range_of("uint8"), 4.5 * unit * math.sqrt(variance)


def _weight_unit(gemm: Gemm) -> float:
    return 2.0**-gemm.b.bits


def _float_sum(gemm: Gemm, natural: float, most: float) -> Choice:
    """The sizes that a sum of floats can have. `most` is what the operands' type can give."""
    if gemm.compute_dtype == "float16":
        most = min(most, FLOAT16_SIZES[1])
    return Choice(min(natural, most), FLOAT16_SIZES[0], most)


def _fit_epilogue(gemm: Gemm, choice: Choice, extras: dict[str, Source]) -> float:
    """The size that the sum should have. The tensors after it, and the result, are added to `extras`."""
    sizes = fit(gemm.formula(), choice, "float16" if gemm.chain else gemm.out_dtype)
    extras.update(_tensors(gemm, "epilogue", sizes), **{C: Normal(sizes.result, positive=False)})
    if gemm.chain:
        wanted = SATURATING.get(gemm.out_dtype, min(sizes.result, FLOAT16_SIZES[1]))
        scale = wanted / sizes.result / math.sqrt(gemm.width)
        extras[CHAINED] = Normal(min(max(scale, 2.0**-10), FLOAT16_SIZES[1]), positive=False)
    return sizes.of[X]


def _tensors(gemm: Gemm, column: str, sizes: Sizes) -> dict[str, Source]:
    """The data of a formula's tensors. It need not be whole, since the reference rounds as a kernel must."""
    sources: dict[str, Source] = {}
    for tensor in gemm.formula(column).tensors:
        size, is_positive = sizes.of[tensor.name], tensor.name in sizes.positive
        if is_integer(tensor.dtype):
            largest = max(round(1.7 * size), 3)
            sources[tensor.name] = Integers(
                1 if is_positive else -largest * (tensor.dtype != "uint8"), largest
            )
        else:
            sources[tensor.name] = _factor(size) if is_positive else Normal(size, positive=False)
    return sources


def _factor(size: float) -> Integers:
    """Values from half of `size` to one and a half times it."""
    return Integers(_FINE, 3 * _FINE, unit=size / 2 / _FINE)


def _range_of(dtype: str) -> Integers:
    return Integers(*whole_range(dtype))


def _narrowed(whole: Integers, order: int, moment: float) -> Integers:
    """The narrowest part of a range that reaches this moment, thinned to just that."""
    parts = (Integers(max(whole.low, -largest), largest) for largest in range(1, whole.high + 1))
    part = next((part for part in parts if part.moment(order) >= moment), whole)
    return replace(part, density=min(1.0, moment / part.moment(order)))
