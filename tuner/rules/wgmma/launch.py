"""The launches of a wgmma schedule. Sizes and pitches are all run-time values."""

from collections.abc import Iterator
from dataclasses import replace

from tuner.intrinsics import tma
from tuner.plan import (
    Argument,
    Call,
    Expr,
    Guard,
    IntExpr,
    Launch,
    Plan,
    Scalar,
    Strided,
    TensorMap,
    aligned,
    ceil_div,
    maximum,
    minimum,
)
from tuner.rules.wgmma.decisions import MAX_TILES, Decisions, Load, Store
from tuner.rules.wgmma.layout import EDGE, UP, WARP_THREADS, Layout
from tuner.rules.wgmma.workspace import (
    Matrix,
    Workspace,
    matrix_of,
    repacked_tiles,
    repacking_runs,
    unit_bytes,
)
from tuner.workload import Gemm, Operand, Role, byte_width
from tuner.workload.operand import A_RMS, NEXT_A

REPACK_NAME, PRODUCT_NAME, SUM_NAME = "wgmma_repack", "wgmma_gemm", "wgmma_sum"
SHORT_THREADS = 128  # of a block of the kernels before and after the product
SHARE_ELEMENTS = 8  # that a thread adds up after stream-K
# Tiles, clusters and slices overhang a matrix, and their 32-bit coordinates must not wrap.
MAX_SIZE = 2**31 - 2**19
MAX_SPLIT_ELEMENTS = 2**24  # of the output, which a split multiplies in the workspace
MAX_STREAM_STEPS = 2**20  # of a tile, so that a wave's fit in 32 bits
MAX_GATHERED_PITCH = 2**32 - 1  # in bytes, so that a row's address takes one instruction
MAX_GRID_BATCH = 2**16 - 1  # of the kernels before and after the product, which lay it along y


def launch_plan(layout: Layout) -> Plan:
    d, workspace = layout.decisions, Workspace(layout)
    steps = [_repack(layout, workspace)] if repacked_tiles(layout) else []
    steps.append(_product(layout, workspace))
    if d.split_k > 1:
        steps.append(_slice_sum(layout, workspace))
    elif d.stream_k:
        steps.append(_share_sum(layout, workspace))
    return Plan(tuple(steps), tuple(_guards(layout, workspace)), workspace.bytes)


def _product(layout: Layout, workspace: Workspace) -> Launch:
    d, matrices = layout.decisions, workspace.loaded
    evictions = {"a": d.evict_a, "b": d.evict_b, "c": d.evict_c}
    arguments: tuple[Argument, ...] = (
        *_maps(layout, matrices),
        *(scalar for name, matrix in matrices.items() for scalar in matrix.scalars(name)),
        *(Scalar(f"{name}_policy", tma.CACHE_POLICIES[each], 64) for name, each in evictions.items()),
        Scalar("late_release", d.late_release),
        Scalar("early_steps", d.early_steps),
        Scalar("slice_rows", workspace.slice_rows),
        Scalar("partials", workspace.partials, 64),
        Scalar("m", Call.m),
        Scalar("width", layout.width),
        Scalar("depth", Call.k),
        *layout.scheduler.parameters(),
        *formula_arguments(layout.gemm),
    )
    return Launch(
        entry=f"{PRODUCT_NAME}_kernel",
        grid=layout.scheduler.grid(),
        block=(layout.threads, 1, 1),
        arguments=arguments,
        shared_bytes=layout.shared_bytes,
        cluster=layout.cluster,
        dependent=bool(d.dependent_launch),
    )


def _repack(layout: Layout, workspace: Workspace) -> Launch:
    arguments: list[Scalar] = []
    warps: list[Expr] = []
    for tile in repacked_tiles(layout):
        source, name = workspace.given[tile.name], tile.name
        row_runs, runs = repacking_runs(tile, source)
        arguments += (*source.scalars(name), *workspace.loaded[name].scalars(f"packed_{name}"))
        arguments += (Scalar(f"{name}_row_runs", row_runs), Scalar(f"{name}_runs", runs))
        warps.append(runs)
    return _short(
        REPACK_NAME,
        layout,
        (ceil_div(sum(warps[1:], warps[0]), SHORT_THREADS // WARP_THREADS), _batch(layout), 1),
        *arguments,
    )


def _slice_sum(layout: Layout, workspace: Workspace) -> Launch:
    partials = workspace.loaded["c"]
    return _short(
        SUM_NAME,
        layout,
        (ceil_div(Call.m * layout.width, SHORT_THREADS), _batch(layout), 1),
        Scalar("partials", partials.address, 64),
        Scalar("slice_bytes", workspace.slice_rows * partials.pitch, 64),
        Scalar("partial_pitch", partials.pitch, 64),
        Scalar("partial_batch_stride", partials.batch_stride or 0, 64),
        *workspace.given["c"].scalars("c"),
        *formula_arguments(layout.gemm),
    )


def share_runs(d: Decisions) -> int:
    """The blocks that add up one tile after stream-K."""
    return ceil_div(d.tile_m * d.tile_n, SHARE_ELEMENTS * SHORT_THREADS)


def _share_sum(layout: Layout, workspace: Workspace) -> Launch:
    scheduler = layout.scheduler
    grid = share_runs(layout.decisions), layout.cluster, maximum(scheduler.tiles - scheduler.whole_tiles, 1)
    arguments = (
        Scalar("partials", workspace.partials, 64),
        *workspace.given["c"].scalars("c"),
        *layout.scheduler.parameters(),
        *formula_arguments(layout.gemm),
    )
    return _short(SUM_NAME, layout, grid, *arguments)


def _short(name: str, layout: Layout, grid: tuple[IntExpr, IntExpr, IntExpr], *arguments: Scalar) -> Launch:
    d = layout.decisions
    return Launch(
        f"{name}_kernel", grid, (SHORT_THREADS, 1, 1), arguments, dependent=bool(d.dependent_launch)
    )


def _batch(layout: Layout) -> IntExpr:
    return Call.batch if layout.is_batched else 1


def formula_arguments(gemm: Gemm) -> Iterator[Scalar]:
    """Yields the arguments that `Tensors` reads. They go by number, as a user's name may be any word."""
    for index, extra in enumerate(gemm.extras):
        address, *strides = Call.operand(extra.name)
        for part, value in enumerate((address, *(stride * byte_width(extra.dtype) for stride in strides))):
            yield Scalar(f"extra{index}_{Strided._fields[part]}", value, 64)
    for index, name in enumerate(gemm.numbers):
        yield Scalar(f"number{index}", Call.number(name))


def _mapped_extras(layout: Layout) -> list[Operand]:
    """The extras that TMA loads."""
    return [extra for extra in layout.gemm.extras if extra.role in (Role.FACTOR, Role.SCALE)]


def _maps(layout: Layout, matrices: dict[str, Matrix]) -> Iterator[TensorMap]:
    """Describes all that TMA loads or stores. A factor is loaded as B is, and scales are not swizzled."""
    d, gemm = layout.decisions, layout.gemm
    for tile in layout.operands:
        views = {tile.name: matrices[tile.name]}
        if tile.name == "b" and layout.has_alternate_rows:
            views = dict(zip(("b", UP), _alternate_rows(matrices["b"]), strict=True))
        for name, matrix in views.items() if tile.load != Load.COPIES else ():
            plain = _map(layout, name, matrix, tile.element_bytes, tile.box)
            yield (whole := replace(plain, rounds_to_tf32=gemm.compute_dtype == "tf32"))
            if layout.clips(tile):
                rows = 1 if layout.has_one_row(tile) else (matrix.rows - 1) % tile.box[1] + 1
                yield replace(whole, name=f"{name}{EDGE}_map", box=(tile.box[0], rows, *whole.box[2:]))
    for each in filter(None, (layout, layout.mirrored)) if layout.store is Store.TMA else ():
        for piece in dict.fromkeys(each.pieces):
            name, box = f"{each.output_name}{piece}", each.store_box(piece)
            plain = _map(layout, name, matrices["c"], layout.store_bytes, box)
            yield _as_a_window(plain, matrices["c"]) if gemm.experts else plain
    for extra in _mapped_extras(layout):
        box = layout.b.box if extra.role is Role.FACTOR else (d.tile_n, layout.scale_rows)
        swizzled = _map(layout, extra.name, matrix_of(extra), byte_width(extra.dtype), box)
        yield swizzled if extra.role is Role.FACTOR else replace(swizzled, swizzle_bytes=0)


def _map(layout: Layout, name: str, matrix: Matrix, element_bytes: int, box: tuple[int, int]) -> TensorMap:
    width, promotion = box[0] * element_bytes, layout.decisions.promotion
    swizzle = width if width > tma.ALIGNMENT_BYTES else 0
    sizes, stride = (matrix.columns, matrix.rows), matrix.batch_stride
    flat = TensorMap(
        f"{name}_map", matrix.address, element_bytes, sizes, (matrix.pitch,), box, swizzle, promotion
    )
    if stride is None:
        return flat
    # A matrix that the whole batch shares is a batch of one, and the kernel asks for no other.
    experts, is_own = layout.gemm.experts, minimum(stride, 1)
    count = (is_own * (experts - 1) if experts else (Call.batch - 1) * is_own) + 1
    strides = matrix.pitch, maximum(stride, tma.ALIGNMENT_BYTES)
    return replace(flat, sizes=(*sizes, count), stride_bytes=strides, box=(*box, 1))


def _alternate_rows(matrix: Matrix) -> tuple[Matrix, Matrix]:
    even = matrix._replace(pitch=matrix.pitch * 2, rows=matrix.rows // 2)
    return even, even._replace(address=matrix.address + matrix.pitch)


def _as_a_window(flat: TensorMap, matrix: Matrix) -> TensorMap:
    """Lets TMA clip a box at any row. Matrix number r is the box's height of rows that end before row r.

    The first ones start before the output, but no store names a row there.
    """
    height = flat.box[1]
    return replace(
        flat,
        address=matrix.address - matrix.pitch * height,
        sizes=(matrix.columns, height, matrix.rows + 1),
        stride_bytes=(matrix.pitch, matrix.pitch),
        box=(*flat.box, 1),
    )


def _aligned(name: str, matrix: Matrix, alignment: int) -> Iterator[Guard]:
    yield from aligned(name, matrix.address, matrix.pitch, alignment)
    if matrix.batch_stride is not None:
        is_aligned = (matrix.batch_stride % alignment).equals(0)
        yield Guard(is_aligned, f"{name}'s matrices a multiple of {alignment} bytes apart")


def _guards(layout: Layout, workspace: Workspace) -> Iterator[Guard]:
    d, gemm, scheduler = layout.decisions, layout.gemm, layout.scheduler
    for tile in layout.operands:
        matrix = workspace.given[tile.name]
        alignment = unit_bytes(tile) if tile.load == Load.REPACKED else tile.alignment
        yield from _aligned(tile.name, matrix, alignment)
        if tile.load != Load.TMA:
            is_whole = (matrix.columns * tile.element_bytes % alignment).equals(0)
            yield Guard(is_whole, f"{tile.name}'s rows a multiple of {alignment} bytes long")
    yield from _aligned("the output", workspace.given["c"], layout.out_alignment)
    for extra in _mapped_extras(layout):
        yield from _aligned(extra.name, matrix_of(extra), tma.ALIGNMENT_BYTES)
    if gemm.top_k:
        rows, pitch = workspace.given["c"].rows, workspace.given["a"].pitch
        yield Guard(rows.at_most(MAX_SIZE), f"at most {MAX_SIZE} rows in the output")
        yield Guard(pitch.at_most(MAX_GATHERED_PITCH), f"a's rows at most {MAX_GATHERED_PITCH} bytes apart")
    extras = {each.name: each for each in gemm.extras}
    if gemm.starts_norm:
        yield from _aligned(NEXT_A, matrix_of(extras[NEXT_A]), 2 * byte_width(gemm.dtype))
    if gemm.finishes_norm:
        yield from _aligned(A_RMS, matrix_of(extras[A_RMS]), tma.ALIGNMENT_BYTES)
        yield Guard(Call.operand(A_RMS).column_stride.equals(1), f"{A_RMS} to have contiguous rows")
    if gemm.is_gated or gemm.splits_norm or _mapped_extras(layout):
        yield Guard(Call.n.equals(gemm.n) * Call.k.equals(gemm.k), f"N to be {gemm.n} and K to be {gemm.k}")
    if d.fold_norm:
        yield Guard(Call.k.equals(gemm.k), f"K = {gemm.k}")
    if d.mirror:
        yield Guard(Call.m.equals(Call.n), "M to be N")
    yield Guard(scheduler.tiles.at_most(MAX_TILES), f"at most {MAX_TILES} tiles")
    if layout.is_batched and (d.split_k > 1 or repacked_tiles(layout)):
        yield Guard(Call.batch.at_most(MAX_GRID_BATCH), f"a batch of at most {MAX_GRID_BATCH}")
    if layout.stores_pairs and not d.fused:
        yield Guard((layout.width % 2).equals(0), "N to be even")
    if d.split_k > 1:
        yield Guard((Call.m * Call.n).at_most(MAX_SPLIT_ELEMENTS), f"at most {MAX_SPLIT_ELEMENTS} outputs")
    if d.defer_store:
        steps = layout.consumer_pieces
        yield Guard((scheduler.k_steps.at_most(steps - 1)).equals(0), f"at least {steps} steps along K")
    if d.stream_k:
        yield Guard(scheduler.k_steps.at_most(MAX_STREAM_STEPS), f"at most {MAX_STREAM_STEPS} steps along K")
