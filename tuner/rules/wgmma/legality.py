"""Which workloads and schedules the wgmma family takes, and why it refuses the others."""

import itertools
from collections.abc import Iterator

from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import Schedule, ceil_div
from tuner.rules import groups
from tuner.rules.layer_products import is_settled
from tuner.rules.wgmma.decisions import MAX_TILES, Decisions, Load, Store
from tuner.rules.wgmma.demands import demands_of, keeps_to_a_part, may_stagger
from tuner.rules.wgmma.launch import MAX_GRID_BATCH, MAX_SIZE, MAX_SPLIT_ELEMENTS, MAX_STREAM_STEPS
from tuner.rules.wgmma.layout import MOST_PROMOTED_COLUMNS, REGISTERS_UNMOVED, Layout
from tuner.rules.wgmma.operand import instruction_of, possible_loads
from tuner.rules.wgmma.space import FULL_ROWS, MOST_FOLDED_ROWS, TILE_ROWS
from tuner.workload import Gemm, byte_width
from tuner.workload.operand import RMS_GROUP

MULTICASTS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
MAX_COPIES = 64  # of a thread for one stage, all unrolled
WGMMA_SPARE_REGISTERS = 26
LEAST_SWIZZLE_BYTES = 32


def roles(rows: int) -> list[tuple[int, int]]:
    """Each (consumers, ping_pong) that can take a tile with this many of the instruction's rows."""
    row_blocks = ceil_div(rows, wgmma.ROWS)
    cooperative = [(consumers, 0) for consumers in (1, 2, 3) if row_blocks % consumers == 0]
    return cooperative + ([(2, 1)] if rows >= wgmma.ROWS else [])


def refusals(gemm: Gemm, gpu: Gpu) -> Iterator[str]:
    if not gpu.has("wgmma", "tma", "clusters"):
        yield f"wgmma needs Hopper (sm_90a), and {gpu.name} is {gpu.arch}"
    if max(gemm.pairs, gemm.n, gemm.k) > MAX_SIZE:
        yield f"wgmma takes sizes up to {MAX_SIZE}"
    if gemm.batch > MAX_TILES:
        yield f"wgmma takes a batch of up to {MAX_TILES}"
    if gemm.experts:
        yield from _refusals_of_groups(gemm)
    elif gemm.b_parts and not all(possible_loads(gemm)):
        yield f"wgmma needs the rows of B's parts to be a multiple of {tma.ALIGNMENT_BYTES} bytes"
    elif not all(possible_loads(gemm)):
        yield "wgmma needs swiglu's halves of B aligned: make N a multiple of 16"


def _refusals_of_groups(gemm: Gemm) -> Iterator[str]:
    if gemm.chain:
        yield "wgmma runs an expert layer as two products"
    elif not all(possible_loads(gemm)):
        yield "wgmma repacks no experts: align the rows and the halves of B, and store float8 weights as nk"
    if gemm.top_k and demands_of(gemm).matrices:
        yield "wgmma gathers no matrix for the epilogue"


def may_multicast(gemm: Gemm, d: Decisions) -> bool:
    """Whether the loaders suit the cluster. Blocks that gather their own rows of A can still share B."""
    if gemm.top_k and d.cluster_n == 1 and d.load_b == Load.TMA:
        return True
    return d.sharers == 1 or Load.COPIES not in (d.load_a, d.load_b)


def violations(gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
    """Yields why a schedule is illegal. Each group of reasons assumes that those before have none."""
    d = Decisions.of(schedule)
    malformations = itertools.chain(d.malformations(schedule), _malformations(d, gemm))
    for group in (refusals(gemm, gpu), malformations, _conflicts(d, gemm), _misfits(d, gemm)):
        if reasons := list(group):
            yield from reasons
            return
    layout = Layout(gemm, d)
    yield from _beyond_the_gpu(layout, gpu)
    yield from _beyond_the_loaders(layout, gemm)
    yield from _beyond_the_shape(layout, gemm)


def _malformations(d: Decisions, gemm: Gemm) -> Iterator[str]:
    dtype = gemm.dtype
    rows_name, columns_name = ("tile_n", "tile_m") if d.swap else ("tile_m", "tile_n")
    if d.rows not in (heights := FULL_ROWS if d.swap else TILE_ROWS):
        yield f"{rows_name} must be one of {heights}"
    elif (d.consumers, d.ping_pong) not in roles(d.rows):
        yield "each consumer needs a multiple of 64 rows, and ping-pong needs two consumers"
    if d.columns not in instruction_of(gemm).columns:
        yield f"{columns_name} must be a width that wgmma has for {dtype}"
    if d.tile_k <= 0 or d.tile_k * byte_width(dtype) % tma.MAX_SWIZZLE_BYTES:
        yield f"tile_k must span a multiple of {tma.MAX_SWIZZLE_BYTES} bytes"
    if (d.cluster_m, d.cluster_n) not in MULTICASTS:
        yield f"the cluster must be one of {MULTICASTS}"


def _conflicts(d: Decisions, gemm: Gemm) -> Iterator[str]:
    copies = Load.COPIES in (d.load_a, d.load_b)
    if d.slices > 1 and (d.ping_pong or d.residents != 1):
        yield "a block that splits K takes one tile, so ping_pong and residents do not apply"
    if d.cluster_k > 1 and d.sharers > 1:
        yield "a cluster shares tiles or splits K, not both"
    if d.stream_k and (d.ping_pong or not d.persistent):
        yield "stream-K needs persistent blocks, without ping-pong"
    if d.defer_store and (d.ping_pong or d.stream_k or not d.persistent or d.store != Store.TMA):
        yield "a deferred store needs persistent blocks that store by TMA, without ping-pong or stream-K"
    if d.defer_store and d.rows < wgmma.ROWS:
        yield f"a deferred store needs tiles of at least {wgmma.ROWS} rows"
    if d.swap and d.store == Store.ELEMENTS:
        yield "swapped, the store from registers is the one for any alignment"
    if not may_multicast(gemm, d):
        yield "cp.async cannot share a tile"
    if d.early_steps and (copies or d.load_b != Load.TMA):
        yield "early loads need TMA to take B as it is, and no cp.async"


def _misfits(d: Decisions, gemm: Gemm) -> Iterator[str]:
    demands, group = demands_of(gemm), gemm.group_size
    if d.swap not in demands.swaps and demands.in_registers:
        yield f"{demands.in_registers.upper()} goes through registers, so swap must be {demands.swaps[0]}"
    elif d.swap not in demands.swaps:
        yield "swapped, the columns of an interleaved gate and their ups would lie in different warps"
    if gemm.experts:
        yield from _of_groups(d, gemm)
    if d.mirror:
        yield from _of_a_mirror(d, gemm)
    if d.fold_norm:
        yield from _of_a_folded_norm(d, gemm)
    if gemm.splits_norm:
        yield from _of_a_split_norm(d, gemm)
    if d.early_reads and not gemm.is_quantised:
        yield "early_reads needs quantised weights"
    if not keeps_to_a_part(gemm, d.tile_n):
        yield "tile_n must divide each part of B but the last"
    if group and d.tile_k % group and group % d.tile_k:
        yield "tile_k must be a multiple or a divisor of the group size"
    if gemm.sums_in_order and (d.slices > 1 or d.stream_k):
        yield "batch invariance allows no split of K"
    if d.stagger > 1 and not may_stagger(gemm):
        yield "a stagger changes the order of K, which batch invariance, prologues and quantised weights need"
    if gemm.promotes and d.columns > MOST_PROMOTED_COLUMNS and d.columns % (2 * wgmma.COLUMN_STEP):
        yield f"a float8 tile of more than {MOST_PROMOTED_COLUMNS} columns must halve into whole instructions"
    if gemm.block_scales and Load.COPIES in (d.load_a, d.load_b)[bool(gemm.top_k) :]:
        yield "factors with block scales load by TMA"
    if d.defer_store and byte_width(gemm.out_dtype) == 1:
        yield "a deferred store takes no 8-bit output"
    if bool(d.fused) != (gemm.chain is not None):
        yield "fused is for chains, and this family runs no chain without it"
    elif d.fused:
        yield from _of_a_fused_chain(d, gemm)


def _of_groups(d: Decisions, gemm: Gemm) -> Iterator[str]:
    if d.split_k > 1 or d.stream_k:
        yield "groups split K only in a cluster, since a second kernel would have to find their tiles again"
    if (d.early_steps and not is_settled(gemm)) or d.prefetch_b:
        yield "no weights can be fetched before the groups are known"
    if d.group_columns:
        yield "a group's tiles go in bands of rows"


def _of_a_mirror(d: Decisions, gemm: Gemm) -> Iterator[str]:
    if not gemm.symmetric:
        yield "mirror needs a symmetric workload"
    if d.swap or d.rows not in FULL_ROWS or not d.is_square:
        yield f"mirror needs unswapped tiles in steps of {wgmma.ROWS} rows, and a cluster's tile square"
    if d.defer_store or d.early_steps:
        yield "mirror takes no deferred store or early loads"


def _of_a_folded_norm(d: Decisions, gemm: Gemm) -> Iterator[str]:
    if not gemm.is_normalised:
        yield "fold_norm needs rms_norm, without quantise_a or batch invariance"
    if d.tile_m > MOST_FOLDED_ROWS or gemm.k % (d.tile_k * d.slices):
        yield f"a folded norm needs a tile_m up to {MOST_FOLDED_ROWS}, and whole steps in each slice of K"
    if d.ping_pong or d.stream_k or (d.load_a, d.load_b) != (Load.TMA, Load.TMA):
        yield "a folded norm takes no ping-pong or stream-K, and loads by TMA"


def _of_a_split_norm(d: Decisions, gemm: Gemm) -> Iterator[str]:
    if d.split_k > 1 or d.stream_k or d.ping_pong:
        yield "a split norm takes no ping-pong or stream-K, and splits K only in a cluster"
    if gemm.starts_norm and not d.swap and d.tile_n % (RMS_GROUP * d.cluster_k):
        yield f"to start a norm, each block needs a multiple of {RMS_GROUP} columns"


def _of_a_fused_chain(d: Decisions, gemm: Gemm) -> Iterator[str]:
    if d.swap or d.cluster_n > 1 or d.tile_n < gemm.width or d.tile_n % 16 or d.tile_m < wgmma.ROWS:
        yield "a fused chain needs unswapped tiles that cover the middle, in steps of 64 rows and 16 columns"
    if d.slices > 1 or d.stream_k or d.ping_pong or d.defer_store:
        yield "a fused chain takes no split, stream-K, ping-pong or deferred store"
    if Load.COPIES in (d.load_a, d.load_b):
        yield "a fused chain loads by TMA"
    if (gemm.width if gemm.b_layout == "nk" else gemm.out_n) * byte_width(gemm.dtype) % tma.ALIGNMENT_BYTES:
        yield f"a fused chain needs its second matrix's rows to be a multiple of {tma.ALIGNMENT_BYTES} bytes"


def _beyond_the_gpu(layout: Layout, gpu: Gpu) -> Iterator[str]:
    d = layout.decisions
    if layout.registers > layout.register_limit:
        yield f"needs about {layout.registers} registers a thread; it can have {layout.register_limit}"
    elif d.columns // 2 + WGMMA_SPARE_REGISTERS > REGISTERS_UNMOVED[d.consumers]:
        yield "ptxas needs one wgmma to fit in the registers that a thread starts with"
    if layout.shared_bytes > (limit := gpu.architecture.block_shared_bytes):
        yield f"needs {layout.shared_bytes} B of shared memory; {gpu.arch} has {limit}"
    elif d.residents > 1 and d.residents > gpu.resident_blocks(
        layout.threads, layout.shared_bytes, layout.entry_registers
    ):
        yield f"a multiprocessor does not hold {d.residents} such blocks"
    if not layout.inbox_bytes and d.receivers < d.cluster_k:
        yield "the columns must be whole steps for each block that splits K, or few and with low_latency"
    elif not layout.inbox_bytes and 2 * layout.sent_bytes > layout.staging_offset:
        yield "the stages are too small to take the cluster's partial sums"


def _beyond_the_loaders(layout: Layout, gemm: Gemm) -> Iterator[str]:
    for tile, loads in zip((layout.a, layout.b), possible_loads(gemm), strict=True):
        name = tile.name.upper()
        if tile.load not in loads:
            yield f"{name}, as it is stored, loads only by {' or '.join(load.name for load in loads)}"
        if tile.rows > tma.MAX_BOX:
            yield f"a TMA box has at most {tma.MAX_BOX} rows"
        if tile.width < LEAST_SWIZZLE_BYTES:
            yield f"{name}'s tile must span a multiple of {LEAST_SWIZZLE_BYTES} bytes"
    copied = (tile for tile in layout.operands if tile.load == Load.COPIES)
    copies = sum(layout.halves_of(tile) * tile.bytes // tile.alignment for tile in copied)
    if copies > MAX_COPIES * wgmma.WARPGROUP_THREADS:
        yield f"needs more than {MAX_COPIES} copies a thread for one stage"
    if layout.decisions.early_steps and not (gemm.constant_b or is_settled(gemm)):
        yield "early loads race with the kernel that writes B, unless B is declared constant"


def _beyond_the_shape(layout: Layout, gemm: Gemm) -> Iterator[str]:
    d = layout.decisions
    if gemm.out_n * byte_width(gemm.out_dtype) % layout.out_alignment:
        yield f"this store needs C's rows to be a multiple of {layout.out_alignment} bytes"
    if layout.store is not Store.PAIRS and not d.swap and layout.store_columns * layout.store_bytes % 16:
        yield "this store needs a block's columns to span a multiple of 16 bytes"
    if gemm.batch > MAX_GRID_BATCH and (d.split_k > 1 or Load.REPACKED in (d.load_a, d.load_b)):
        yield f"repacking and splits in the workspace take a batch of up to {MAX_GRID_BATCH}"
    rows, columns = d.cluster_tiles(gemm.m, gemm.width)
    if gemm.experts:
        rows = groups.most_tile_rows(gemm.pairs, groups.most_groups(gemm), d.tile_m * d.cluster_m)
    if gemm.batch * rows * columns > MAX_TILES:
        yield f"has more than {MAX_TILES} tiles"
    if d.split_k > 1 and gemm.batch * gemm.m * gemm.n > MAX_SPLIT_ELEMENTS:
        yield f"splits K in the workspace for more than {MAX_SPLIT_ELEMENTS} outputs"
    if d.defer_store and ceil_div(gemm.k, d.tile_k) < layout.consumer_pieces:
        yield f"a deferred store needs a step along K for each of its {layout.consumer_pieces} pieces"
    if d.stream_k and ceil_div(gemm.k, d.tile_k) > MAX_STREAM_STEPS:
        yield f"stream-K takes at most {MAX_STREAM_STEPS} steps along K"
