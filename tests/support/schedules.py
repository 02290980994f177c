"""Schedules written out by hand."""

import itertools

from tuner.rules.mma.decisions import Decisions as MmaDecisions
from tuner.rules.wgmma.decisions import Decisions as WgmmaDecisions
from tuner.rules.wgmma.decisions import Load, Store
from tuner.rules.wgmma.operand import possible_loads
from tuner.workload import byte_width


def wgmma(tile_m, tile_n, tile_k, stages, **decisions):
    """It clips rows, as every searched schedule does."""
    return WgmmaDecisions(tile_m, tile_n, tile_k, stages, **{"clip_rows": 1} | decisions).schedule


def mma(**decisions):
    return MmaDecisions(**decisions).schedule


def wgmma_variety(dtype):
    """Every part of the kernel, and every swizzle of its loads and stores."""
    k = 128 // byte_width(dtype)
    odd = 0 if "int" in dtype else 8  # the integer instruction has fewer widths
    return [
        wgmma(16, 32, 2 * k, 16, dependent_launch=1),
        wgmma(16, 16, k, 2, cluster_n=2, store_buffers=1),
        wgmma(48, 48, 4 * k, 3, group_m=2, cluster_m=2),
        wgmma(64, 128, 2 * k, 4, store_buffers=4, group_m=1),
        wgmma(64, 80, k, 7, consumers=2, ping_pong=1, dependent_launch=1),
        wgmma(128, 96, k, 5, cluster_n=2),
        wgmma(128, 128, k, 6, consumers=2, ping_pong=1, cluster_m=2, dependent_launch=1),
        wgmma(128, 192, k, 4, consumers=2, ping_pong=1, cluster_n=2, group_m=4),
        wgmma(128, 256, k, 4, consumers=2, cluster_m=2, dependent_launch=1),
        wgmma(192, 144, k, 4, consumers=3),
        wgmma(192, 192, k, 3, consumers=3, cluster_m=2),
        wgmma(256, 192, k, 3, consumers=2, cluster_n=2, group_m=32),
        wgmma(64, 32, k, 4, store=Store.PAIRS, residents=2, dependent_launch=1),
        wgmma(16, 64, 2 * k, 4, cluster_k=4, store=Store.PAIRS, dependent_launch=1),
        wgmma(128, 256, k, 4, consumers=2, cluster_k=2),
        wgmma(64, 96, k, 4, cluster_k=3, dependent_launch=1),
        wgmma(8, 64, 2 * k, 6, swap=1, evict_b=1, dependent_launch=1),
        wgmma(144 + odd, 128, k, 4, swap=1, consumers=2, cluster_m=2, group_columns=1, evict_c=1),
        wgmma(80 + odd, 128, k, 5, swap=1, consumers=2, ping_pong=1, store_buffers=1, late_release=1),
        wgmma(96, 192, k, 4, swap=1, consumers=3, cluster_m=2, cluster_n=2, residents=0),
        wgmma(96, 64, k, 4, swap=1, cluster_k=4, dependent_launch=1),
        wgmma(64, 112, k, 4, cluster_m=4, residents=0, evict_a=2, promotion=0),
        wgmma(64 + odd, 128, k, 5, swap=1, cluster_m=2, cluster_n=4, promotion=128),
        wgmma(128, 96, k, 4, consumers=2, cluster_m=2, defer_store=1, dependent_launch=1),
        wgmma(24, 128, k, 4, swap=1, defer_store=1, store_buffers=1),
        wgmma(64, 64, k, 4, cluster_n=4, group_columns=1, group_m=2),
        wgmma(128, 256, k, 4, consumers=2, cluster_m=2, stream_k=1, dependent_launch=1),
        wgmma(32 + odd, 128, k, 4, swap=1, stream_k=1, residents=2, load_b=Load.COPIES),
        wgmma(64, 80, 2 * k, 4, load_a=Load.COPIES, load_b=Load.COPIES, dependent_launch=1),
        wgmma(208, 256, k, 3, swap=1, consumers=2, cluster_n=2, dependent_launch=1),
        wgmma(128, 208, k, 4, consumers=2, ping_pong=1),
        wgmma(8, 64, k, 5, swap=1, consumers=2, ping_pong=1, cluster_n=4, stagger=4, dependent_launch=1),
        wgmma(64, 48, k, 4, cluster_m=2, cluster_n=2, group_columns=1, stagger=3),
        wgmma(64, 32, k, 4, stream_k=1, load_a=Load.COPIES, stagger=16),
        *wgmma_for_any_n(dtype),
    ]


def wgmma_for_any_n(dtype):
    k = 128 // byte_width(dtype)
    return [
        wgmma(128, 128, k, 5, consumers=2, ping_pong=1, cluster_m=2, store=Store.ELEMENTS),
        wgmma(32, 48, k, 3, store=Store.ELEMENTS, residents=0, dependent_launch=1),
        wgmma(128, 128, k, 5, cluster_k=8, store=Store.ELEMENTS),
        wgmma(48, 32, k, 4, cluster_m=2, split_k=3, dependent_launch=1),
        wgmma(128, 64, k, 3, consumers=2, cluster_k=2, split_k=4, dependent_launch=1),
        wgmma(128, 256, k, 4, consumers=2, cluster_n=2, store=Store.ELEMENTS, dependent_launch=1),
        wgmma(48, 80, k, 3, store=Store.ELEMENTS, stream_k=1, store_buffers=1, dependent_launch=1),
        wgmma(24, 128, k, 5, swap=1, store=Store.PAIRS, load_a=Load.REPACKED, load_b=Load.REPACKED),
        wgmma(16, 64, k, 4, swap=1, split_k=6, late_release=1, dependent_launch=1),
        wgmma(16, 32, k, 3, cluster_k=2, split_k=2, stagger=2),
    ]


def wgmma_for_any_rows(gemm):
    """Each pair of loaders that can take the inputs, under both orientations and both kinds of split."""
    k = 128 // byte_width(gemm.dtype)
    tilings = [
        wgmma(48, 64, k, 3, store=Store.ELEMENTS, dependent_launch=1),
        wgmma(24, 128, k, 4, swap=1, store=Store.PAIRS, cluster_k=3),
        wgmma(64, 32, 2 * k, 2, split_k=2, dependent_launch=1),
    ]
    loads = itertools.product(*possible_loads(gemm))
    return [tilings[index % 3].but(load_a=a, load_b=b) for index, (a, b) in enumerate(loads)] + [
        tiling.but(load_a=Load.REPACKED, load_b=Load.REPACKED) for tiling in tilings
    ]


def wgmma_early_loads():
    """For a constant B of 16 bits: less than the pipeline, more than it, and more than there is of K."""
    return [
        wgmma(64, 24, 64, 4, early_steps=2, dependent_launch=1),
        wgmma(64, 120, 64, 4, early_steps=8, cluster_m=2, dependent_launch=1),
        wgmma(16, 64, 64, 8, swap=1, cluster_n=4, early_steps=64, dependent_launch=1),
        wgmma(16, 64, 128, 5, swap=1, early_steps=64, cluster_k=2, dependent_launch=1),
        wgmma(128, 128, 64, 4, early_steps=4, stream_k=1, load_a=Load.REPACKED, dependent_launch=1),
        wgmma(16, 64, 64, 4, swap=1, cluster_n=2, early_steps=8, stagger=8, dependent_launch=1),
    ]


def wgmma_for_block_scales():
    """The largest tiles, each way that scales lie along a tile, and each way to divide K."""
    early = {"early_steps": 4, "dependent_launch": 1}
    return [
        wgmma(128, 192, 128, 4, consumers=2, cluster_m=2, **early),
        wgmma(256, 128, 128, 4, consumers=2, cluster_n=2, store_buffers=1),
        wgmma(192, 128, 128, 4, consumers=3),
        wgmma(128, 176, 128, 4, consumers=2, stream_k=1),
        wgmma(128, 64, 256, 4, cluster_k=2),
        wgmma(128, 128, 128, 4, consumers=2, ping_pong=1, stagger=2),
        wgmma(16, 16, 512, 4, low_latency=1, **early),
        wgmma(16, 64, 256, 4, swap=1, cluster_k=2, split_k=2, **early),
        wgmma(64, 128, 128, 4, swap=1, consumers=2, defer_store=1),
    ]
