"""Computes the choices worth searching, for the decisions whose choices depend on the workload."""

from tuner.floor import floor_us, math_floor_us
from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import ceil_div
from tuner.rules.decisions import Choices, at_most
from tuner.rules.groups import tallest_group, tile_rows
from tuner.rules.layer_products import gathers, is_settled
from tuner.rules.wgmma.demands import keeps_to_a_part, may_stagger
from tuner.rules.wgmma.operand import Load, instruction_of, stored_inputs
from tuner.workload import Gemm, byte_width

FULL_ROWS = (64, 128, 192, 256)
TILE_ROWS = (16, 32, 48, *FULL_ROWS)
STAGES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24)
WORKSPACE_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# On an H200, blocks that read the same columns of rows so far apart get up to 7% less from the memory.
# Elsewhere a stagger gained 1% at most, and it cost up to 30% where many blocks share much of A.
CROWDED_PITCH_BYTES = 8192
LEAST_N_TO_AN_M = 8  # for a stagger, under which blocks no longer ask for a part of A at the same time
LOW_LATENCY_US = 50  # a longer kernel gains under 1% from what shortens its start and its end
MOST_FOLDED_ROWS = 16  # of a tile whose block normalises them itself
# A lone row has code of its own, and a few are read at once. With more, a first kernel is faster.
FOLDED_M = 1, 4
LARGEST_TILE_AREA = 128 * 256
LEAST_SLICE_STEPS = 2  # a shorter slice spends more on its partial sums than on its products


def tile_ms(gemm: Gemm, gpu: Gpu) -> list[int]:
    """Swapped, each block of a cluster's split adds up whole steps of columns, however few the rows are."""
    rows = tallest_group(gemm)
    columns = max(rows, wgmma.COLUMN_STEP * cluster_splits(gemm, gpu)[-1]) if gemm.experts else rows
    return sorted({*up_to_cover(TILE_ROWS, rows), *up_to_cover(instruction_of(gemm).columns, columns)})


def tile_ns(gemm: Gemm, _: Gpu) -> list[int]:
    widest = ceil_div(gemm.width, 16) * 16 if gemm.chain or byte_width(gemm.out_dtype) == 1 else gemm.width
    widths = {*up_to_cover(FULL_ROWS, gemm.width), *up_to_cover(instruction_of(gemm).columns, widest)}
    return sorted(width for width in widths if keeps_to_a_part(gemm, width))


def tile_ks(gemm: Gemm, _: Gpu) -> tuple[int, ...]:
    depths = tuple(row_bytes // byte_width(gemm.dtype) for row_bytes in (128, 256, 512))
    return up_to_cover((64, 128, 256, 512) if gemm.is_quantised else depths, gemm.k)


def down_m(*counts: int) -> Choices:
    """Offers these counts of tiles, up to the first that covers M."""
    return lambda gemm, _: up_to_cover(counts, ceil_div(tallest_group(gemm), wgmma.ROWS))


def cluster_splits(gemm: Gemm, gpu: Gpu) -> tuple[int, ...]:
    return at_most((1, 2, 3, 4, 8), _most_slices(gemm, gpu))


def workspace_splits(gemm: Gemm, gpu: Gpu) -> tuple[int, ...]:
    return (1,) if gemm.experts else at_most(WORKSPACE_SPLITS, _most_slices(gemm, gpu) // 4)


def _most_slices(gemm: Gemm, gpu: Gpu) -> int:
    tiles = ceil_div(gemm.batch * gemm.m * gemm.n, LARGEST_TILE_AREA)
    if gemm.experts:
        tiles = int(tile_rows(gemm, FULL_ROWS[1]) * ceil_div(gemm.n, wgmma.MAX_COLUMNS))
    return (not gemm.sums_in_order) * min(
        2 * gpu.multiprocessors // tiles,
        gemm.k * byte_width(gemm.dtype) // (LEAST_SLICE_STEPS * tma.MAX_SWIZZLE_BYTES),
    )


def group_directions(gemm: Gemm, _: Gpu) -> tuple[int, ...]:
    return (0, 1) if min(gemm.m, gemm.n) > wgmma.MAX_COLUMNS and not gemm.experts else (0,)


def loads(gemm: Gemm, operand: int) -> tuple[Load, ...]:
    """The ways to load A (0) or B (1). Nothing beats TMA on rows that start at whole lines."""
    stored = stored_inputs(gemm)[operand]
    return (
        (Load.TMA,) if Load.TMA in stored.loads and stored.row_bytes % tma.LINE_BYTES == 0 else stored.loads
    )


def early_steps(gemm: Gemm, _: Gpu) -> tuple[int, ...]:
    is_possible = is_settled(gemm) and not gathers(gemm) if gemm.experts else gemm.constant_b
    return (0, 2, 4, 8, 16, 32, 64) if is_possible else (0,)


def staggers(gemm: Gemm, gpu: Gpu) -> tuple[int, ...]:
    _, b = stored_inputs(gemm)
    rows = max(tallest_group(gemm), wgmma.ROWS)
    waits_for_b = streams_from_memory(gemm, gpu) and gemm.width >= LEAST_N_TO_AN_M * rows
    is_crowded = waits_for_b and b.k_contiguous and b.row_bytes % CROWDED_PITCH_BYTES == 0
    return (1, 2, 4, 8) if is_crowded and may_stagger(gemm) else (1,)


def latencies(gemm: Gemm, gpu: Gpu) -> tuple[int, ...]:
    return (0, 1) if floor_us(gemm, gpu) < LOW_LATENCY_US else (0,)


def prefetches(gemm: Gemm, gpu: Gpu) -> tuple[int, ...]:
    """Offers the prefetch where B comes from memory. A constant one has early loads, which do more."""
    is_useful = streams_from_memory(gemm, gpu) and not (gemm.constant_b or gemm.b_parts or gemm.experts)
    return latencies(gemm, gpu) if is_useful else (0,)


def norm_folds(gemm: Gemm, gpu: Gpu) -> tuple[int, ...]:
    return latencies(gemm, gpu) if gemm.is_normalised and gemm.m <= FOLDED_M[-1] else (0,)


def streams_from_memory(gemm: Gemm, gpu: Gpu) -> bool:
    return floor_us(gemm, gpu) > math_floor_us(gemm, gpu)


def up_to_cover(choices: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The choices up to the first that covers `size`."""
    return choices[: 1 + sum(choice < size for choice in choices)]
