"""Schedules written out by hand."""

from tuner.rules.mma.decisions import Decisions as MmaDecisions
from tuner.rules.wgmma.layout import Decisions as WgmmaDecisions
from tuner.rules.wgmma.layout import Store
from tuner.workload import byte_width


def wgmma(tile_m, tile_n, tile_k, stages, **decisions):
    return WgmmaDecisions(tile_m, tile_n, tile_k, stages, **decisions).schedule


def mma(**decisions):
    return MmaDecisions(**decisions).schedule


def wgmma_variety(dtype):
    """Every part of the kernel, and every swizzle of its loads and stores."""
    k = 128 // byte_width(dtype)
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
        *wgmma_for_any_n(dtype),
    ]


def wgmma_for_any_n(dtype):
    k = 128 // byte_width(dtype)
    return [
        wgmma(128, 128, k, 5, consumers=2, ping_pong=1, cluster_m=2, store=Store.ELEMENTS),
        wgmma(32, 48, k, 3, store=Store.ELEMENTS, residents=0, dependent_launch=1),
        wgmma(128, 128, k, 4, cluster_k=8, store=Store.ELEMENTS),
        wgmma(48, 32, k, 4, cluster_m=2, split_k=3, dependent_launch=1),
        wgmma(128, 64, k, 3, consumers=2, cluster_k=2, split_k=4, dependent_launch=1),
    ]
