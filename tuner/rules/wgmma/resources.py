"""What a schedule asks of a multiprocessor."""

from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import ceil_div
from tuner.rules.family import Footprint
from tuner.rules.wgmma.decisions import Load, Store
from tuner.rules.wgmma.layout import Layout
from tuner.rules.wgmma.operand import OperandTile, stored_inputs
from tuner.workload import DTYPE_BITS, Gemm, packing

# Times over that of TMA with whole lines of the L2, as measured on an H100.
STRADDLING_COST = 2.6
COPIES_COST = 2.5
STORE_COSTS = {Store.TMA: 1.0, Store.PAIRS: 2.0, Store.ELEMENTS: 2.0}
FULL_RATE_ROW_BYTES = 64
# By one consumer: elements of an operand in registers, and of a short float8 sum.
CHANGED_PER_CLOCK, ADDED_PER_CLOCK = 20, 48
FLOAT4_COST = 4 / 3  # in instructions, over those for whole numbers


def footprint(gemm: Gemm, layout: Layout, gpu: Gpu) -> Footprint:
    d, demands = layout.decisions, layout.demands
    flops = 2 * wgmma.ROWS * d.columns * d.tile_k
    operand_bytes = (wgmma.ROWS * (not demands.in_registers) + d.columns) * d.tile_k * layout.a.element_bytes
    cycles = max(
        flops / gpu.flops_per_clock(DTYPE_BITS[gemm.dtype], gemm.compute_dtype),
        operand_bytes / gpu.architecture.shared_bytes_per_clock,
    )
    if demands.in_registers or gemm.promotes:
        # This work comes between a consumer's products, and only other products in flight hide it.
        own = _own_cycles(layout)
        cycles = max(cycles, own / 2, (cycles + own) / (layout.sharing_consumers * layout.short_sums))
    stored = dict(zip("ab", stored_inputs(gemm), strict=True))
    issued = sum(
        layout.halves_of(tile) * _issued_bytes(tile, stored[tile.name].row_bytes) for tile in layout.operands
    )
    return Footprint(
        tile_m=d.tile_m,
        tile_n=d.tile_n,
        tile_k=d.tile_k,
        stages=d.stages,
        threads=layout.threads,
        shared_bytes=layout.shared_bytes,
        registers=layout.entry_registers,
        step_cycles=layout.halves * ceil_div(d.rows, wgmma.ROWS) * cycles,
        group_m=d.group_m,
        load_cost=max((issued + layout.tables_bytes) / layout.stage_bytes, 1),
        store_cost=sum(STORE_COSTS[each.store] for each in (layout, layout.mirrored) if each),
        repacked_bytes=gemm.a.bytes * (d.load_a == Load.REPACKED)
        + gemm.b.bytes * (d.load_b == Load.REPACKED),
        stream_k=bool(d.stream_k),
        split_k=d.split_k,
        cluster_k=d.cluster_k,
        cluster_m=d.cluster_m,
        cluster_n=d.cluster_n,
        persistent=d.persistent and d.residents == 1,
        overlaps_epilogue=bool(d.ping_pong or (d.defer_store and not gemm.epilogue)),
        dependent_launch=bool(d.dependent_launch),
        mirrors=bool(d.mirror),
    )


def _own_cycles(layout: Layout) -> float:
    """A consumer's time for a step of 64 rows, in which it changes an operand or adds short sums."""
    d, gemm = layout.decisions, layout.gemm
    if layout.demands.in_registers:
        cost = FLOAT4_COST if gemm.b_dtype == packing.FLOAT4 else 1
        return wgmma.ROWS * (d.tile_k / CHANGED_PER_CLOCK) * cost
    # With a scale for each column, a thread multiplies one with B's for every two of its sums.
    cost = 1.5 if gemm.block_scales and d.swap else 1
    return wgmma.ROWS * (d.columns * d.tile_k / wgmma.PROMOTED_K / ADDED_PER_CLOCK) * cost


def _issued_bytes(tile: OperandTile, row_bytes: int) -> float:
    """This block's part of a stage, as so many bytes at the full rate."""
    if tile.load == Load.COPIES:
        return tile.bytes * max(COPIES_COST, tma.ALIGNMENT_BYTES / tile.alignment)
    straddles = tile.load == Load.TMA and row_bytes % tile.width
    return (
        tile.bytes / tile.sharers * max(FULL_RATE_ROW_BYTES / tile.width, STRADDLING_COST if straddles else 1)
    )
