"""Normalises the calls with experts.

Each product is read as that of one expert, by the rules of the other calls. Its matches then gain the
experts' dimension, and the tensors that route the rows.
"""

from collections.abc import Mapping
from dataclasses import replace

from tuner.errors import InputError
from tuner.runtime import normalisation
from tuner.runtime.dlpack import dense_strides
from tuner.runtime.expert_layers import ACTIVATIONS
from tuner.runtime.matches import Match, Reading, matches_of, output_of
from tuner.runtime.matrix import Matrix, matrix_of
from tuner.runtime.normalisation import argument_of, product_of, spellings_of
from tuner.runtime.request import OUT, Argument, Options, Request
from tuner.runtime.scales import SCALE_A, SCALE_B
from tuner.runtime.views import View, Views, sizes_text, tensor_view
from tuner.workload import HALVES, C, routing
from tuner.workload.formula import FLOAT, INTEGER
from tuner.workload.operand import chained_name, part_name
from tuner.workload.steps import joined


def grouped_mm(views: Views, options: Options) -> Reading:
    a, offs = argument_of(views, "a", 2), argument_of(views, "offs", 1)
    count, stacks = _stacks(views, "b", "bias", SCALE_B)
    if (offs.view.dtype, offs.view.shape) != (INTEGER, (count,)):
        raise InputError(
            f"offs must be {INTEGER} with an end for each of {count} groups, "
            f"and is {offs.view.dtype} of {sizes_text(offs.view.shape)}"
        )
    one = _of_one_expert(views, stacks)
    if SCALE_B in views:
        request = normalisation.scaled_mm(one, options._replace(epilogue=None))
    elif SCALE_A in views:
        raise InputError("scale_a needs scale_b")
    else:
        request = _with_bias(product_of(one, options, a, "b"), "bias")
    ends = {routing.GROUP_ENDS: matrix_of(*offs)}
    matches = []
    for match in _matches(request, options.epilogue):
        gemm = replace(match.gemm, experts=count)
        own = {each.name for each in gemm.operands if each.is_per_expert}
        if all(
            name in own or stacks.keys().isdisjoint(each.sources) for name, each in match.matrices.items()
        ):
            matches.append(match._replace(gemm=gemm, matrices=_stacked(match, stacks) | ends))
    return Reading(views, a, request.out_dtype, matches)


def experts(views: Views, options: Options) -> Reading:
    hidden = argument_of(views, "hidden", 2, or_more=True)
    if ("bias1" in views) != ("bias2" in views):
        raise InputError("give both bias1 and bias2, or neither")
    normalisation.check_devices(views, hidden)
    count, stacks = _stacks(views, "w1", "w2", "bias1", "bias2")
    top_k, routes = _routes(views, hidden)
    one = {name: view for name, view in _of_one_expert(views, stacks).items() if name != OUT}

    def product(a: Argument, number: int, own: Options) -> list[Match]:
        request = product_of(one, own._replace(out_dtype=None), a, f"w{number}", b_is_transposed=True)
        return _matches(_with_bias(request, f"bias{number}"), own.epilogue)

    firsts = product(hidden, 1, options)
    shape = 1, firsts[0].gemm.width
    between = Argument(
        "the activation's result", hidden.view._replace(shape=shape, strides=dense_strides(shape))
    )
    seconds = {each.gemm: each for each in product(between, 2, options._replace(epilogue=None, switches=()))}
    out_n, out_dtype = next(iter(seconds)).n, normalisation.out_dtype_of(views, options, hidden.view.dtype)
    shared = routes | {C: output_of(views, (*hidden.view.shape[:-1], out_n), out_dtype, hidden.view.device)}
    columns = {"experts": count, "top_k": top_k, "chain": out_n, "out_dtype": out_dtype}
    matches = []
    for first in firsts:
        gemm = replace(first.gemm, **columns)  # type: ignore[arg-type]
        if second := seconds.get(replace(gemm.links[1], m=1, experts=None)):
            later = {
                chained_name(name): each
                for name, each in _stacked(second, stacks).items()
                if each.sources[0] in stacks
            }
            matches.append(first._replace(gemm=gemm, matrices=_stacked(first, stacks) | later | shared))
    if not matches:
        raise InputError(
            "both products need the same format, layout and type of bias, "
            f"and they are {firsts[0].gemm} and {next(iter(seconds))}"
        )
    return Reading(views, hidden, out_dtype, matches)


def _stacks(views: Views, *names: str) -> tuple[int, dict[str, View]]:
    """The number of experts, and the tensors of these arguments, which have one part for each."""
    if any(part_name(name, 1) in views for name in names):
        raise InputError("the experts' weights must be stacked in one tensor, not given as a list")
    stacks = {name: tensor_view(views, name) for name in views if name.partition(".")[0] in names}
    for name, view in stacks.items():
        is_data = name.partition(".")[0] in ("b", "w1", "w2") and not name.endswith((".scales", ".zeros"))
        wanted = 3 if is_data else 2 if name.startswith("bias") else max(len(view.shape), 1)
        if len(view.shape) != wanted or not all(view.shape):
            raise InputError(
                f"{name} must have {wanted} dimensions, the first for the experts and none of size 0, "
                f"and has the shape {view.shape}"
            )
    (first, count), *others = ((name, view.shape[0]) for name, view in stacks.items())
    for name, own in others:
        if own != count:
            raise InputError(f"{first} has {count} experts, and {name} has {own}")
    return count, stacks


def _of_one_expert(views: Views, stacks: Mapping[str, View]) -> Views:
    firsts = {
        name: each._replace(shape=each.shape[1:], strides=each.strides[1:]) for name, each in stacks.items()
    }
    return {**views, **firsts}


def _with_bias(request: Request, name: str) -> Request:
    steps = [("bias", (name,))] if name in request.views else []
    return replace(request, spellings=tuple(spellings_of(request.views, steps)))  # type: ignore[arg-type]


def _matches(request: Request, activation: str | None) -> list[Match]:
    """Those of one expert's product, with the activation last."""
    if activation is not None and activation not in ACTIVATIONS:
        raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    last = ACTIVATIONS.get(activation or "")
    spellings = (each._replace(epilogue=joined(each.epilogue, last)) for each in request.spellings)
    matches = matches_of(replace(request, spellings=tuple(spellings), has_batch=False))
    return [each for each in matches if each.gemm.a_layout == "mk"]


def _stacked(match: Match, stacks: Mapping[str, View]) -> dict[str, Matrix]:
    return {
        name: _for_each_expert(each, stacks[each.sources[0]]) if each.sources[0] in stacks else each
        for name, each in match.matrices.items()
    }


def _for_each_expert(matrix: Matrix, stack: View) -> Matrix:
    count, stride, view = stack.shape[0], stack.strides[0] * (stack.shape[0] > 1), matrix.view
    return matrix._replace(
        view=view._replace(shape=(count, *view.shape), strides=(stride, *view.strides)),
        sizes=(count, *matrix.sizes[1:]),
        strides=matrix.strides._replace(batch=stride) if matrix.strides and stride >= 0 else None,
    )


def _routes(views: Views, hidden: Argument) -> tuple[int, dict[str, Matrix]]:
    """The experts of a token, and the matrices of their ids and their weights."""
    ids, weights = (tensor_view(views, name) for name in (routing.IDS, routing.WEIGHTS))
    rows = hidden.view.shape[:-1]
    if ids.shape != weights.shape or ids.shape[:-1] != rows or not ids.shape[-1]:
        raise InputError(
            f"hidden is {sizes_text(hidden.view.shape)}, so {routing.IDS} and {routing.WEIGHTS} must both be "
            f"{sizes_text(rows)} by top_k, and are {sizes_text(ids.shape)} and {sizes_text(weights.shape)}"
        )
    if ids.dtype != INTEGER:
        raise InputError(f"{routing.IDS} must be int32 or int64, not {ids.dtype}")
    if weights.dtype not in (FLOAT, *HALVES):
        raise InputError(f"{routing.WEIGHTS} must be {' or '.join((FLOAT, *HALVES))}, not {weights.dtype}")
    factors = matrix_of(routing.WEIGHTS, weights._replace(dtype=FLOAT))
    return ids.shape[-1], {
        routing.IDS: matrix_of(routing.IDS, ids),
        routing.WEIGHTS: factors if weights.dtype == FLOAT else factors.needing_a_copy(),
    }
