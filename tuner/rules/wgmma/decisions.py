"""The decisions of a wgmma schedule, a row for each."""

from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any

from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import ceil_div
from tuner.rules.decisions import SWITCH, RuleDecisions, knob
from tuner.rules.wgmma import space
from tuner.rules.wgmma.demands import demands_of
from tuner.rules.wgmma.operand import Load as Load
from tuner.workload import Gemm, byte_width

RULE = "wgmma"
# The kernel divides by multiplying with a reciprocal, which is exact for up to this many tiles.
MAX_TILES = 2**21 - 1


class Store(IntEnum):
    TMA = 0  # through a staging buffer; it clips edges, and runs while the warp goes on
    PAIRS = 1  # straight from registers, which is soonest for a small tile. Single elements if swapped
    ELEMENTS = 2  # for rows at any alignment: a row's middle in aligned vectors, and its ends one by one


class Eviction(IntEnum):
    NORMAL = 0
    FIRST = 1
    LAST = 2


def _stores(gemm: Gemm, _: Gpu) -> tuple[Store, ...]:
    is_aligned = gemm.out_n * byte_width(gemm.out_dtype) % tma.ALIGNMENT_BYTES == 0
    return (Store.TMA, Store.PAIRS) if is_aligned else (Store.PAIRS, Store.ELEMENTS)


_LOADS, _STORES, _EVICTIONS = (range(len(kind)) for kind in (Load, Store, Eviction))
# Evict-last lines would outlast the benchmark's rotation, and in a model would crowd out other kernels' data.
_USEFUL_EVICTIONS = Eviction.NORMAL, Eviction.FIRST


@dataclass(frozen=True)
class Decisions(RuleDecisions):
    rule = RULE

    # Under 64 rows, the instruction's other rows are neither fetched nor stored.
    tile_m: int = knob(choices=space.tile_ms)
    tile_n: int = knob(choices=space.tile_ns)
    tile_k: int = knob(choices=space.tile_ks)
    stages: int = knob(legal=range(2, 33), choices=space.STAGES)
    _: KW_ONLY
    # N lies along the instruction's rows, and M along its columns.
    swap: int = knob(0, SWITCH, lambda gemm, _: demands_of(gemm).swaps, feature=0)
    consumers: int = knob(1, choices=(1, 2, 3), feature=1)  # warpgroups that multiply
    ping_pong: int = knob(0, choices=SWITCH, feature=2)  # consumers take whole tiles in turn
    cluster_m: int = knob(1, choices=space.down_m(1, 2, 4))  # blocks that share a tile of B
    cluster_n: int = knob(1, choices=(1, 2, 4))  # blocks that share a tile of A
    cluster_k: int = knob(1, range(1, 9), space.cluster_splits)  # blocks that split K in a cluster
    split_k: int = knob(1, range(1, 65), space.workspace_splits)  # clusters that split K, for a second kernel
    # All blocks share the K of the last wave's tiles, and a second kernel adds their sums.
    stream_k: int = knob(0, SWITCH, lambda gemm, _: (0,) if gemm.sums_in_order or gemm.experts else SWITCH)
    # Persistent blocks on each multiprocessor, or 0 for a block to each tile.
    residents: int = knob(1, range(9), (0, 1, 2), launch_only=True, feature=6)
    # Rows of tiles that run side by side, or with `group_columns`, columns.
    group_m: int = knob(8, range(1, MAX_TILES), space.down_m(1, 2, 4, 8, 16, 32), launch_only=True)
    group_columns: int = knob(0, SWITCH, space.group_directions, launch_only=True, feature=7)
    load_a: int = knob(Load.TMA, _LOADS, lambda gemm, _: space.loads(gemm, 0), feature=8)
    load_b: int = knob(Load.TMA, _LOADS, lambda gemm, _: space.loads(gemm, 1), feature=9)
    store: int = knob(Store.TMA, _STORES, _stores, feature=4)  # the sums of `split_k` always go by TMA
    defer_store: int = knob(0, SWITCH, feature=5)  # a tile is stored piece by piece during the next one
    store_buffers: int = knob(2, range(1, 9), (1, 2, 4), feature=3)  # staging buffers of each warp
    evict_a: int = knob(Eviction.NORMAL, _EVICTIONS, _USEFUL_EVICTIONS, launch_only=True, feature=10)
    evict_b: int = knob(Eviction.NORMAL, _EVICTIONS, _USEFUL_EVICTIONS, launch_only=True, feature=11)
    evict_c: int = knob(Eviction.NORMAL, _EVICTIONS, _USEFUL_EVICTIONS, launch_only=True, feature=12)
    dependent_launch: int = knob(0, SWITCH, launch_only=True)
    # The next kernel may start setting up after the last load, rather than the first.
    late_release: int = knob(0, SWITCH, launch_only=True, feature=14)
    # The bytes that the L2 fetches for a miss.
    promotion: int = knob(256, tma.PROMOTIONS, (128, 256), launch_only=True, feature=13)
    # A chain's middle stays in registers. Otherwise each of its links is a kernel.
    fused: int = knob(0, SWITCH, lambda gemm, _: (gemm.chain is not None,))
    # Steps of a constant B that are fetched before the wait: into the stages, and the rest into the L2.
    early_steps: int = knob(0, range(2**31), space.early_steps, feature=15)
    # Places along K at which neighbouring columns of tiles start, and from which they wrap.
    stagger: int = knob(1, range(1, 17), space.staggers)
    # The kernel spends shared memory and registers on starting and ending sooner.
    low_latency: int = knob(0, SWITCH, space.latencies)
    # The consumers call B's first step into the L2, while the producer waits for its tensor map.
    prefetch_b: int = knob(0, SWITCH, space.prefetches)
    # Only the tiles on and below the diagonal are summed, and those below are stored twice.
    mirror: int = knob(0, SWITCH, lambda gemm, _: range(1 + gemm.symmetric))
    # The consumers normalise their own rows of A, in place of a first kernel.
    fold_norm: int = knob(0, SWITCH, space.norm_folds)
    # Rows past a matrix are left out. A record also serves other M than it was timed at, so searches set it.
    clip_rows: int = knob(0, SWITCH, (1,))
    # All of a stage's quantised weights and scales are read before its first product.
    early_reads: int = knob(0, SWITCH, lambda gemm, _: range(1 + gemm.is_quantised))

    @property
    def slices(self) -> int:
        return self.cluster_k * self.split_k

    @property
    def receivers(self) -> int:
        """The blocks that add up a cluster's split: each has whole steps of columns, or the first has all."""
        return 1 if self.columns % (wgmma.COLUMN_STEP * self.cluster_k) else self.cluster_k

    @property
    def persistent(self) -> bool:
        return self.slices == 1 and self.residents > 0

    @property
    def sharers(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster_blocks(self) -> int:
        return self.sharers * self.cluster_k

    @property
    def rows(self) -> int:
        """The rows of the tile, as the instruction sees it."""
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def is_square(self) -> bool:
        """Whether a cluster's tile is."""
        return self.tile_m * self.cluster_m == self.tile_n * self.cluster_n

    def cluster_tiles(self, m: Any, n: Any) -> tuple[Any, Any]:
        """Down and across an output whose sizes are numbers or launch expressions."""
        return ceil_div(m, self.tile_m * self.cluster_m), ceil_div(n, self.tile_n * self.cluster_n)
