"""The family's decisions, and everything that follows from them: threads, registers and shared memory."""

import math
from dataclasses import dataclass
from enum import IntEnum

from tuner.intrinsics import tma, wgmma
from tuner.rules.decisions import RuleDecisions
from tuner.workload import Gemm, byte_width

RULE = "wgmma"
WARP_THREADS = 32
BARRIER_PAIR_BYTES = 16  # a stage's full and empty mbarriers
# Besides its accumulators, a consumer keeps addresses, counters and packed outputs.
CONSUMER_SPARE_REGISTERS = 40
ELEMENT_STORE_REGISTERS = 48  # the compiler keeps each row's offsets from tile to tile
# By the number of consumers: a thread's registers beside a lone producer warp, and the producer's and a
# consumer's after `setmaxnreg`, which needs a whole producer warpgroup.
REGISTERS_UNMOVED = {1: 248, 2: 168, 3: 128}
REGISTERS_MOVED = {2: (24, 240), 3: (32, 160)}


class Store(IntEnum):
    TMA = 0  # through a staging buffer; it clips edges, and runs while the warp goes on
    PAIRS = 1  # straight from registers, which is soonest for a small tile
    ELEMENTS = 2  # through a staging buffer, one by one, for rows at any alignment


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
    store: int = Store.TMA  # partial sums always go by TMA

    @property
    def slices(self) -> int:
        return self.cluster_k * self.split_k

    @property
    def persistent(self) -> bool:
        return self.slices == 1 and self.residents > 0


@dataclass(frozen=True)
class OperandTile:
    """One stage of an input: slabs side by side, each one TMA box of `rows` swizzled rows."""

    rows: int
    row_bytes: int
    element_bytes: int
    k_contiguous: bool
    sharers: int  # the blocks that each fetch a part and deliver it to all

    @property
    def width(self) -> int:
        return math.gcd(tma.MAX_SWIZZLE_BYTES, self.row_bytes)

    @property
    def slabs(self) -> int:
        return self.row_bytes // self.width

    @property
    def slab_bytes(self) -> int:
        return self.rows * self.width

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def box(self) -> tuple[int, int]:
        """Columns and rows."""
        return self.width // self.element_bytes, self.rows // self.sharers

    def offset(self, outer: int, k: int) -> int:
        """Where a wgmma operand starts, by its place along m or n and along k. Hardware adds the swizzle."""
        row, column = (outer, k) if self.k_contiguous else (k, outer)
        slab, byte = divmod(column * self.element_bytes, self.width)
        return slab * self.slab_bytes + row * self.width + byte


class Layout:
    """Shared memory holds the ring of stages, then the output's staging buffers, then the barriers."""

    def __init__(self, gemm: Gemm, decisions: Decisions) -> None:
        self.decisions = d = decisions
        self.instruction = wgmma.WGMMA[gemm.dtype]
        self.out_dtype = gemm.out_dtype
        size = byte_width(gemm.dtype)
        self.a = OperandTile(d.tile_m, d.tile_k * size, size, True, d.cluster_n)
        if gemm.b_layout == "nk":
            self.b = OperandTile(d.tile_n, d.tile_k * size, size, True, d.cluster_m)
        else:
            self.b = OperandTile(d.tile_k, d.tile_n * size, size, False, d.cluster_m)
        self.sharers = d.cluster_m * d.cluster_n
        self.cluster = self.sharers * d.cluster_k
        self.stage_bytes = self.a.bytes + self.b.bytes

        self.sharing_consumers = 1 if d.ping_pong else d.consumers
        self.consumer_rows = max(d.tile_m, wgmma.ROWS) // self.sharing_consumers
        self.accumulators = self.consumer_rows * d.tile_n // wgmma.WARPGROUP_THREADS
        self.store = Store.TMA if d.split_k > 1 else Store(d.store)
        self.registers = self.accumulators + CONSUMER_SPARE_REGISTERS
        self.registers += ELEMENT_STORE_REGISTERS if self.store is Store.ELEMENTS else 0
        self.moves_registers = self.registers > REGISTERS_UNMOVED[d.consumers]
        self.entry_registers = min(self.registers, REGISTERS_UNMOVED[d.consumers])
        self.consumer_warps = 4 * d.consumers
        producer_threads = wgmma.WARPGROUP_THREADS if self.moves_registers else WARP_THREADS
        self.threads = self.consumer_warps * WARP_THREADS + producer_threads

        self._lay_out_stores()
        self.staging_offset = d.stages * self.stage_bytes
        self.barrier_offset = self.staging_offset + self.staging_bytes
        self.shared_bytes = self.barrier_offset + (d.stages + 1) * BARRIER_PAIR_BYTES  # one more for the sums

    def _lay_out_stores(self) -> None:
        d, out_bytes = self.decisions, byte_width(self.out_dtype)
        self.store_bytes = wgmma.ACCUMULATOR_BYTES if d.split_k > 1 else out_bytes
        alignments = {Store.TMA: tma.ALIGNMENT_BYTES, Store.PAIRS: 2 * out_bytes, Store.ELEMENTS: out_bytes}
        self.out_alignment = out_bytes if d.split_k > 1 else alignments[self.store]
        self.store_columns = d.tile_n // d.cluster_k
        self.store_width = math.gcd(tma.MAX_SWIZZLE_BYTES, self.store_columns * self.store_bytes)
        self.store_buffers = {Store.TMA: d.store_buffers, Store.PAIRS: 0, Store.ELEMENTS: 1}[self.store]
        self.buffer_bytes = wgmma.WARP_ROWS * self.store_width
        self.storing_warps = d.tile_m // wgmma.WARP_ROWS if d.tile_m < wgmma.ROWS else self.consumer_warps
        self.sums_bytes = d.tile_m * d.tile_n * wgmma.ACCUMULATOR_BYTES if d.cluster_k > 1 else 0
        # The instruction reads 64 rows of A even where fewer are fetched, and they must exist.
        overread = max(wgmma.ROWS - d.tile_m, 0) * self.a.width - self.b.bytes
        self.staging_bytes = max(self.storing_warps * self.store_buffers * self.buffer_bytes, overread)

    @property
    def register_limit(self) -> int:
        """The most that a consumer thread can have."""
        consumers = self.decisions.consumers
        return REGISTERS_MOVED[consumers][1] if consumers > 1 else REGISTERS_UNMOVED[consumers]

    def most_stages(self, shared_limit: int) -> int:
        return (shared_limit - self.staging_bytes - BARRIER_PAIR_BYTES) // (
            self.stage_bytes + BARRIER_PAIR_BYTES
        )
