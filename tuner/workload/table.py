"""A workload's table of operands. Binding, guard bands, rotation, kernel parameters and exports follow it."""

from collections.abc import Iterator

from tuner.workload import routing, scaling
from tuner.workload.columns import FORMULA_COLUMNS, Columns
from tuner.workload.formula import FLOAT, INTEGER, Tensor
from tuner.workload.operand import (
    A_RMS,
    CHAINED,
    NEXT_A,
    NEXT_RMS,
    RMS_GROUP,
    A,
    B,
    C,
    Operand,
    Role,
    chained_name,
    part_name,
)
from tuner.workload.packing import scale_pitch


def operands_of(gemm: Columns) -> tuple[Operand, ...]:
    return tuple(dict.fromkeys((*_rows(gemm), *_of_a_split_norm(gemm))))


def _rows(gemm: Columns) -> Iterator[Operand]:
    if gemm.b_parts:
        return _in_parts(gemm)
    if gemm.experts is None:
        return _of_a_product(gemm)
    return _of_an_expert_layer(gemm) if gemm.is_expert_layer else _of_groups(gemm)


def _of_a_product(gemm: Columns) -> Iterator[Operand]:
    m, n, k, batch, is_nk = gemm.m, gemm.n, gemm.k, gemm.batch, gemm.b_layout == "nk"
    yield Operand(A, Role.FACTOR, gemm.dtype, m, k, batch, ("m", "k")).transposed_if(gemm.a_layout == "km")
    yield Operand(B, Role.FACTOR, gemm.b_dtype, k, n, batch, ("k", "n"), is_weight=True).transposed_if(is_nk)
    yield Operand(C, Role.OUTPUT, gemm.out_dtype, m, gemm.out_n, batch, ("m", ""))
    for name in gemm.scale_names:
        groups = max(k // (gemm.group_size or k), 1)
        yield Operand(name, Role.SCALE, gemm.dtype, groups, n, padding=scale_pitch(n) - n, is_weight=True)
    if gemm.block_scales:
        yield from _block_scales(gemm)
    if gemm.chain is not None:
        second = Operand(CHAINED, Role.FACTOR, gemm.dtype, gemm.width, gemm.chain, is_weight=True)
        yield second.transposed_if(is_nk)
    for column, rows, columns in zip(FORMULA_COLUMNS, "mkm", (k, n, gemm.width), strict=True):
        for tensor in gemm.formula(column).tensors if getattr(gemm, column) else ():
            yield _read_by_formula(gemm, column, tensor, rows, n if tensor.gated else columns)


def _of_a_split_norm(gemm: Columns) -> Iterator[Operand]:
    """These come last, and the outputs last of all."""
    m, n, by_m = gemm.m, gemm.n, ("m", "")
    if gemm.finishes_norm:
        yield Operand(A_RMS, Role.BLOCK_SCALE, FLOAT, m, max(gemm.k // RMS_GROUP, 1), axes=by_m)
    if gemm.starts_norm:
        yield from (_read_by_formula(gemm, "", each, "m", n) for each in gemm.next_formula.tensors)
        yield Operand(NEXT_A, Role.OUTPUT, gemm.dtype, m, n, axes=by_m)
        yield Operand(NEXT_RMS, Role.OUTPUT, FLOAT, m, max(n // RMS_GROUP, 1), axes=by_m)


def _block_scales(gemm: Columns) -> Iterator[Operand]:
    across, deep = (-(-size // scaling.BLOCK) for size in (gemm.n, gemm.k))
    if not gemm.quantise_a:
        scales = Operand(scaling.A_SCALES, Role.BLOCK_SCALE, FLOAT, gemm.m, deep, axes=("m", ""))
        yield scales._replace(is_timed_by_columns=True)
    yield Operand(scaling.B_SCALES, Role.BLOCK_SCALE, FLOAT, across, deep, is_weight=True)


def _read_by_formula(gemm: Columns, column: str, tensor: Tensor, row_axis: str, columns: int) -> Operand:
    """The operand for a formula's tensor. Only a matrix differs from one product of a batch to the next."""
    is_matrix, is_last = tensor.kind == "matrix", column == "epilogue" and gemm.chain is None
    return Operand(
        tensor.name,
        Role.ELEMENTWISE,
        tensor.dtype,
        rows=getattr(gemm, row_axis) if tensor.by_row else 1,
        columns=columns if tensor.by_column else 1,
        batch=gemm.batch if is_matrix else 1,
        axes=(row_axis if tensor.by_row else "", ""),
        is_weight=column == "b_prologue",
        may_be_output=is_last and is_matrix and tensor.dtype == gemm.out_dtype and not tensor.gated,
    )


def _in_parts(gemm: Columns) -> Iterator[Operand]:
    """The table of the joined workload, with each first part in its whole's place and the others last."""
    spanning = (each for each in gemm.formula().tensors if each.gated == gemm.is_gated)
    in_parts = {B, *(tensor.name for tensor in spanning if tensor.kind == "column")}
    for index, size in enumerate(gemm.part_sizes):
        for whole in _of_a_product(gemm.joined):
            if whole.name in in_parts:
                part = whole._replace(name=part_name(whole.name, index), axes=("", ""), part_of=whole.name)
                yield part._replace(rows=size) if whole.is_transposed else part._replace(columns=size)
            elif not index:
                yield whole


def _of_groups(gemm: Columns) -> Iterator[Operand]:
    """The weights, and each vector along the columns, become a batch with a matrix for each expert."""
    vectors = {tensor.name for tensor in gemm.tensors if tensor.kind == "column"}
    for each in _of_a_product(gemm):
        if each.is_weight or each.name in vectors:
            yield each._replace(batch=gemm.experts or 1, is_per_expert=True)
        else:
            yield each._replace(rows=gemm.pairs, axes=("", "")) if each.name == C and gemm.top_k else each
    yield Operand(routing.GROUP_ENDS, Role.INDEX, INTEGER, 1, gemm.experts or 1)
    if gemm.top_k:
        yield Operand(routing.PAIR_TOKENS, Role.INDEX, INTEGER, 1, gemm.pairs)


def _of_an_expert_layer(gemm: Columns) -> Iterator[Operand]:
    (a, b, _, *extras), second = map(operands_of, gemm.links)
    yield from (a, b, Operand(C, Role.OUTPUT, gemm.out_dtype, gemm.m, gemm.out_n, axes=("m", "")))
    yield from (each for each in extras if each.role is not Role.INDEX)
    for each in second:
        if each.is_per_expert:
            yield each._replace(name=chained_name(each.name), axes=("", ""))
    for name, role, dtype in (routing.IDS, Role.INDEX, INTEGER), (routing.WEIGHTS, Role.ELEMENTWISE, FLOAT):
        yield Operand(name, role, dtype, gemm.m, gemm.top_k or 1, axes=("m", ""))
