"""The wgmma family's space: what can be decided, and what is legal."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from tuner.hardware import Gpu
from tuner.intrinsics import tma, wgmma
from tuner.plan import Schedule, ceil_div
from tuner.rules.family import Footprint, Knobs, Program
from tuner.rules.wgmma.launch import MAX_SIZE, launch_plan
from tuner.rules.wgmma.layout import REGISTERS_UNMOVED, WARP_THREADS, Decisions, Layout
from tuner.rules.wgmma.tile_order import MAX_TILES
from tuner.workload import DTYPE_BITS, Gemm, byte_width

if TYPE_CHECKING:
    from tvm.s_tir import Trace

TILE_ROWS = (16, 32, 48, 64, 128, 192, 256)
STAGES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24)
CLUSTERS = ((1, 1), (2, 1), (1, 2))
SHARED_BYTES_PER_CLOCK = 128
WGMMA_SPARE_REGISTERS = 26


class WgmmaFamily:
    name = "wgmma"
    version = 1

    def refusals(self, gemm: Gemm, gpu: Gpu) -> Iterator[str]:
        if not gpu.architecture.has_wgmma:
            yield f"wgmma needs Hopper (sm_90a), and {gpu.name} is {gpu.arch}"
        if gemm.b_layout == "kn" and not wgmma.WGMMA[gemm.dtype].transposes:
            yield f"wgmma takes {gemm.dtype} only with B stored nk"
        rows = {
            "A": (gemm.k, gemm.dtype),
            "B": (gemm.b_row_length, gemm.dtype),
            "C": (gemm.n, gemm.out_dtype),
        }
        for name, (length, dtype) in rows.items():
            if (size := length * byte_width(dtype)) % tma.ALIGNMENT_BYTES:
                yield f"TMA needs rows of a multiple of {tma.ALIGNMENT_BYTES} bytes, and {name}'s have {size}"
        if max(gemm.m, gemm.n, gemm.k) > MAX_SIZE:
            yield f"wgmma takes sizes up to {MAX_SIZE}"

    def knobs(self, gemm: Gemm, gpu: Gpu) -> Knobs:
        size = byte_width(gemm.dtype)
        return {
            "tile_m": _up_to_cover(TILE_ROWS, gemm.m),
            "tile_n": _up_to_cover(tuple(range(16, wgmma.MAX_COLUMNS + 1, 16)), gemm.n),
            "tile_k": _up_to_cover(tuple(row_bytes // size for row_bytes in (128, 256, 512)), gemm.k),
            "stages": STAGES,
            "consumers": (1, 2, 3),
            "ping_pong": (0, 1),
            "cluster_m": (1, 2) if gemm.m > wgmma.ROWS else (1,),
            "cluster_n": (1, 2),
            "group_m": _up_to_cover((1, 2, 4, 8, 16, 32), ceil_div(gemm.m, wgmma.ROWS)),
            "store_buffers": (1, 2, 4),
            "dependent_launch": (0, 1),
        }

    def seeds(self, gemm: Gemm, gpu: Gpu) -> Iterator[Schedule]:
        knobs = self.knobs(gemm, gpu)
        tiles = itertools.product(knobs["tile_m"], knobs["tile_n"], knobs["tile_k"], CLUSTERS)
        for tile_m, tile_n, tile_k, (cluster_m, cluster_n) in tiles:
            # A wave of about 2,048 rows is close to square, which keeps its inputs smallest.
            group_m = min(knobs["group_m"], key=lambda group: abs(group * tile_m * cluster_m - 2048))
            for consumers, ping_pong in _roles(tile_m):
                decisions = Decisions(
                    tile_m, tile_n, tile_k, 2, consumers, ping_pong, cluster_m, cluster_n, group_m, 2, 1
                )
                seed = Schedule.of(self.name, asdict(decisions))
                most = Layout(gemm, seed).most_stages(gpu.architecture.block_shared_bytes)
                useful = max(ceil_div(gemm.k, tile_k), 4)
                yield seed.but(stages=max((s for s in STAGES if s <= min(most, useful, 16)), default=2))

    def violations(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
        yield from self.refusals(gemm, gpu)
        layout = Layout(gemm, schedule)
        malformed = list(_malformations(layout))
        yield from malformed
        if malformed:
            return
        if layout.registers > layout.register_limit:
            yield f"needs about {layout.registers} registers a thread; it can have {layout.register_limit}"
        elif (
            layout.decisions.tile_n // 2 + WGMMA_SPARE_REGISTERS
            > REGISTERS_UNMOVED[layout.decisions.consumers]
        ):
            yield "ptxas needs one wgmma to fit in the registers that a thread starts with"
        if layout.shared_bytes > (limit := gpu.architecture.block_shared_bytes):
            yield f"needs {layout.shared_bytes} B of shared memory; {gpu.arch} has {limit}"
        d = layout.decisions
        if ceil_div(gemm.m, d.tile_m * d.cluster_m) * ceil_div(gemm.n, d.tile_n * d.cluster_n) > MAX_TILES:
            yield f"has more than {MAX_TILES} tiles"

    def footprint(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Footprint:
        layout = Layout(gemm, schedule)
        d = layout.decisions
        row_blocks = ceil_div(d.tile_m, wgmma.ROWS)
        flops = 2 * wgmma.ROWS * d.tile_n * d.tile_k
        operand_bytes = (wgmma.ROWS + d.tile_n) * d.tile_k * layout.a.element_bytes
        cycles = max(
            flops / gpu.flops_per_clock(DTYPE_BITS[gemm.dtype]), operand_bytes / SHARED_BYTES_PER_CLOCK
        )
        return Footprint(
            tile_m=d.tile_m,
            tile_n=d.tile_n,
            tile_k=d.tile_k,
            stages=d.stages,
            threads=layout.threads,
            shared_bytes=layout.shared_bytes,
            registers=min(layout.registers, REGISTERS_UNMOVED[d.consumers]),
            step_cycles=row_blocks * cycles,
            group_m=d.group_m,
            load_bytes=layout.b.width,
            cluster_m=d.cluster_m,
            cluster_n=d.cluster_n,
            persistent=True,
            overlaps_epilogue=bool(d.ping_pong),
            dependent_launch=bool(d.dependent_launch),
        )

    def describe(self, schedule: Schedule) -> str:
        d = Decisions(**schedule.as_dict())
        words = [f"{self.name} {d.tile_m}x{d.tile_n}x{d.tile_k}", f"{d.stages} stages"]
        if d.consumers > 1:
            words.append("ping-pong" if d.ping_pong else f"{d.consumers} consumers")
        if d.cluster_m * d.cluster_n > 1:
            words.append(f"cluster {d.cluster_m}x{d.cluster_n}")
        if d.dependent_launch:
            words.append("PDL")
        return ", ".join(words)

    def program(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Program:
        from tuner.rules.wgmma.kernel import emit_module

        layout = Layout(gemm, schedule)
        return Program(emit_module(layout), "tirx", launch_plan(layout))

    def trace(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> "Trace":
        """TVM has no primitive that schedules to wgmma, so the trace holds the decisions alone."""
        from tvm import s_tir

        from tuner.rules.te import find_matmul, matmul_module
        from tuner.rules.trace import record_decisions

        scheduled = s_tir.Schedule(matmul_module(gemm))
        record_decisions(scheduled, find_matmul(scheduled), schedule, self.knobs(gemm, gpu))
        return scheduled.trace


def _up_to_cover(choices: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The choices up to the first that covers `size`."""
    return choices[: 1 + sum(choice < size for choice in choices)]


def _roles(tile_m: int) -> list[tuple[int, int]]:
    """Each (consumers, ping_pong) that can take a tile of this height."""
    row_blocks = ceil_div(tile_m, wgmma.ROWS)
    cooperative = [(consumers, 0) for consumers in (1, 2, 3) if row_blocks % consumers == 0]
    return cooperative + ([(2, 1)] if tile_m >= wgmma.ROWS else [])


def _malformations(layout: Layout) -> Iterator[str]:
    """What is illegal on any card."""
    d = layout.decisions
    if d.tile_m not in TILE_ROWS:
        yield f"tile_m must be one of {TILE_ROWS}"
    elif (d.consumers, d.ping_pong) not in _roles(d.tile_m):
        yield "each consumer needs a multiple of 64 rows, and ping-pong needs two consumers"
    if d.tile_n % 16 or not 0 < d.tile_n <= wgmma.MAX_COLUMNS:
        yield f"tile_n must be a multiple of 16, up to {wgmma.MAX_COLUMNS}"
    if d.tile_k <= 0 or layout.a.row_bytes % tma.MAX_SWIZZLE_BYTES:
        yield f"tile_k must span a multiple of {tma.MAX_SWIZZLE_BYTES} bytes"
    if layout.b.rows > tma.MAX_BOX:
        yield f"a TMA box has at most {tma.MAX_BOX} rows"
    if not 2 <= d.stages <= WARP_THREADS:  # each lane of a warp initialises one stage's barriers
        yield f"stages must be from 2 to {WARP_THREADS}"
    if (d.cluster_m, d.cluster_n) not in CLUSTERS:
        yield "the cluster must be 1x1, 2x1 or 1x2"
    if d.group_m < 1 or not 1 <= d.store_buffers <= 8:
        yield "group_m must be at least 1, and store_buffers from 1 to 8"
