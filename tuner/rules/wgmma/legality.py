"""Which workloads and schedules the wgmma family takes, and why it refuses the others."""

from collections.abc import Iterator

from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import ceil_div
from tuner.rules.wgmma.launch import MAX_SIZE, MAX_SPLIT_ELEMENTS
from tuner.rules.wgmma.layout import REGISTERS_UNMOVED, WARP_THREADS, Decisions, Layout, Store
from tuner.rules.wgmma.tile_order import MAX_TILES
from tuner.workload import Gemm, byte_width

TILE_ROWS = (16, 32, 48, 64, 128, 192, 256)
MULTICASTS = ((1, 1), (2, 1), (1, 2))
MAX_CLUSTER = 8
MAX_SPLIT = 64
WGMMA_SPARE_REGISTERS = 26


def roles(tile_m: int) -> list[tuple[int, int]]:
    """Each (consumers, ping_pong) that can take a tile of this height."""
    row_blocks = ceil_div(tile_m, wgmma.ROWS)
    cooperative = [(consumers, 0) for consumers in (1, 2, 3) if row_blocks % consumers == 0]
    return cooperative + ([(2, 1)] if tile_m >= wgmma.ROWS else [])


def refusals(gemm: Gemm, gpu: Gpu) -> Iterator[str]:
    if not gpu.architecture.has_wgmma:
        yield f"wgmma needs Hopper (sm_90a), and {gpu.name} is {gpu.arch}"
    if gemm.b_layout == "kn" and not wgmma.WGMMA[gemm.dtype].transposes:
        yield f"wgmma takes {gemm.dtype} only with B stored nk"
    for name, length in (("A", gemm.k), ("B", gemm.b_row_length)):
        if (size := length * byte_width(gemm.dtype)) % tma.ALIGNMENT_BYTES:
            yield f"TMA needs rows of a multiple of {tma.ALIGNMENT_BYTES} bytes, and {name}'s have {size}"
    if max(gemm.m, gemm.n, gemm.k) > MAX_SIZE:
        yield f"wgmma takes sizes up to {MAX_SIZE}"


def malformations(d: Decisions, element_bytes: int) -> Iterator[str]:
    """What is illegal for any shape on any card. A layout exists only without these."""
    if d.tile_m not in TILE_ROWS:
        yield f"tile_m must be one of {TILE_ROWS}"
    elif (d.consumers, d.ping_pong) not in roles(d.tile_m):
        yield "each consumer needs a multiple of 64 rows, and ping-pong needs two consumers"
    if d.tile_k <= 0 or d.tile_k * element_bytes % tma.MAX_SWIZZLE_BYTES:
        yield f"tile_k must span a multiple of {tma.MAX_SWIZZLE_BYTES} bytes"
    if not 2 <= d.stages <= WARP_THREADS:  # each lane of a warp initialises one stage's barriers
        yield f"stages must be from 2 to {WARP_THREADS}"
    if (d.cluster_m, d.cluster_n) not in MULTICASTS:
        yield "the cluster must be 1x1, 2x1 or 1x2"
    if d.group_m < 1 or not 1 <= d.store_buffers <= 8 or d.store not in tuple(Store) or d.residents < 0:
        yield "group_m, store_buffers, store or residents is out of range"
    if not (1 <= d.cluster_k <= MAX_CLUSTER and 1 <= d.split_k <= MAX_SPLIT):
        yield f"cluster_k must be from 1 to {MAX_CLUSTER}, and split_k from 1 to {MAX_SPLIT}"
    elif d.tile_n % (16 * d.cluster_k) or not 0 < d.tile_n <= wgmma.MAX_COLUMNS:
        yield f"tile_n must be a multiple of 16 for each block that splits K, up to {wgmma.MAX_COLUMNS}"
    if d.slices > 1 and (d.ping_pong or d.residents != 1):
        yield "a block that splits K takes one tile, so ping_pong and residents do not apply"
    if d.cluster_k > 1 and d.cluster_m * d.cluster_n > 1:
        yield "a cluster shares tiles or splits K, not both"


def beyond_the_card(layout: Layout, gpu: Gpu) -> Iterator[str]:
    d = layout.decisions
    if layout.b.rows > tma.MAX_BOX:
        yield f"a TMA box has at most {tma.MAX_BOX} rows"
    if layout.registers > layout.register_limit:
        yield f"needs about {layout.registers} registers a thread; it can have {layout.register_limit}"
    elif d.tile_n // 2 + WGMMA_SPARE_REGISTERS > REGISTERS_UNMOVED[d.consumers]:
        yield "ptxas needs one wgmma to fit in the registers that a thread starts with"
    if layout.shared_bytes > (limit := gpu.architecture.block_shared_bytes):
        yield f"needs {layout.shared_bytes} B of shared memory; {gpu.arch} has {limit}"
    elif d.residents > 1 and d.residents > gpu.resident_blocks(
        layout.threads, layout.shared_bytes, layout.entry_registers
    ):
        yield f"a multiprocessor does not hold {d.residents} such blocks"
    if layout.sums_bytes > layout.staging_offset:
        yield "the ring is too small to take the cluster's partial sums"


def beyond_the_shape(layout: Layout, gemm: Gemm) -> Iterator[str]:
    d = layout.decisions
    if gemm.n * byte_width(gemm.out_dtype) % layout.out_alignment:
        yield f"this store needs C's rows to be a multiple of {layout.out_alignment} bytes"
    if ceil_div(gemm.m, d.tile_m * d.cluster_m) * ceil_div(gemm.n, d.tile_n * d.cluster_n) > MAX_TILES:
        yield f"has more than {MAX_TILES} tiles"
    if d.split_k > 1 and gemm.m * gemm.n > MAX_SPLIT_ELEMENTS:
        yield f"splits K in the workspace for more than {MAX_SPLIT_ELEMENTS} outputs"
