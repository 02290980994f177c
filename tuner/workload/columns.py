"""A workload's columns: their checks and canonical values, and the sizes and formulas that follow."""

import functools
import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Self

from tuner.errors import InputError
from tuner.workload import scaling, steps
from tuner.workload.dtypes import DTYPE_BITS, FLOAT8, canonical_dtype, is_integer
from tuner.workload.formula import FLOAT, INTEGER, TENSOR_DTYPES, Node, Tensor
from tuner.workload.packing import FLOAT4, FLOAT4_GROUP, QUANTISED_DTYPES, SCALES, ZEROS

MAX_SIZE = 2**31 - 1
MAX_COUNT = 2**63 - 1
MAX_SPLIT_NORM_M = 64  # with more rows, a kernel of its own is the cheaper way to normalise
COMPUTE_DTYPES = ("float32", "float16", "tf32", "int32", "float64")
TYPE_COLUMNS = ("dtype", "b_dtype", "out_dtype", "compute_dtype")
FORMULA_COLUMNS = ("a_prologue", "b_prologue", "epilogue")
_OF_BOTH_LINKS = ("bias", "col_scale")  # the steps that an expert layer's second product has too


def _column(default: object, text: str, compare: bool = True) -> Any:
    return field(default=default, compare=compare, metadata={"help": text})


@dataclass(frozen=True)
class Columns:
    """The fields of a `Gemm`. Each is also a column of a shape list, and a flag with this help."""

    m: int
    n: int
    k: int
    dtype: str = _column(
        "float16", "A's type: float16 (default), bfloat16, int8, uint8, e4m3, e5m2, or float32 for tf32."
    )
    _: KW_ONLY
    b_dtype: str = _column(
        "", "B's, if it differs: another 8-bit type, or int8, uint8, int4, uint4 or mxfp4 for packed weights."
    )
    group_size: int | None = _column(None, "Packed weights along K that share a scale. Default: all of them.")
    compute_dtype: str = _column(
        "", "The sum: float32 (default), float16, or tf32 for float32 inputs; int32 for integers."
    )
    a_layout: str = _column("mk", "How A is stored: mk (default) or km.")
    b_layout: str = _column("kn", "How B is stored: kn (default), or nk as a Linear's weight is.")
    batch: int = _column(1, "Independent products. Default: 1.")
    out_dtype: str = _column("", "The output's type. Default: --dtype, or int32 for integers.")
    epilogue: str = _column(
        "", f"Steps joined by +: {', '.join(steps.ELEMENTWISE_STEPS)}, a formula, or module:function in TE."
    )
    count: int = _column(1, "How often the shape is called. Default: 1.", compare=False)
    constant_b: bool = _column(
        False, "Promise that no kernel still running at the launch writes B, as with weights."
    )
    zero_points: bool = _column(False, "Packed weights have a zero point beside each scale.")
    a_prologue: str = _column("", "Steps applied to A's elements, as for --epilogue. One may be rms_norm.")
    b_prologue: str = _column("", "Steps applied to B's elements, as for --epilogue.")
    chain: int | None = _column(None, "Multiply the result by a second matrix with this many columns.")
    fast_math: bool = _column(
        False, "Allow less exact functions, and float8 sums that stay in the tensor cores."
    )
    batch_invariant: bool = _column(
        False, "Allow only kernels under which a row's bits are the same at every M."
    )
    b_parts: str = _column("", "B comes as separate matrices with these columns, such as 2048+1024+1024.")
    block_scales: bool = _column(False, "Float8 has a scale for each 1x128 of A and each 128x128 of B.")
    quantise_a: bool = _column(
        False, "Round a 16-bit A to float8: by blocks with --block-scales, or else by rows."
    )
    experts: int | None = _column(
        None, "There is a B for each of so many experts, and rows are grouped by expert."
    )
    top_k: int | None = _column(
        None, "With --experts and --chain, a whole expert layer: the experts that each token takes."
    )
    interleaved_gate: bool = _column(
        False, "An expert's gate is in B's even columns, and its up in the odd ones."
    )
    symmetric: bool = _column(
        False, "Promise that B is the transpose of A, so that one triangle can be mirrored."
    )

    def __post_init__(self) -> None:
        clean: dict[str, object] = {
            name: _whole_number(name, getattr(self, name), MAX_SIZE) for name in ("m", "n", "k", "batch")
        }
        clean["count"] = _whole_number("count", self.count, MAX_COUNT)
        for name in OPTIONAL_SIZES:
            if getattr(self, name) is not None:
                clean[name] = _whole_number(name, getattr(self, name), MAX_SIZE)
        clean["dtype"] = dtype = canonical_dtype(self.dtype)
        for name, default in _types_following(dtype).items():
            clean[name] = canonical_dtype(getattr(self, name) or default, name)
        _one_of("compute_dtype", clean["compute_dtype"], COMPUTE_DTYPES)
        if clean["b_dtype"] == FLOAT4:
            clean.setdefault("group_size", FLOAT4_GROUP)
        clean["a_layout"] = _one_of("a_layout", self.a_layout, ("mk", "km"))
        clean["b_layout"] = _one_of("b_layout", self.b_layout, ("kn", "nk"))
        clean["b_parts"] = _canonical_parts(self.b_parts)
        for name in SWITCHES:
            check_switch(name, getattr(self, name))
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        if self.is_quantised:
            object.__setattr__(self, "b_layout", "nk")
        for name in FORMULA_COLUMNS:
            object.__setattr__(self, name, self._canonical_steps(name))

    def __hash__(self) -> int:
        """Hashes only the columns that most often differ, since a search looks its workload up often."""
        return hash((self.m, self.n, self.k, self.batch, self.dtype, self.epilogue))

    def _canonical_steps(self, column: str) -> str:
        given = getattr(self, column)
        if callable(given):
            from tuner.workload.te import text_of  # whoever has a function in TE has TVM

            given = text_of(given, self._formula_types(column)[0] if column == "epilogue" else self.dtype)
        return steps.canonical(given, column, *self._formula_types(column))

    def _formula_types(self, column: str) -> tuple[str, str]:
        """The type of `x`, and that of an added tensor that names none."""
        is_last = column == "epilogue"
        x_dtype = INTEGER if is_last and self.compute_dtype == INTEGER else FLOAT
        result = self.out_dtype if is_last and self.chain is None else self.dtype
        return x_dtype, result if result in TENSOR_DTYPES and DTYPE_BITS[result] > 8 else FLOAT

    def formula(self, column: str = "epilogue") -> Node:
        """The formula in one of `FORMULA_COLUMNS`. With no steps it is `x` alone.

        Its result is rounded to nearest, once. An integer or a float8 saturates, and NaN as an integer is 0.
        """
        prefix = "" if column == "epilogue" else column[:2]
        return steps.formula_of(getattr(self, column), *self._formula_types(column), prefix)

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """The columns of each part of B."""
        return tuple(map(int, self.b_parts.split("+"))) if self.b_parts else (self.n,)

    @functools.cached_property
    def joined(self) -> Self:
        """The same product with B in one matrix."""
        return replace(self, b_parts="") if self.b_parts else self

    @property
    def unpromised(self) -> Self:
        """The same product for a caller who promises nothing about B."""
        return replace(self, constant_b=False, symmetric=False)

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors that its formulas read."""
        roots = *map(self.formula, FORMULA_COLUMNS), self.next_formula
        return tuple(tensor for root in roots for tensor in root.tensors)

    @functools.cached_property
    def numbers(self) -> tuple[str, ...]:
        """The names of the floats that a call brings."""
        return tuple(name for column in FORMULA_COLUMNS for name in self.formula(column).numbers)

    @property
    def required_numbers(self) -> tuple[str, ...]:
        """The numbers that a call must give. Any other is 1 if it is left out."""
        return (steps.NORM_EPS,) * (self.is_normalised or self.finishes_norm)

    @property
    def is_quantised(self) -> bool:
        return self.b_dtype in QUANTISED_DTYPES and not is_integer(self.dtype)

    @property
    def scale_names(self) -> tuple[str, ...]:
        """The extras of quantised weights: the scales, and the zero points if there are any."""
        return (SCALES, ZEROS)[: 1 + self.zero_points] if self.is_quantised else ()

    @property
    def multiplied_b_dtype(self) -> str:
        """Quantised weights reach the tensor cores in A's type."""
        return self.dtype if self.is_quantised else self.b_dtype

    @property
    def promotes(self) -> bool:
        """Whether short sums are added in float32, since tensor cores keep about 14 bits of a float8 sum."""
        return self.after_quantiser.dtype in FLOAT8 and (self.block_scales or not self.fast_math)

    @property
    def sums_in_order(self) -> bool:
        """Whether every kernel must add K's products first to last. Integer sums are exact in any order."""
        return self.batch_invariant and self.compute_dtype != INTEGER

    @property
    def is_normalised(self) -> bool:
        return steps.RMS_NORM in self.a_prologue.split("+")

    @property
    def starts_norm(self) -> bool:
        return self.epilogue.rpartition("+")[2] in steps.NEXT_STEPS

    @property
    def finishes_norm(self) -> bool:
        return self.epilogue.partition("+")[0] == steps.FINISH_NORM

    @property
    def splits_norm(self) -> bool:
        return self.starts_norm or self.finishes_norm

    @property
    def next_formula(self) -> Node:
        """What takes C to the next product's A: the norm's input times its weight, or else `x` alone."""
        text = steps.NEXT_STEPS.get(self.epilogue.rpartition("+")[2], "")
        return steps.formula_of(text, FLOAT, self.dtype, "next_")

    @functools.cached_property
    def is_gated(self) -> bool:
        return any(step in steps.GATES for step in self.epilogue.split("+"))

    @property
    def is_expert_layer(self) -> bool:
        return None not in (self.experts, self.top_k, self.chain)

    @property
    def pairs(self) -> int:
        """The rows that are multiplied: one for each token and each of its experts."""
        return self.m * (self.top_k or 1)

    @functools.cached_property
    def width(self) -> int:
        """The columns that the epilogue gives."""
        return self.n // 2 if self.is_gated else self.n

    @property
    def out_n(self) -> int:
        return self.chain or self.width

    @functools.cached_property
    def links(self) -> tuple[Self, Self]:
        """The two products of a chain or of an expert layer."""
        if self.is_expert_layer:
            first = replace(self, chain=None, out_dtype=self.dtype)
            shared = itertools.takewhile(
                lambda step: step.startswith(_OF_BOTH_LINKS), self.epilogue.split("+")
            )
            sizes = {"m": min(self.pairs, MAX_SIZE), "n": self.out_n, "k": self.width, "top_k": None}
            return first, replace(first, epilogue="+".join(shared), interleaved_gate=False, **sizes)  # type: ignore[arg-type]
        plain = {"b_layout": self.b_layout, "compute_dtype": self.compute_dtype, "out_dtype": self.out_dtype}
        second = type(self)(self.m, self.out_n, self.width, self.dtype, **plain)  # type: ignore[arg-type]
        return replace(self, chain=None, out_dtype=self.dtype), second

    @property
    def after_quantiser(self) -> Self:
        """The product of the float8 A that `quantise_a` makes. Without that, it is the workload itself."""
        return self._of_float8_a if self.quantise_a else self

    @functools.cached_property
    def _of_float8_a(self) -> Self:
        by_token = [] if self.block_scales else [scaling.TOKEN_STEP]
        epilogue = steps.joined(*by_token, self.epilogue)
        return replace(
            self, dtype=scaling.QUANTISED_A_DTYPE, a_prologue="", epilogue=epilogue, quantise_a=False
        )

    def options(self) -> dict[str, Any]:
        """The columns that differ from their defaults, apart from the sizes and `count`."""
        defaults = {f.name: f.default for f in fields(Columns) if f.name not in ("m", "n", "k", "count")}
        defaults |= _types_following(self.dtype)
        return {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}


OPTIONAL_SIZES = tuple(each.name for each in fields(Columns) if each.type == int | None)
SWITCHES = tuple(each.name for each in fields(Columns) if each.type is bool)


def _canonical_parts(parts: object) -> str:
    if parts is None or str(parts).strip().lower() in ("", "none"):
        return ""
    sizes = parts if isinstance(parts, Sequence) and not isinstance(parts, str) else str(parts).split("+")
    if not all(re.fullmatch(r"\s*[0-9]{1,10}\s*", str(size)) for size in sizes):
        raise InputError(f"b_parts must be sizes joined by +, such as 2048+1024+1024, not {parts!r}")
    return "+".join(str(_whole_number("a part of B", int(size), MAX_SIZE)) for size in sizes)


def check_switch(name: str, value: object) -> None:
    """Refuses all but True and False, since truthiness would take the text "false" for a promise."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")


def _types_following(dtype: str) -> dict[str, str]:
    if is_integer(dtype):
        return {"b_dtype": dtype, "compute_dtype": "int32", "out_dtype": "int32"}
    return {"b_dtype": dtype, "compute_dtype": "float32", "out_dtype": dtype}


def _whole_number(name: str, value: Any, largest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not 1 <= number <= largest:
        raise InputError(f"{name} must be from 1 to {largest}, not {number}")
    return number


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return word
