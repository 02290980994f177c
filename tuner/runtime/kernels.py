"""The calls that users make."""

import contextlib
import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.database import DEFAULT_PATH
from tuner.errors import BuildError, InputError
from tuner.runtime import experts, normalisation
from tuner.runtime.catalogue import Catalogue
from tuner.runtime.choice import Explanation
from tuner.runtime.devices import has_driver
from tuner.runtime.native.build import launcher_path
from tuner.runtime.packed import ORDER_KEY, PackedWeights
from tuner.runtime.request import operand_name
from tuner.runtime.server import Server
from tuner.runtime.sources import read_served
from tuner.runtime.torch_tensors import dtype_name, is_torch
from tuner.runtime.views import NUMBERS
from tuner.workload import HALVES, Gemm, check_switch
from tuner.workload.operand import part_name

_CALLS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "scaled_mm", "chain", "grouped_mm", "experts")


class Kernels:
    """The best kernels of a database, ready to launch. `tuner.load` makes one.

    Each call runs a kernel that was tuned for its N, K, types, layouts and steps, at any M. PyTorch
    tensors get PyTorch's allocator and current stream. Other DLPack tensors need `out` and a CUDA `stream`.

    `constant_b` promises that no kernel which may still be running when this one starts writes the weights.
    `batch_invariant` asks for the records under which a row has the same bits at every M.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._server = Server(catalogue)
        self._call: Callable[..., Any] = self._server.call
        self._is_explaining = False

    def explain(self, *arguments: Any, **options: Any) -> Explanation:
        """The record that a call would use. It loads and launches nothing, and raises as the call would.

        Give a call's name and arguments, as in `explain("linear", x, w, bias)`, or just those of `matmul`.
        Or give a `Gemm`, and perhaps a `device`. Without a GPU, the GPU with the most records is assumed.
        """
        if arguments and isinstance(arguments[0], Gemm):
            return self._server.explain_workload(*arguments, **options)
        name, *rest = arguments if arguments and isinstance(arguments[0], str) else ("matmul", *arguments)
        if name not in _CALLS:
            raise InputError(f"there is no call {name!r}; the calls are {', '.join(_CALLS)}")
        explaining = copy.copy(self)
        explaining._call, explaining._is_explaining = self._server.explain_call, True
        return getattr(explaining, name)(
            *map(_unordered, rest), **{key: _unordered(value) for key, value in options.items()}
        )

    def matmul(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        out_dtype: Any = None,
        *,
        stream: int | None = None,
        constant_b: bool = False,
        epilogue: Any = None,
        a_prologue: Any = None,
        b_prologue: Any = None,
        operands: Mapping[str, Any] | None = None,
        compute_dtype: Any = None,
        fast_math: bool = False,
        batch_invariant: bool = False,
    ) -> Any:
        """a[..., m, k] · b[..., k, n]. Pass a weight that is stored [n, k] as `weight.T`.

        A prologue or an epilogue is given as it is to `Gemm`. `operands` has its tensors and numbers by name.
        """
        given = _factors("a", a, "b", b, a_prologue is not None)
        if operands is not None:
            given |= _named(operands)
        options = (
            constant_b,
            fast_math,
            batch_invariant,
            out_dtype,
            compute_dtype,
            epilogue,
            a_prologue,
            b_prologue,
        )
        return self._call(normalisation.matmul, given, out, stream, options)

    def mm(
        self,
        a: Any,
        b: Any,
        out_dtype: Any = None,
        *,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        compute_dtype: Any = None,
        batch_invariant: bool = False,
    ) -> Any:
        """a[m, k] · b[k, n]."""
        options = constant_b, False, batch_invariant, out_dtype, compute_dtype
        return self._call(normalisation.mm, _factors("a", a, "b", b), out, stream, options)

    def bmm(
        self,
        a: Any,
        b: Any,
        out_dtype: Any = None,
        *,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        compute_dtype: Any = None,
        batch_invariant: bool = False,
    ) -> Any:
        """a[batch, m, k] · b[batch, k, n]."""
        options = constant_b, False, batch_invariant, out_dtype, compute_dtype
        return self._call(normalisation.bmm, _factors("a", a, "b", b), out, stream, options)

    def addmm(
        self,
        c: Any,
        a: Any,
        b: Any,
        out_dtype: Any = None,
        *,
        beta: float = 1,
        alpha: float = 1,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        compute_dtype: Any = None,
        batch_invariant: bool = False,
    ) -> Any:
        """beta·c + alpha·(a · b). `c` is broadcast, may be `out`, and is not read if `beta` is 0."""
        given = _factors("a", a, "b", b) | _addend(c, alpha, beta)
        options = constant_b, False, batch_invariant, out_dtype, compute_dtype
        return self._call(normalisation.addmm, given, out, stream, options)

    def baddbmm(
        self,
        c: Any,
        a: Any,
        b: Any,
        out_dtype: Any = None,
        *,
        beta: float = 1,
        alpha: float = 1,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        compute_dtype: Any = None,
        batch_invariant: bool = False,
    ) -> Any:
        """As `addmm`, for a[batch, m, k] and b[batch, k, n]."""
        given = _factors("a", a, "b", b) | _addend(c, alpha, beta)
        options = constant_b, False, batch_invariant, out_dtype, compute_dtype
        return self._call(normalisation.baddbmm, given, out, stream, options)

    def linear(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        out_dtype: Any = None,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        compute_dtype: Any = None,
        fast_math: bool = False,
        batch_invariant: bool = False,
    ) -> Any:
        """activation(x[..., k] · weight[n, k]ᵀ + bias[n]). The weight may be `PackedWeights`.

        A list of weights, with a list of biases if any, stands for their concatenation along n.
        """
        given = _factors("x", x, "weight", weight)
        if bias is not None:
            given |= _parts("bias", bias) if type(bias) in (list, tuple) else {"bias": bias}
        options = constant_b, fast_math, batch_invariant, out_dtype, compute_dtype, activation
        return self._call(normalisation.linear, given, out, stream, options)

    def scaled_mm(
        self,
        a: Any,
        b: Any,
        scale_a: Any,
        scale_b: Any,
        bias: Any = None,
        *,
        out_dtype: Any = None,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        fast_math: bool = False,
        batch_invariant: bool = False,
    ) -> Any:
        """(a · b) × scale_a × scale_b + bias. A scale is one value, or one for each row of a or column of b.

        For blocks, `scale_a` is [m, k / 128] and `scale_b` is [k / 128, n / 128]. With a `scale_a` of None, a
        16-bit `a` is quantised, and the result has its type. Otherwise it is bfloat16, unless `out_dtype`,
        `out` or a float16 bias says otherwise.
        """
        given = _factors("a", a, "b", b) | {"scale_b": scale_b}
        if scale_a is not None:
            given["scale_a"] = scale_a
        if bias is not None:
            given["bias"] = bias
        options = constant_b, fast_math, batch_invariant, out_dtype, None
        return self._call(normalisation.scaled_mm, given, out, stream, options)

    def chain(
        self,
        a: Any,
        b: Any,
        c: Any,
        epilogue: Any = None,
        *,
        a_prologue: Any = None,
        b_prologue: Any = None,
        operands: Mapping[str, Any] | None = None,
        out_dtype: Any = None,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        compute_dtype: Any = None,
        fast_math: bool = False,
        batch_invariant: bool = False,
    ) -> Any:
        """epilogue(a[..., k] · b) · c, with the epilogue's result rounded to a's type. Store c as b is."""
        given = _factors("a", a, "b", b, a_prologue is not None) | {"c": c}
        if operands is not None:
            given |= _named(operands)
        options = (
            constant_b,
            fast_math,
            batch_invariant,
            out_dtype,
            compute_dtype,
            epilogue,
            a_prologue,
            b_prologue,
        )
        return self._call(normalisation.chain, given, out, stream, options)

    def grouped_mm(
        self,
        a: Any,
        b: Any,
        offs: Any,
        bias: Any = None,
        *,
        scale_a: Any = None,
        scale_b: Any = None,
        activation: str | None = None,
        interleaved_gate: bool = False,
        out_dtype: Any = None,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        fast_math: bool = False,
    ) -> Any:
        """Multiplies each group of the rows of a[m, k] by its own matrix of b[groups, k, n].

        `offs` is int32, and has the end of each group. Rows from the last end on are not written. `bias` is
        [groups, n]. The scales are those of `scaled_mm`, with a first dimension for the groups in `scale_b`.
        """
        given = _factors("a", a, "b", b) | {"offs": offs}
        given |= _present(bias=bias, scale_a=scale_a, scale_b=scale_b)
        options = _for_experts(constant_b, fast_math, out_dtype, activation, interleaved_gate)
        return self._call(experts.grouped_mm, given, out, stream, options)

    def experts(
        self,
        hidden: Any,
        w1: Any,
        w2: Any,
        topk_weights: Any,
        topk_ids: Any,
        bias1: Any = None,
        bias2: Any = None,
        *,
        activation: str | None = "swiglu",
        interleaved_gate: bool = False,
        out_dtype: Any = None,
        out: Any = None,
        stream: int | None = None,
        constant_b: bool = False,
        fast_math: bool = False,
    ) -> Any:
        """Sums for each token of hidden[..., h] the results of its experts, times their weights.

        Expert e gives activation(x · w1[e]ᵀ + bias1[e]) · w2[e]ᵀ + bias2[e]. The weights may be stacked
        `PackedWeights`. `topk_ids` and `topk_weights` are [..., top_k], and an id of no expert adds nothing.
        """
        if is_torch(topk_weights) and dtype_name(topk_weights.dtype) in HALVES and not self._is_explaining:
            topk_weights = topk_weights.float()  # here, so that a repeat needs no copy and stays native
        given = _factors("hidden", hidden, "w1", w1) | _factors("hidden", hidden, "w2", w2)
        given |= {"topk_weights": topk_weights, "topk_ids": topk_ids} | _present(bias1=bias1, bias2=bias2)
        options = _for_experts(constant_b, fast_math, out_dtype, activation, interleaved_gate)
        return self._call(experts.experts, given, out, stream, options)


def load(db: str | os.PathLike[str] = DEFAULT_PATH, allow_predicted: bool = False) -> Kernels:
    """Reads the kernels of a database or a bundle. Calls run its native code, so load only what you trust.

    A predicted record has never been run or checked, and is served only with `allow_predicted`.
    """
    records, safe, slower = read_served(db)
    if has_driver():
        with contextlib.suppress(BuildError):  # the first call names it, and `explain` needs no launcher
            launcher_path()  # in a checkout this compiles, which no call may do
    return Kernels(Catalogue(records, os.fspath(db), allow_predicted, safe, slower))


def _factors(a_name: str, a: Any, b_name: str, b: Any, has_prologue: bool = False) -> dict[str, Any]:
    if isinstance(b, PackedWeights):
        parts = b.state_dict()
        if (order := parts.pop(ORDER_KEY, None)) is not None:
            a = _in_order(a_name, a, order, has_prologue)
        return {a_name: a, **{f"{b_name}.{part}": tensor for part, tensor in parts.items()}}
    if type(b) in (list, tuple):
        return {a_name: a, **_parts(b_name, b)}
    return {a_name: a, b_name: b}


def _in_order(name: str, a: Any, order: Any, has_prologue: bool) -> Any:
    if has_prologue:
        raise InputError("weights with act-order take no a_prologue")
    if not (is_torch(a) and is_torch(order)) or a.shape[-1:] != order.shape or a.device != order.device:
        raise InputError(f"under act-order, {name} must be a PyTorch tensor with the weights' K and device")
    return a.index_select(-1, order)


def _unordered(argument: Any) -> Any:
    """Packed weights without their act-order, which chooses no record and would launch a copy."""
    return replace(argument, order=None) if isinstance(argument, PackedWeights) else argument


def _parts(name: str, parts: Sequence[Any]) -> dict[str, Any]:
    if not parts:
        raise InputError(f"{name} is an empty list")
    return {part_name(name, index): part for index, part in enumerate(parts)}


def _present(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _for_experts(
    constant_b: bool, fast_math: bool, out_dtype: Any, activation: str | None, interleaved_gate: bool
) -> tuple[Any, ...]:
    check_switch("interleaved_gate", interleaved_gate)
    switches = ("interleaved_gate",) * interleaved_gate
    return constant_b, fast_math, False, out_dtype, None, activation, None, None, switches


def _addend(c: Any, alpha: Any, beta: Any) -> dict[str, Any]:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, NUMBERS):
            raise InputError(f"{name} must be a number, not {type(value).__name__}")
    return {"c": c, "alpha": alpha, "beta": beta}


def _named(operands: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(operands, Mapping):
        raise InputError(f"operands must map names to tensors or numbers, and is a {type(operands).__name__}")
    return {operand_name(name): value for name, value in operands.items()}
