"""The schedules worth searching for a workload."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import ceil_div
from tuner.rules.family import Knobs
from tuner.rules.wgmma.layout import Decisions, Layout, Store
from tuner.rules.wgmma.legality import MULTICASTS, TILE_ROWS, roles
from tuner.workload import Gemm, byte_width

STAGES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24)
CLUSTER_SPLITS = (1, 2, 3, 4, 8)
WORKSPACE_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
LARGEST_TILE_AREA = 128 * 256
SEED_WAVE_ROWS = 2048  # a wave of tiles is then close to square, which keeps its inputs smallest
SEED_STAGES = 16
SEED_SLICE_STEPS = 2  # a shorter slice spends more on its partial sums than on its products


def knobs(gemm: Gemm, gpu: Gpu) -> Knobs:
    size, row_bytes = byte_width(gemm.dtype), gemm.n * byte_width(gemm.out_dtype)
    most_slices = min(
        2 * gpu.multiprocessors // ceil_div(gemm.m * gemm.n, LARGEST_TILE_AREA),
        gemm.k * size // (SEED_SLICE_STEPS * tma.MAX_SWIZZLE_BYTES),
    )
    if row_bytes % tma.ALIGNMENT_BYTES == 0:
        stores: tuple[int, ...] = (Store.TMA, Store.PAIRS)
    else:
        stores = (Store.ELEMENTS,) if gemm.n % 2 else (Store.PAIRS, Store.ELEMENTS)
    return {
        "tile_m": _up_to_cover(TILE_ROWS, gemm.m),
        "tile_n": _up_to_cover(tuple(range(16, wgmma.MAX_COLUMNS + 1, 16)), gemm.n),
        "tile_k": _up_to_cover(tuple(row_bytes // size for row_bytes in (128, 256, 512)), gemm.k),
        "stages": STAGES,
        "consumers": (1, 2, 3),
        "ping_pong": (0, 1),
        "cluster_m": (1, 2) if gemm.m > wgmma.ROWS else (1,),
        "cluster_n": (1, 2),
        "cluster_k": tuple(split for split in CLUSTER_SPLITS if split <= max(most_slices, 1)),
        "split_k": tuple(split for split in WORKSPACE_SPLITS if split <= max(most_slices // 4, 1)),
        "residents": (0, 1, 2),
        "group_m": _up_to_cover((1, 2, 4, 8, 16, 32), ceil_div(gemm.m, wgmma.ROWS)),
        "store": tuple(map(int, stores)),
        "store_buffers": (1, 2, 4) if Store.TMA in stores else (1,),
        "dependent_launch": (0, 1),
    }


def seeds(gemm: Gemm, gpu: Gpu) -> Iterator[Decisions]:
    choices = knobs(gemm, gpu)
    common = {
        "store": choices["store"][0],
        "store_buffers": min(2, max(choices["store_buffers"])),
        "dependent_launch": 1,
    }
    for tile_m, tile_n, tile_k in itertools.product(choices["tile_m"], choices["tile_n"], choices["tile_k"]):
        for consumers, ping_pong in roles(tile_m):
            plain = Decisions(tile_m, tile_n, tile_k, 2, consumers, ping_pong, **common)
            shared = [
                replace(plain, cluster_m=m, cluster_n=n) for m, n in MULTICASTS if m in choices["cluster_m"]
            ]
            split = [] if ping_pong else list(_splits(gemm, plain, choices, gpu))
            yield from (_completed(gemm, decisions, choices, gpu) for decisions in (*shared, *split))


def _splits(gemm: Gemm, plain: Decisions, choices: Knobs, gpu: Gpu) -> Iterator[Decisions]:
    """For each size of cluster, the splits that give every block a multiprocessor of its own."""
    tiles = ceil_div(gemm.m, plain.tile_m) * ceil_div(gemm.n, plain.tile_n)
    most_slices = min(gpu.multiprocessors // tiles, ceil_div(gemm.k, plain.tile_k) // SEED_SLICE_STEPS)
    for cluster_k in choices["cluster_k"]:
        if cluster_k <= most_slices and plain.tile_n % (16 * cluster_k) == 0:
            most = max(split for split in choices["split_k"] if split * cluster_k <= most_slices)
            yield from (
                replace(plain, cluster_k=cluster_k, split_k=split)
                for split in sorted({1, most})
                if split * cluster_k > 1
            )


def _completed(gemm: Gemm, decisions: Decisions, choices: Knobs, gpu: Gpu) -> Decisions:
    height = decisions.tile_m * decisions.cluster_m
    fitting = Layout(gemm, decisions).most_stages(gpu.architecture.block_shared_bytes)
    useful = max(ceil_div(gemm.k, decisions.tile_k * decisions.slices), 4)
    return replace(
        decisions,
        stages=max((stages for stages in STAGES if stages <= min(fitting, useful, SEED_STAGES)), default=2),
        group_m=min(choices["group_m"], key=lambda group: abs(group * height - SEED_WAVE_ROWS)),
    )


def _up_to_cover(choices: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The choices up to the first that covers `size`."""
    return choices[: 1 + sum(choice < size for choice in choices)]
