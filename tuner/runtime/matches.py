"""Workload matches: the workloads that fit a call, and where each finds its tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.errors import InputError
from tuner.runtime.dlpack import dense_strides
from tuner.runtime.matrix import Matrix, matrix_of
from tuner.runtime.request import OUT, Argument, Options, Request, Spelling, operand_name
from tuner.runtime.scales import SCALE_B
from tuner.runtime.views import Number, View, Views, sizes_text, tensor_view
from tuner.workload import CHAINED, HALVES, A, B, C, Gemm, Role, untunable
from tuner.workload.columns import MAX_SIZE
from tuner.workload.formula import FLOAT, Tensor

_known_gemm: Any = functools.lru_cache(maxsize=4096)(Gemm)


class Match(NamedTuple):
    gemm: Gemm  # at any M, and with 1 for a size that is 0
    m: int
    matrices: Mapping[str, Matrix]  # one for each of the workload's operands
    numbers: Mapping[str, str]  # the argument behind each of the workload's. One that has none is 1
    distance: tuple[int, bool]  # the spelling's number, and whether it is a batch, which reads B again

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.matrices[C].view.shape

    @property
    def rank(self) -> tuple[Any, ...]:
        """A sort key, by which the lowest match's records are preferred. A chained matrix follows B.

        Batch invariance needs the same order at every M. One row fits both layouts and has a single scale,
        so the matches that more rows keep come first there, whatever they copy.
        """
        if (gemm := self.gemm).batch_invariant:
            is_by_row = gemm.block_scales or any(tensor.by_row for tensor in gemm.tensors)
            return gemm.a_layout != "mk", not is_by_row, self.distance, gemm.b_layout, gemm.group_size or 0
        copies = sum(each.strides is None for name, each in self.matrices.items() if name != CHAINED)
        return copies, self.distance


class Reading(NamedTuple):
    """A call, and the workloads that fit it."""

    views: Views
    a: Argument
    out_dtype: str
    matches: list[Match]  # the closest first


Normaliser = Callable[[Views, Options], Request | Reading]


class _Sizes(NamedTuple):
    batch: tuple[int, ...]
    rows: tuple[int, ...]  # A's dimensions between the batch's and K
    n: int
    k: int


def reading_of(request: Request | Reading) -> Reading:
    if isinstance(request, Reading):
        return request
    return Reading(request.views, request.a, request.out_dtype, matches_of(request))


def matches_of(request: Request) -> list[Match]:
    """The matches of a request, the closest first. If there are none, the closest one's error is raised."""
    found: dict[Gemm, Match] = {}
    errors = []
    for (number, spelling), sizes in itertools.product(enumerate(request.spellings), _sizes(request)):
        try:
            for match in _matches(
                request, _after_weight_scales(request, spelling), sizes, (number, bool(sizes.batch))
            ):
                found.setdefault(match.gemm, match)
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return sorted(found.values(), key=lambda match: match.rank)


def with_symmetry(match: Match) -> Match:
    """For an A and a B that start at one address: the symmetric workload, if they are one matrix."""
    a, b = match.matrices[A], match.matrices[B]
    gemm = replace(match.gemm, symmetric=True)
    is_one = a.strides is not None and (a.stored_sizes, a.strides) == (b.stored_sizes, b.strides)
    return match._replace(gemm=gemm) if is_one and not any(untunable(gemm)) else match


def _after_weight_scales(request: Request, spelling: Spelling) -> Spelling:
    if (first := request.weight_scales) is None:
        return spelling
    if clash := next((name for name in first.sources if name in spelling.sources), None):
        raise InputError(
            f"the weights' own scales are the {clash}, so the next is {operand_name(clash + '2')}"
        )
    if first.epilogue and callable(spelling.epilogue):
        raise InputError("under float8 weights, give a function in TE as its text, Gemm(...).epilogue")
    epilogue = (
        "+".join(map(str, filter(None, (first.epilogue, spelling.epilogue)))) if first.epilogue else None
    )
    return Spelling(epilogue or spelling.epilogue, {**first.sources, **spelling.sources}, first.block_scales)


def _sizes(request: Request) -> list[_Sizes]:
    a, b = request.a.view.shape, request.b.view.shape
    as_rows = [_Sizes((), a[:-1], request.n, a[-1])] if len(b) == 2 else []
    if not request.has_batch or len(a) == len(b) == 2:
        return as_rows
    pairs = list(itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise InputError(f"a is {sizes_text(a)} and b is {sizes_text(b)}: the batches do not broadcast")
    batch = tuple(right if left == 1 else left for left, right in pairs)
    return [_Sizes(batch, a[-2:-1], b[-1], a[-1]), *as_rows]


def _matches(
    request: Request, spelling: Spelling, sizes: _Sizes, distance: tuple[int, bool]
) -> Iterator[Match]:
    gemm, m = _workload(request, spelling, sizes), math.prod(sizes.rows) or 1
    if m > MAX_SIZE:
        raise InputError(f"m must be from 1 to {MAX_SIZE}, not {m}")
    if gemm.splits_norm:
        raise InputError("only torch.compile and vLLM split a norm: give rms_norm as the second a_prologue")
    if gemm.is_gated and sizes.n % 2:
        raise InputError(f"swiglu needs an even N, the gate's columns and then the up's, not {sizes.n}")
    width = sizes.n // 2 if gemm.is_gated else sizes.n
    numbers = _numbers(request, spelling, gemm)
    if gemm.b_parts and (reason := next(untunable(gemm), None)):
        raise InputError(reason)
    shared = {C: _output(request, sizes, width), **_operands(request, spelling, gemm, sizes, width)}
    shared |= _block_scales(request, spelling, gemm, sizes)
    # One group is the same as a scale to each channel.
    groups = [gemm.group_size, *([gemm.k] if gemm.is_quantised and gemm.group_size is None else [])]
    choices = itertools.product(_a_layouts(request, sizes), _b_layouts(request, gemm, sizes), groups)
    for (a_layout, a), (b_layout, b), group_size in choices:
        laid_out, matrices = _laid_out(gemm, a_layout, b_layout, group_size), {A: a, B: b, **shared}
        for extra in laid_out.extras:
            if extra.has_contiguous_rows:
                matrix = matrix_of(*request.extras[extra.name], is_transposed=extra.is_transposed)
                matrices[extra.name] = matrix.with_contiguous_rows()
        yield Match(laid_out, m, matrices, numbers, distance)


@functools.lru_cache(maxsize=4096)
def _laid_out(gemm: Gemm, a_layout: str, b_layout: str, group_size: int | None) -> Gemm:
    return replace(gemm, a_layout=a_layout, b_layout=b_layout, group_size=group_size)


def _workload(request: Request, spelling: Spelling, sizes: _Sizes) -> Gemm:
    options = request.options
    formulas = options.a_prologue, options.b_prologue, spelling.epilogue
    # A function is read anew, since the variables that it uses may have changed.
    make = _known_gemm if all(isinstance(each, str | None) for each in formulas) else Gemm
    return make(
        1,
        sizes.n or 1,
        sizes.k or 1,
        request.a.view.dtype,
        b_dtype=request.b.view.dtype,
        compute_dtype=options.compute_dtype or "",
        b_layout="nk" if "b_parts" in request.columns else "kn",
        batch=math.prod(sizes.batch) or 1,
        out_dtype=request.out_dtype,
        a_prologue=options.a_prologue,
        b_prologue=options.b_prologue,
        epilogue=spelling.epilogue,
        constant_b=options.constant_b,
        fast_math=options.fast_math,
        batch_invariant=options.batch_invariant,
        block_scales=spelling.block_scales,
        **{**dict.fromkeys(options.switches, True), **request.columns},
    )


def _a_layouts(request: Request, sizes: _Sizes) -> list[tuple[str, Matrix]]:
    """The layouts that A fits. Any A can be copied into rows."""
    mk, km = _both_ways(request.a, sizes.batch, (*sizes.rows, sizes.k))
    return [("mk", mk), *([("km", km)] if km.strides else [])]


def _b_layouts(request: Request, gemm: Gemm, sizes: _Sizes) -> list[tuple[str, Matrix]]:
    """The layouts that B fits. One that fits either is not copied into the other, which is slow."""
    if gemm.is_quantised:
        in_bytes = tensor_view(request.views, request.b.name)
        return [("nk", matrix_of(request.b.name, in_bytes).with_contiguous_rows())]
    ways = _both_ways(request.b, sizes.batch, request.b.view.shape[-2:])
    layouts = list(zip(("kn", "nk"), ways, strict=True))[bool(gemm.b_parts) :]  # parts are always nk
    return [(layout, matrix) for layout, matrix in layouts if matrix.strides] or layouts


def _both_ways(argument: Argument, batch: tuple[int, ...], rest: tuple[int, ...]) -> list[Matrix]:
    view = argument.view.broadcast(argument.name, (*batch, *rest))
    ways = (matrix_of(argument.name, view, len(batch), is_transposed=each) for each in (False, True))
    return [matrix.with_contiguous_rows() for matrix in ways]


def _output(request: Request, sizes: _Sizes, width: int) -> Matrix:
    if (chained := request.extras.get(CHAINED)) is not None and chained.view.shape[0] != width:
        raise InputError(
            f"the first product has {width} columns and c is {sizes_text(chained.view.shape)}: "
            "the inner sizes differ"
        )
    shape = (*sizes.batch, *sizes.rows, width if chained is None else chained.view.shape[1])
    return output_of(request.views, shape, request.out_dtype, request.a.view.device, len(sizes.batch))


def output_of(
    views: Views, shape: tuple[int, ...], dtype: str, device: int, batch_dimensions: int = 0
) -> Matrix:
    """The caller's `out`, which must have this shape, or else a dense result."""
    if OUT not in views:
        view = View(shape, dense_strides(shape), dtype, device)
    elif (view := tensor_view(views, OUT)).shape != shape:
        raise InputError(f"out must be {sizes_text(shape)}, and is {sizes_text(view.shape)}")
    elif all(shape) and any(
        size > 1 and not stride for size, stride in zip(shape, view.strides, strict=True)
    ):
        raise InputError("out must not be broadcast: its elements would share memory")
    return matrix_of(OUT, view, batch_dimensions).with_contiguous_rows().with_separate_products()


def _numbers(request: Request, spelling: Spelling, gemm: Gemm) -> dict[str, str]:
    known = [*(each.name for each in gemm.extras if not each.has_contiguous_rows), *gemm.numbers]
    for name in gemm.required_numbers:
        if name not in spelling.sources:
            raise InputError(f"{name} is missing: give it as {operand_name(name)}")
    for name, (source, *_) in spelling.sources.items():
        if name not in known:
            raise InputError(f"no step reads {source}; the steps read {', '.join(known) or 'nothing'}")
        if name in gemm.numbers and not isinstance(request.views[source], Number):
            raise InputError(f"{source} must be a number, not a tensor")
    return {name: spelling.sources[name][0] for name in gemm.numbers if name in spelling.sources}


def _operands(
    request: Request, spelling: Spelling, gemm: Gemm, sizes: _Sizes, width: int
) -> dict[str, Matrix]:
    spans = {
        "a_prologue": (sizes.rows, sizes.k),
        "b_prologue": ((sizes.k,), sizes.n),
        "epilogue": (sizes.rows, width),
    }
    matrices = {}
    for column, (rows, columns) in spans.items():
        for tensor in gemm.formula(column).tensors:
            leading = (
                *(size if tensor.kind == "matrix" else 1 for size in sizes.batch),
                *(size if tensor.by_row else 1 for size in rows),
            )
            whole = {tensor.name: (sizes.n if tensor.gated else columns) if tensor.by_column else 1}
            parts = {part.name: part.columns for part in gemm.parts_of(tensor.name).values()}
            if tensor.name in spelling.sources and (
                missing := sorted(parts.keys() - spelling.sources.keys())
            ):
                raise InputError(
                    f"{spelling.sources[tensor.name][0]} must come in B's parts, {gemm.b_parts}: "
                    f"give linear a list, or give matmul {' and '.join(map(operand_name, missing))} too"
                )
            for name, length in (parts or whole).items():
                if name not in spelling.sources:
                    raise InputError(f"the {column} reads {name}: give it as {operand_name(name)}")
                shape = (*leading, length)
                matrices[name] = _operand(request, tensor, spelling.sources[name], shape, len(sizes.batch))
    return matrices


def _block_scales(request: Request, spelling: Spelling, gemm: Gemm, sizes: _Sizes) -> dict[str, Matrix]:
    matrices = {}
    for operand in (each for each in gemm.extras if each.role is Role.BLOCK_SCALE):
        view = tensor_view(request.views, name := spelling.sources[operand.name][0])
        if view.dtype not in (FLOAT, *HALVES):
            raise InputError(f"{name} is {view.dtype}, and block scales are read as {FLOAT}: convert it")
        if sizes.batch:
            raise InputError("block scales take no batch")
        matrix = matrix_of(name, view._replace(dtype=FLOAT), is_transposed=name == SCALE_B)
        wanted = math.prod(sizes.rows) if operand.axes[0] else operand.rows, operand.columns
        if sizes.n and sizes.k and matrix.stored_sizes[1:] != wanted:
            raise InputError(f"{name} must be {sizes_text(wanted)}, and is {sizes_text(view.shape)}")
        matrices[operand.name] = matrix if view.dtype == FLOAT else matrix.needing_a_copy()
    return matrices


def _operand(
    request: Request, tensor: Tensor, sources: tuple[str, ...], shape: tuple[int, ...], batch_dimensions: int
) -> Matrix:
    name, given = sources[0], request.views[sources[0]]
    is_made = isinstance(given, Number) or len(sources) > 1
    view = View((), (), tensor.dtype, request.a.view.device) if is_made else tensor_view(request.views, name)
    is_widened = view.dtype in HALVES and tensor.dtype == FLOAT
    if view.dtype != tensor.dtype and not is_widened:
        raise InputError(
            f"{name} is {view.dtype}, and is read as {tensor.dtype}: convert it, "
            f"or give its type in the step, as in bias({view.dtype})"
        )
    if tensor.kind == "row" and (len(view.shape) == 1 or view.shape == shape[:-1]):
        view = view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0))
    matrix = matrix_of(name, view.broadcast(name, shape)._replace(dtype=tensor.dtype), batch_dimensions)
    return matrix._replace(sources=sources).needing_a_copy() if is_made or is_widened else matrix
