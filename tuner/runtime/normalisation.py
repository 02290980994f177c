"""Call normalisation: turns each public call into a request for a product with an epilogue."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tuner.errors import InputError
from tuner.runtime.packed import SCALES_KEY, ZEROS_KEY, group_size_of
from tuner.runtime.request import OPERAND_END, OPERAND_START, OUT, Argument, Options, Request, Spelling
from tuner.runtime.scales import SCALE_A, SCALE_B, are_for_blocks, is_single
from tuner.runtime.schemes import CHANNEL_SCALE
from tuner.runtime.views import Number, View, Views, sizes_text, tensor_view
from tuner.workload import CHAINED, DTYPE_BITS, FLOAT8, HALVES, B, canonical_dtype, is_integer, packing
from tuner.workload.operand import part_name
from tuner.workload.scaling import A_SCALES, B_SCALES, QUANTISED_A_DTYPE
from tuner.workload.steps import ACTIVATIONS

_MIXABLE = ({"int8", "uint8"}, set(FLOAT8))


def matmul(views: Views, options: Options) -> Request:
    return product_of(views, options, argument_of(views, "a", 2, or_more=True), "b", b_may_be_batched=True)


def mm(views: Views, options: Options) -> Request:
    return product_of(views, options, argument_of(views, "a", 2), "b")


def bmm(views: Views, options: Options) -> Request:
    a, b = argument_of(views, "a", 3), argument_of(views, "b", 3)
    if a.view.shape[0] != b.view.shape[0]:
        raise InputError(f"{_both(a, b)}: the batches differ")
    return matmul(views, options)


def addmm(views: Views, options: Options) -> Request:
    return _with_addend(mm(views, options))


def baddbmm(views: Views, options: Options) -> Request:
    return _with_addend(bmm(views, options))


def linear(views: Views, options: Options) -> Request:
    if options.epilogue is not None and options.epilogue not in ACTIVATIONS:
        raise InputError(
            f"activation must be one of {', '.join(ACTIVATIONS)}, not {options.epilogue!r}; "
            "matmul takes any epilogue"
        )
    x = argument_of(views, "x", 1, or_more=True)
    request = product_of(views, options, x, "weight", b_is_transposed=True)
    spellings = spellings_of(views, _bias(views), *filter(None, [options.epilogue]))
    biases = {name: (name,) for name in _later_parts(views, "bias")}
    with_parts = (each._replace(sources={**each.sources, **biases}) for each in spellings)
    return replace(request, spellings=tuple(with_parts), has_batch=False)


def scaled_mm(views: Views, options: Options) -> Request:
    a, quantises_a = argument_of(views, "a", 2, or_more=True), SCALE_A not in views
    request = product_of(views, options, a, "b", b_may_be_batched=not quantises_a, quantises_a=quantises_a)
    if request.weight_scales:
        raise InputError("packed weights have their own scales: give them to linear or matmul")
    spellings = [
        each for order in _scale_steps(views) for each in spellings_of(views, [*order, *_bias(views)])
    ]
    if are_for_blocks(views, a.view, request.b.view):
        scales = {B_SCALES: (SCALE_B,)} | ({} if quantises_a else {A_SCALES: (SCALE_A,)})
        by_block = [
            Spelling(text, {**scales, **own}, True) for text, own, _ in spellings_of(views, _bias(views))
        ]
        spellings = [*spellings, *by_block] if is_single(views[SCALE_B]) else by_block
    bias = tensor_view(views, "bias").dtype if "bias" in views else ""
    default = a.view.dtype if quantises_a else bias if bias in HALVES else "bfloat16"
    return replace(request, spellings=tuple(spellings), out_dtype=out_dtype_of(views, options, default))


def _scale_steps(views: Views) -> list[tuple[tuple[str, tuple[str, ...]], ...]]:
    """Each sequence of steps that applies scales for tensors, rows or columns."""
    b_is_single = is_single(views[SCALE_B])
    b_steps = [(step, (SCALE_B,)) for step in ("scale", "col_scale")[not b_is_single :]]
    if SCALE_A not in views:
        return [(step,) for step in reversed(b_steps)]
    a_is_single = is_single(views[SCALE_A])
    a_steps = [(step, (SCALE_A,)) for step in ("scale", "row_scale")[not a_is_single :]]
    pairs = list(itertools.product(a_steps, b_steps))
    orders: list[tuple[tuple[str, tuple[str, ...]], ...]] = [*pairs, *(pair[::-1] for pair in pairs)]
    if a_is_single and b_is_single:
        orders.append((("scale", (SCALE_A, SCALE_B)),))
    return orders


def chain(views: Views, options: Options) -> Request:
    a, c = argument_of(views, "a", 2, or_more=True), argument_of(views, "c", 2)
    _check_types(a, c)
    first = product_of(views, options, a, "b")
    columns = {**first.columns, "chain": c.view.shape[1] or 1}
    return replace(first, extras={**first.extras, CHAINED: c}, columns=columns, has_batch=False)


def product_of(
    views: Views,
    options: Options,
    a: Argument,
    b_name: str,
    *,
    b_may_be_batched: bool = False,
    b_is_transposed: bool = False,
    quantises_a: bool = False,
) -> Request:
    weight_scales = None
    extras: dict[str, Argument] = {}
    columns: dict[str, Any] = {}
    if _later_parts(views, b_name):
        b, extras, columns = _in_parts(views, a, b_name, b_is_transposed)
    elif b_name in views:
        b = argument_of(views, b_name, 2, or_more=b_may_be_batched)
        if quantises_a:
            columns = _quantising(a, b)
        else:
            _check_types(a, b)
    elif f"{b_name}.{QUANTISED_A_DTYPE}" in views:
        b, weight_scales = _packed_float8(views, b_name)
        columns = _quantising(a, b)
    else:
        b, extras, columns = _packed(views, a, b_name)
    given = b
    if b_is_transposed or b_name not in views:
        b = b._replace(view=b.view.transposed())
    if a.view.shape[-1] != b.view.shape[-2]:
        raise InputError(f"{_both(a, given)}: the inner sizes differ")
    check_devices(views, a)
    operands = [name for name in views if name.startswith(OPERAND_START)]
    sources = {name[len(OPERAND_START) : -len(OPERAND_END)]: (name,) for name in operands}
    out_dtype = out_dtype_of(views, options, "int32" if is_integer(a.view.dtype) else a.view.dtype)
    spelling = Spelling(options.epilogue, sources)
    has_batch = not (extras or columns)
    return Request(views, options, a, b, (spelling,), out_dtype, extras, columns, has_batch, weight_scales)


def check_devices(views: Views, a: Argument) -> None:
    for name, view in views.items():
        if isinstance(view, View) and view.device != a.view.device:
            raise InputError(f"{a.name} is on device {a.view.device} and {name} on device {view.device}")


def _later_parts(views: Views, name: str) -> list[str]:
    names = (part_name(name, index) for index in itertools.count(1))
    return list(itertools.takewhile(views.__contains__, names))


def _in_parts(
    views: Views, a: Argument, name: str, is_transposed: bool
) -> tuple[Argument, dict[str, Argument], dict[str, Any]]:
    """B's first part as it is given, the others as [k, n], and the workload's column for them."""
    given = [argument_of(views, each, 2) for each in (name, *_later_parts(views, name))]
    parts = [each._replace(view=each.view.transposed()) if is_transposed else each for each in given]
    for shown, part in zip(given, parts, strict=True):
        _check_types(a, part)
        _check_types(given[0], part, mixable=())
        if a.view.shape[-1] != part.view.shape[0]:
            raise InputError(f"{_both(a, shown)}: the inner sizes differ")
    later = {part_name(B, index): part for index, part in enumerate(parts) if index}
    return given[0], later, {"b_parts": tuple(part.view.shape[1] for part in parts)}


def _packed(views: Views, a: Argument, name: str) -> tuple[Argument, dict[str, Argument], dict[str, Any]]:
    """The weights as [n, k], their scales and zero points, and the workload's columns for them."""
    dtype = next(each for each in packing.QUANTISED_DTYPES if f"{name}.{each}" in views)
    data = argument_of(views, f"{name}.{dtype}", 2)
    n, k = data.view.shape[0], data.view.shape[1] * 8 // DTYPE_BITS[dtype]
    view = View((n, k), (k, 1), dtype, data.view.device)
    keys = {packing.SCALES: f"{name}.{SCALES_KEY}", packing.ZEROS: f"{name}.{ZEROS_KEY}"}
    parts = {extra: argument_of(views, key, 2) for extra, key in keys.items() if key in views}
    groups, pitch = parts[packing.SCALES].view.shape[0], packing.scale_pitch(n)
    shapes = {part.view.shape for part in parts.values()}
    has_types = data.view.dtype == "uint8" and parts[packing.SCALES].view.dtype in HALVES
    if not has_types or not groups or k % groups or shapes != {(groups, pitch)}:
        raise InputError(f"the tensors of {name} are not as tuner.pack_weights made them")
    for part in parts.values():
        _check_types(a, part)
    columns = {"group_size": group_size_of(k, groups, dtype), "zero_points": packing.ZEROS in parts}
    return data._replace(view=view), parts, columns


def _packed_float8(views: Views, name: str) -> tuple[Argument, Spelling]:
    """The weights as [n, k], and how their scales apply."""
    data, key = argument_of(views, f"{name}.{QUANTISED_A_DTYPE}", 2), f"{name}.{SCALES_KEY}"
    shape = tensor_view(views, key).shape
    if (len(shape) != 2 and shape != data.view.shape[:1]) or f"{name}.{ZEROS_KEY}" in views:
        raise InputError(f"the tensors of {name} are not as tuner.convert_weights made them")
    if len(shape) == 1:
        return data, Spelling(CHANNEL_SCALE, {CHANNEL_SCALE: (key,)})
    return data, Spelling("", {B_SCALES: (key,)}, block_scales=True)


def _quantising(a: Argument, b: Argument) -> dict[str, Any]:
    """The workload's column for a call that leaves the quantising of A to us."""
    if a.view.dtype not in HALVES or b.view.dtype != QUANTISED_A_DTYPE:
        raise InputError(
            f"{a.name} is {a.view.dtype} and {b.name} is {b.view.dtype}: without scale_a, activations of "
            f"{' or '.join(HALVES)} are quantised for weights of {QUANTISED_A_DTYPE}"
        )
    return {"quantise_a": True}


def _with_addend(request: Request) -> Request:
    """Adds `c` to a request. Where alpha and beta change nothing, a simpler epilogue gives the same bits."""
    views = request.views
    addend, alpha, beta = tensor_view(views, "c"), views["alpha"], views["beta"]
    assert isinstance(alpha, Number) and isinstance(beta, Number)
    addend.broadcast("c", (*request.a.view.shape[:-1], request.n))
    numbers = {"alpha": ("alpha",), "beta": ("beta",)}
    spellings = [
        each._replace(sources={**each.sources, **numbers})
        for each in spellings_of(views, [("addend", ("c",))])
    ]
    if alpha.is_one and beta.is_one:
        spellings += spellings_of(views, [("residual", ("c",))])
        if all(size == 1 for size in addend.shape[:-1]):
            spellings += spellings_of(views, [("bias", ("c",))])
    if alpha.is_one and beta.is_zero:
        spellings.append(Spelling("", {}))
    return replace(request, spellings=tuple(spellings))


def spellings_of(views: Views, steps: list[tuple[str, tuple[str, ...]]], *after: str) -> Iterator[Spelling]:
    """The epilogues for some steps: with each tensor's own type, and then with any wider one."""
    sources: dict[str, tuple[str, ...]] = {}
    typed, widened = [], []
    for step, names in steps:
        sources[f"{step}2" if step in sources else step] = names
        view = views[names[0]]
        dtype = view.dtype if isinstance(view, View) and len(names) == 1 else ""
        typed.append(f"{step}({dtype})" if dtype else step)
        widened.append(f"{step}(float32)" if dtype in HALVES else typed[-1])
    for words in dict.fromkeys([tuple(typed), tuple(step for step, _ in steps), tuple(widened)]):
        yield Spelling("+".join((*words, *after)), sources)


def _bias(views: Views) -> list[tuple[str, tuple[str, ...]]]:
    return [("bias", ("bias",))] if "bias" in views else []


def argument_of(views: Views, name: str, dimensions: int, *, or_more: bool = False) -> Argument:
    if name not in views:
        raise InputError(f"{name} cannot be packed weights, which take no batch")
    view = tensor_view(views, name)
    if len(view.shape) < dimensions or (len(view.shape) > dimensions and not or_more):
        count = f"{dimensions} dimension{'s' * (dimensions > 1)}{' or more' * or_more}"
        raise InputError(f"{name} must have {count}, and has the shape {view.shape}")
    return Argument(name, view)


def _check_types(a: Argument, b: Argument, mixable: tuple[set[str], ...] = _MIXABLE) -> None:
    types = {a.view.dtype, b.view.dtype}
    if len(types) > 1 and types not in mixable:
        is_quantised = a.view.dtype in HALVES and b.view.dtype in packing.QUANTISED_DTYPES
        advice = "; quantised weights go through tuner.pack_weights" * is_quantised
        if a.view.dtype in HALVES and b.view.dtype == QUANTISED_A_DTYPE:
            advice = "; give scaled_mm a scale_a of None, or use tuner.convert_weights"
        raise InputError(
            f"{a.name} is {a.view.dtype} and {b.name} is {b.view.dtype}: the types differ{advice}"
        )


def out_dtype_of(views: Views, options: Options, default: str) -> str:
    asked = None if options.out_dtype is None else canonical_dtype(options.out_dtype, "out_dtype")
    if OUT not in views:
        return asked or default
    if asked not in (None, found := tensor_view(views, OUT).dtype):
        raise InputError(f"out is {found}, but out_dtype is {asked}")
    return found


def _both(a: Argument, b: Argument) -> str:
    return f"{a.name} is {sizes_text(a.view.shape)} and {b.name} is {sizes_text(b.view.shape)}"
