"""Everything that follows from the decisions: threads, registers and shared memory."""

import copy
import functools
import itertools

from tuner.intrinsics import Value, tma, wgmma
from tuner.plan import Call, Expr, ceil_div
from tuner.rules import groups
from tuner.rules.layer_products import gathers, unsorted_slots
from tuner.rules.wgmma.decisions import Decisions, Load, Store
from tuner.rules.wgmma.demands import MATRIX_CHUNK_WORDS, RUN, demands_of
from tuner.rules.wgmma.operand import OperandTile, instruction_of, operand_tile, stored_inputs
from tuner.rules.wgmma.scale_table import ScaleTable, scale_table
from tuner.rules.wgmma.scheduler import (
    Grouped,
    GroupedSplitK,
    SplitK,
    StreamK,
    TileScheduler,
    Unsorted,
    UnsortedSplitK,
)
from tuner.rules.wgmma.tile_order import GroupOrder, TileOrder, Triangle
from tuner.rules.wgmma.work import Work
from tuner.workload import Gemm, byte_width, scaling

WARP_THREADS = 32
UP = "up"  # the tensor map of an interleaved B's odd rows
EDGE = "_edge"  # ends the name of a tensor map whose box has only the rows of a matrix's last box
BARRIER_PAIR_BYTES = 16  # a stage's full and empty mbarriers
GROUP_ENTRY_BYTES = 8  # a group's first row, and its first row of tiles
# Named barriers: 0 is the block's; then each ping-pong consumer's, all consumers', and each storing team's.
TURN_BARRIER, CONSUMERS_BARRIER, TEAM_BARRIER = 1, 3, 4
# Besides its accumulators, a consumer keeps addresses, counters and packed outputs.
CONSUMER_SPARE_REGISTERS = 40
STREAM_REGISTERS = 8
MIRROR_REGISTERS = 16  # for the addresses of a second store
STORE_REGISTERS: dict[tuple[int, int], int] = {(Store.ELEMENTS, 0): 32, (Store.PAIRS, 1): 16}  # by swap too
# By the number of consumers: a thread's registers beside a lone producer warp, and the producer's and a
# consumer's after `setmaxnreg`, which needs a whole producer warpgroup.
REGISTERS_UNMOVED = {1: 248, 2: 168, 3: 128}
REGISTERS_MOVED = {2: (40, 232), 3: (32, 160)}
GATHER_REGISTERS_MOVED = {2: (56, 224), 3: (56, 152)}  # a producer that gathers keeps its rows' indices
# Two consumers that keep nothing but sums can do with fewer spare registers, and their producer with fewer.
BARE_SPARE_REGISTERS, BARE_REGISTERS_MOVED = 32, (24, 240)
# A wider float8 tile is multiplied in two parts, to leave registers for both sums.
MOST_PROMOTED_COLUMNS = 192
# Under block scales, a tile so narrow promotes one short sum while the stage's next is multiplied.
MOST_OVERLAPPED_COLUMNS = 64
UNUSED_SPARE_REGISTERS = 16  # in the loop with block scales, as ptxas compiles it
FRAGMENT_KS = (32, 64)  # of an operand in registers, prepared while the part before is multiplied
FRAGMENT_SPARE_REGISTERS = 16
NORMALISED_ELEMENTS, MOST_ROWS_AT_ONCE = 64, 8  # that a lone consumer's thread normalises together
MOST_INBOX_BYTES = 32768  # of partial sums that are sent from registers. Bulk copies carry more


class Layout:
    """Shared memory holds the stages, any normalised rows, staging buffers, any inbox, block scales,
    groups, mean squares, and barriers.
    """

    def __init__(self, gemm: Gemm, decisions: Decisions) -> None:
        self.gemm, self.demands = gemm, demands_of(gemm)
        self.decisions = d = decisions
        self.instruction = instruction_of(gemm, d.swap)
        self.out_dtype, self.halves = gemm.out_dtype, self.demands.halves
        a, b = stored_inputs(gemm)
        self.a = operand_tile("a", a, d.tile_m, d.tile_k, d.cluster_n, d.load_a)
        self.b = operand_tile("b", b, d.tile_n, d.tile_k, d.cluster_m, d.load_b)
        self.operands = (self.b,) if d.fold_norm else (self.a, self.b)  # that the producer loads
        self.left, self.right = (self.b, self.a) if d.swap else (self.a, self.b)
        self.copies = Load.COPIES in (d.load_a, d.load_b)
        self.cluster = d.cluster_blocks
        # Two tensor maps take an interleaved gate's rows apart. Its columns are sorted in the sums.
        self.has_alternate_rows = gemm.interleaved_gate and not self.demands.sorts_columns
        self._lay_out_stage()
        self.held_bytes = 0
        if d.fold_norm:
            self._lay_out_held_rows()

        self.sharing_consumers = 1 if d.ping_pong else d.consumers
        self.consumer_rows = max(d.rows, wgmma.ROWS) // self.sharing_consumers
        self.row_blocks = self.consumer_rows // wgmma.ROWS
        self.promoted_columns = d.columns // (1 + (d.columns > MOST_PROMOTED_COLUMNS))
        self.short_sums = 1 + self._overlaps_promotion
        is_long = d.tile_k >= 2 * FRAGMENT_KS[1] and self.row_blocks * self.halves == 1
        self.fragment_k = FRAGMENT_KS[is_long]
        self.consumer_warps = 4 * d.consumers
        self._lay_out_registers()
        producer_warps = 4 if self.moves_registers or self.copies else 1 + gemm.block_scales
        self.threads = (self.consumer_warps + producer_warps) * WARP_THREADS

        self._lay_out_stores()
        self.staging_offset, self.output_name = d.stages * self.stage_bytes + self.held_bytes, "c"
        self.mirrored: Layout | None = self._mirrored() if d.mirror and d.split_k == 1 else None
        last = self.mirrored or self
        self.inbox_offset = last.staging_offset + last.staging_bytes
        self.tables_offset = self.inbox_offset + self.inbox_bytes
        self.groups_offset = self.tables_offset + d.stages * self.tables_bytes
        self.means_offset = self.groups_offset + self.groups_bytes
        self.barrier_offset = self.means_offset + self.means_bytes
        self.shared_bytes = self.barrier_offset + (d.stages + 1) * BARRIER_PAIR_BYTES  # one more for the sums

    def _mirrored(self) -> "Layout":
        """The same accumulators as a swapped tile, with staging buffers behind this one's. It only stores."""
        d, other = self.decisions, copy.copy(self)
        store = Store.TMA if d.store == Store.TMA else Store.PAIRS
        other.decisions = d.but(swap=1, tile_m=d.tile_n, tile_n=d.tile_m, store=store)
        other._lay_out_stores()
        other.staging_offset += self.staging_bytes + -self.staging_bytes % tma.SHARED_ALIGNMENT_BYTES
        other.output_name = "mirror"
        return other

    @property
    def shares_diagonal(self) -> bool:
        """Whether a tile on the diagonal loads A alone, and takes that for B too."""
        return bool(self.decisions.mirror) and self.decisions.sharers == 1 and not self.copies

    def _lay_out_stage(self) -> None:
        """A unless it is held, then B for each half, then each half's scales and zero points."""
        d, group = self.decisions, self.gemm.group_size
        a_bytes = 0 if d.fold_norm else self.a.bytes
        self.offsets = {"a": 0, "b": a_bytes, "scales": a_bytes + self.halves * self.b.bytes}
        self.scale_rows = ceil_div(d.tile_k, group) if group else 1
        self.scale_bytes = self.scale_rows * d.tile_n * self.a.element_bytes
        self.scales_bytes = self.halves * len(self.gemm.scale_names) * self.scale_bytes
        self.stage_bytes = (
            self.offsets["scales"] + self.scales_bytes + -self.scales_bytes % tma.SHARED_ALIGNMENT_BYTES
        )
        # A stage's block scales lie apart from it, since it would have to be padded for so few bytes.
        self.tables_bytes = (
            self.scale_table.bytes * (d.tile_k // scaling.BLOCK) if self.gemm.block_scales else 0
        )

    def _lay_out_held_rows(self) -> None:
        """The block's slice of K follows the stages, and then each warp's sums of squares."""
        d = self.decisions
        self.offsets["a"], self.held_k = d.stages * self.stage_bytes, self.gemm.k // d.slices
        rows_bytes = self.held_k // d.tile_k * self.a.bytes
        self.totals_offset = self.offsets["a"] + rows_bytes
        overread = (wgmma.ROWS - d.rows) * self.a.width  # the sums of squares fit in less
        self.held_bytes = rows_bytes + max(overread, tma.SHARED_ALIGNMENT_BYTES)

    @property
    def rows_at_once(self) -> int:
        """Of those that the consumers normalise together."""
        fitting = max(NORMALISED_ELEMENTS // (self._row_elements * self.decisions.consumers), 1)
        return min(2 ** (fitting.bit_length() - 1), MOST_ROWS_AT_ONCE)

    @property
    def _row_elements(self) -> int:
        """A thread's part of a row that is normalised."""
        return RUN * ceil_div(self.gemm.k, RUN * self.consumer_warps * WARP_THREADS)

    def halves_of(self, tile: OperandTile) -> int:
        return self.halves if tile.name == "b" else 1

    def clips(self, tile: OperandTile) -> bool:
        """Whether rows past the matrix are left out. TMA would take longer to zero them than to load them.

        Such rows of a stage keep what they had, which reaches only results that are not stored.
        """
        gemm, d = self.gemm, self.decisions
        if not d.clip_rows or tile.load == Load.COPIES or not tile.k_contiguous:
            return False
        if tile.name == "a":
            return not gemm.experts or self.has_one_row(tile)
        is_one_matrix = not (gemm.is_gated or gemm.b_parts or d.fused or d.mirror)
        return is_one_matrix and gemm.n % (d.tile_n * d.cluster_n) > 0

    def has_one_row(self, tile: OperandTile) -> bool:
        """Whether it is the tile of an unsorted pair's A."""
        return tile.name == "a" and bool(unsorted_slots(self.gemm))

    @property
    def may_store_early(self) -> bool:
        """Whether a block with no rows of A could store partial sums while the kernel before still runs.

        Its stages can fill without a load that has waited, so its consumers wait for themselves.
        """
        d = self.decisions
        return self.clips(self.a) and d.cluster_m > 1 and bool(d.split_k > 1 or d.stream_k)

    def first_column(self, work: Work, half: int) -> Value:
        """Where a half of the tile starts among B's columns. Interleaved ones are fetched as they lie."""
        if self.gemm.interleaved_gate:
            return 2 * work.left + half * self.decisions.tile_n
        return work.left + half * self.gemm.width

    def origin(self, tile: OperandTile, work: Work, step: Value, half: int) -> tuple[Value, Value]:
        """The row and column, in the matrix as it is stored or mapped, at which a stage starts."""
        of_b = work.left if self.has_alternate_rows else self.first_column(work, half)
        is_of_a_token = self.gemm.top_k and not gathers(self.gemm)
        outer = of_b if tile.name == "b" else work.top // self.gemm.top_k if is_of_a_token else work.top
        k = (work.first_step + step) * (self.decisions.tile_k // tile.packing)
        return (outer, k) if tile.k_contiguous else (k, outer)

    @functools.cached_property
    def scale_table(self) -> ScaleTable:
        return scale_table(self.gemm, self.decisions)

    @property
    def _overlaps_promotion(self) -> bool:
        d = self.decisions
        has_several = self.halves * self.row_blocks * d.tile_k > wgmma.PROMOTED_K
        return self.gemm.block_scales and has_several and d.columns <= MOST_OVERLAPPED_COLUMNS

    def _lay_out_registers(self) -> None:
        """A consumer thread needs about `registers`, and can have `register_limit`."""
        d, unmoved = self.decisions, REGISTERS_UNMOVED[self.decisions.consumers]
        results = self.row_blocks * d.columns // 2
        busy = self._busy_registers(results)
        self.registers = busy + CONSUMER_SPARE_REGISTERS
        self.producer_registers, self.register_limit = REGISTERS_MOVED.get(d.consumers, (unmoved, unmoved))
        if gathers(self.gemm) and self.registers <= GATHER_REGISTERS_MOVED.get(d.consumers, (0, 0))[1]:
            self.producer_registers, self.register_limit = GATHER_REGISTERS_MOVED[d.consumers]
        is_plain = not (self.copies or self.is_batched or self.gemm.epilogue or self.gemm.experts)
        is_bare = is_plain and (busy, d.consumers, d.slices) == (results, 2, 1)
        if is_bare and self.registers > self.register_limit:
            self.registers = busy + BARE_SPARE_REGISTERS
            self.producer_registers, self.register_limit = BARE_REGISTERS_MOVED
        self.moves_registers, self.entry_registers = self.registers > unmoved, min(self.registers, unmoved)

    def _busy_registers(self, results: int) -> int:
        d, demands = self.decisions, self.demands
        held = d.defer_store * results * byte_width(self.out_dtype) // wgmma.ACCUMULATOR_BYTES
        short = self.gemm.promotes * self.short_sums * self.promoted_columns // 2
        multiplying = short + d.fused * results // 2
        if self.gemm.block_scales:
            span = self.scale_table.down_and_across(d.swap, 0)[1].span
            scales = self.promoted_columns // 4 if span == 1 else ceil_div(self.promoted_columns, span)
            multiplying += scales - UNUSED_SPARE_REGISTERS
        if demands.in_registers:
            blocks = self.row_blocks * (self.halves if d.swap else 1)
            multiplying += blocks * self.fragment_k // 2 + FRAGMENT_SPARE_REGISTERS
            multiplying += d.early_reads * blocks * self.b.row_bytes * wgmma.WARP_ROWS // (4 * WARP_THREADS)
        down, across = demands.vectors[:: -1 if d.swap else 1]
        vectors = 2 * self.row_blocks * down + ceil_div(d.columns, WARP_THREADS) * across
        storing = STORE_REGISTERS.get((d.store, d.swap), 0) + demands.epilogue_registers
        lasting = self.halves * results + held + vectors // 2 + STREAM_REGISTERS * d.stream_k
        lasting += d.mirror * (MIRROR_REGISTERS + vectors // 2)
        normalising = (self.rows_at_once + 1) * self._row_elements if d.fold_norm else 0
        return max(lasting + max(multiplying, storing), normalising)

    @property
    def width(self) -> Expr:
        """The columns that the tiles cover."""
        return Call.n // 2 if self.gemm.is_gated else Call.n

    @functools.cached_property
    def scheduler(self) -> TileScheduler:
        d = self.decisions
        if self.gemm.experts:
            order = GroupOrder(d, self.width, groups.output_rows(self.gemm), groups.most_groups(self.gemm))
            if unsorted_slots(self.gemm):
                return (UnsortedSplitK if d.slices > 1 else Unsorted)(order)
            return (GroupedSplitK if d.slices > 1 else Grouped)(order)
        kind = StreamK if d.stream_k else SplitK if d.slices > 1 else TileScheduler
        return kind(Triangle(d, self.is_batched) if d.mirror else TileOrder(d, self.width, self.is_batched))

    @property
    def is_batched(self) -> bool:
        return self.gemm.batch > 1

    def _lay_out_stores(self) -> None:
        """Counts of columns are the instruction's. A team is the warps that fill one staging buffer."""
        d, out_bytes = self.decisions, byte_width(self.out_dtype)
        self.store = Store.TMA if d.split_k > 1 else Store(d.store)
        self.store_bytes = size = wgmma.ACCUMULATOR_BYTES if d.split_k > 1 else out_bytes
        self.stores_pairs = self.store is Store.PAIRS and not d.swap
        if self.store is Store.TMA and d.split_k == 1:
            self.out_alignment = tma.ALIGNMENT_BYTES
        else:
            self.out_alignment = (1 + self.stores_pairs) * out_bytes
        self.store_columns = d.columns // d.receivers
        self.storing_warps = d.rows // wgmma.WARP_ROWS if d.rows < wgmma.ROWS else self.consumer_warps
        team_columns = min(tma.MAX_SWIZZLE_BYTES // size, wgmma.ROWS)
        self.team_warps = team_columns // wgmma.WARP_ROWS if d.swap else 1

        self.piece_columns = team_columns if d.swap else tma.MAX_SWIZZLE_BYTES // size
        self.store_buffers = {Store.TMA: d.store_buffers, Store.PAIRS: 0, Store.ELEMENTS: 1}[self.store]
        padding = 0
        if self.store is Store.ELEMENTS:
            # Its buffers lie side by side, since each piece has two ends to pay for.
            self.piece_columns, padding = self.piece_columns * d.store_buffers, tma.ALIGNMENT_BYTES
        self.buffer_bytes = self.team_warps * wgmma.WARP_ROWS * (self.pieces[0] * size + padding)
        # The instruction reads 64 rows even where fewer are fetched, and they must exist.
        row_bytes = self.a.width if self.a.k_contiguous else d.tile_k * self.a.element_bytes
        overread = 0 if d.fold_norm else max(wgmma.ROWS - d.rows, 0) * row_bytes - self.b.bytes
        teams = self.storing_warps // self.team_warps
        self.staging_bytes = max(teams * self.store_buffers * self.buffer_bytes, overread)
        sent = self.halves * d.rows * self.store_columns * (d.cluster_k - 1)
        self.sent_bytes = sent * wgmma.ACCUMULATOR_BYTES
        self.inbox_bytes = self.sent_bytes if d.low_latency and self.sent_bytes <= MOST_INBOX_BYTES else 0

    @property
    def reads_matrices_first(self) -> bool:
        """Whether the epilogue's matrices are fetched before the products, which takes a small tile."""
        is_small = self.row_blocks * self.store_columns // 2 <= 2 * MATRIX_CHUNK_WORDS
        return bool(self.decisions.low_latency and self.demands.matrices) and is_small

    @property
    def pieces(self) -> list[int]:
        """The columns of each piece in which a team stores its rows, the widest first."""
        whole, rest = divmod(self.store_columns, self.piece_columns)
        if self.store is Store.TMA and not self.decisions.swap:  # a swizzle is a power of two wide
            return [self.piece_columns] * whole + [part for part in (64, 32, 16, 8) if rest & part]
        return [self.piece_columns] * whole + [rest] * (rest > 0)

    @property
    def placed_pieces(self) -> list[tuple[int, int]]:
        """Each one's first column, and its columns."""
        return list(zip(itertools.accumulate(self.pieces, initial=0), self.pieces, strict=False))

    @property
    def consumer_pieces(self) -> int:
        return len(self.pieces) * self.row_blocks

    def store_box(self, piece: int) -> tuple[int, int]:
        """The output's columns and rows that a team's piece covers."""
        height = self.team_warps * wgmma.WARP_ROWS
        return (height, piece) if self.decisions.swap else (piece, height)

    @property
    def groups_bytes(self) -> int:
        """Their table has one more entry for the end, and keeps what follows it aligned."""
        return ceil_div(self.gemm.experts + 1, 2) * 2 * GROUP_ENTRY_BYTES if self.gemm.experts else 0

    @property
    def means_bytes(self) -> int:
        """Of the rows' mean squares, if it finishes a norm."""
        return self.gemm.finishes_norm * self.decisions.tile_m * wgmma.ACCUMULATOR_BYTES

    def group_offset(self, expert: Value) -> Value:
        return self.groups_offset + expert * GROUP_ENTRY_BYTES

    def most_stages(self, shared_limit: int) -> int:
        free = shared_limit - (self.tables_offset - self.staging_offset) - BARRIER_PAIR_BYTES
        free -= self.groups_bytes + self.held_bytes + self.means_bytes
        return free // (self.stage_bytes + self.tables_bytes + BARRIER_PAIR_BYTES)
