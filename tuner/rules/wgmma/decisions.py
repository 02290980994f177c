"""What a wgmma schedule decides."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tuner.plan import ceil_div
from tuner.rules.decisions import RuleDecisions

RULE = "wgmma"


class Load(IntEnum):
    TMA = 0
    COPIES = 1  # a warpgroup of cp.async, for rows aligned to 4 bytes or more
    REPACKED = 2  # a kernel before aligns the rows in the workspace, and TMA takes them from there


class Store(IntEnum):
    TMA = 0  # through a staging buffer; it clips edges, and runs while the warp goes on
    PAIRS = 1  # straight from registers, which is soonest for a small tile. Single elements if swapped
    ELEMENTS = 2  # for rows at any alignment: a row's middle in aligned vectors, and its ends one by one


class Eviction(IntEnum):
    NORMAL = 0
    FIRST = 1
    LAST = 2


@dataclass(frozen=True)
class Decisions(RuleDecisions):
    rule = RULE

    tile_m: int  # under 64, the instruction's other rows are neither fetched nor stored
    tile_n: int
    tile_k: int
    stages: int
    consumers: int = 1  # warpgroups that multiply
    ping_pong: int = 0  # consumers take whole tiles in turn, rather than a share of each
    cluster_m: int = 1  # blocks that share a tile of B
    cluster_n: int = 1  # blocks that share a tile of A
    group_m: int = 8
    store_buffers: int = 2  # for each warp, between its registers and the output
    dependent_launch: int = 0
    cluster_k: int = 1  # blocks of a cluster that split K, and sum through their shared memory
    split_k: int = 1  # clusters that split K, and whose sums a second kernel adds
    residents: int = 1  # persistent blocks on each multiprocessor; 0 for a block to each tile
    store: int = Store.TMA  # the partial sums of `split_k` always go by TMA
    defer_store: int = 0  # a tile waits in registers, and is stored piece by piece during the next one
    swap: int = 0  # N lies along the instruction's rows, and M along its columns
    group_columns: int = 0  # `group_m` counts columns of tiles
    stream_k: int = 0  # all blocks share the K of the last wave's tiles, and a second kernel adds their sums
    load_a: int = Load.TMA
    load_b: int = Load.TMA
    late_release: int = 0  # the next kernel may start setting up after the last load, rather than the first
    promotion: int = 256  # the bytes that the L2 fetches for a miss
    evict_a: int = Eviction.NORMAL
    evict_b: int = Eviction.NORMAL
    evict_c: int = Eviction.NORMAL
    early_steps: int = 0  # of a constant B, fetched before the wait: into the ring, and the rest into the L2
    fused: int = 0  # a chain's middle stays in registers; otherwise each of its links is a kernel
    stagger: int = 1  # places along K at which neighbouring columns of tiles start, and from which they wrap

    @property
    def slices(self) -> int:
        return self.cluster_k * self.split_k

    @property
    def persistent(self) -> bool:
        return self.slices == 1 and self.residents > 0

    @property
    def sharers(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def rows(self) -> int:
        """Of the tile, as the instruction sees it."""
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    def cluster_tiles(self, m: Any, n: Any) -> tuple[Any, Any]:
        """Down and across an output whose sizes are numbers or launch expressions."""
        return ceil_div(m, self.tile_m * self.cluster_m), ceil_div(n, self.tile_n * self.cluster_n)
