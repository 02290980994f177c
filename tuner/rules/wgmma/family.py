"""The wgmma rule as the search and the compiler see it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tuner.hardware import Gpu
from tuner.intrinsics import wgmma
from tuner.plan import Schedule, ceil_div
from tuner.rules.family import Footprint, Knobs, Program
from tuner.rules.wgmma import legality, space
from tuner.rules.wgmma.launch import launch_plan
from tuner.rules.wgmma.layout import RULE, Decisions, Layout, Store
from tuner.workload import DTYPE_BITS, Gemm, byte_width

if TYPE_CHECKING:
    from tvm.s_tir import Trace


class WgmmaFamily:
    name = RULE
    version = 2

    def refusals(self, gemm: Gemm, gpu: Gpu) -> Iterator[str]:
        return legality.refusals(gemm, gpu)

    def knobs(self, gemm: Gemm, gpu: Gpu) -> Knobs:
        return space.knobs(gemm, gpu)

    def seeds(self, gemm: Gemm, gpu: Gpu) -> Iterator[Schedule]:
        return (decisions.schedule for decisions in space.seeds(gemm, gpu))

    def completed(self, schedule: Schedule) -> Schedule:
        return Decisions.of(schedule).schedule

    def violations(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
        decisions = Decisions.of(schedule)
        basic = [*legality.refusals(gemm, gpu), *legality.malformations(decisions, byte_width(gemm.dtype))]
        yield from basic
        if not basic:
            layout = Layout(gemm, decisions)
            yield from legality.beyond_the_card(layout, gpu)
            yield from legality.beyond_the_shape(layout, gemm)

    def footprint(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Footprint:
        layout = Layout(gemm, Decisions.of(schedule))
        d = layout.decisions
        row_blocks = ceil_div(d.tile_m, wgmma.ROWS)
        flops = 2 * wgmma.ROWS * d.tile_n * d.tile_k
        operand_bytes = (wgmma.ROWS + d.tile_n) * d.tile_k * layout.a.element_bytes
        cycles = max(
            flops / gpu.flops_per_clock(DTYPE_BITS[gemm.dtype]),
            operand_bytes / gpu.architecture.shared_bytes_per_clock,
        )
        return Footprint(
            tile_m=d.tile_m,
            tile_n=d.tile_n,
            tile_k=d.tile_k,
            stages=d.stages,
            threads=layout.threads,
            shared_bytes=layout.shared_bytes,
            registers=layout.entry_registers,
            step_cycles=row_blocks * cycles,
            group_m=d.group_m,
            load_bytes=min(layout.b.width // 4, 16),  # TMA slows down on rows under 64 bytes
            split_k=d.split_k,
            cluster_k=d.cluster_k,
            cluster_m=d.cluster_m,
            cluster_n=d.cluster_n,
            persistent=d.persistent and d.residents == 1,
            overlaps_epilogue=bool(d.ping_pong),
            dependent_launch=bool(d.dependent_launch),
        )

    def describe(self, schedule: Schedule) -> str:
        d = Decisions.of(schedule)
        words = [f"{self.name} {d.tile_m}x{d.tile_n}x{d.tile_k}", f"{d.stages} stages"]
        if d.consumers > 1:
            words.append("ping-pong" if d.ping_pong else f"{d.consumers} consumers")
        if d.cluster_m * d.cluster_n > 1:
            words.append(f"cluster {d.cluster_m}x{d.cluster_n}")
        if d.cluster_k > 1:
            words.append(f"cluster split {d.cluster_k}")
        if d.split_k > 1:
            words.append(f"split {d.split_k}")
        elif d.store != Store.TMA:
            words.append(f"stores {Store(d.store).name.lower()}")
        if d.residents != 1:
            words.append(f"{d.residents} residents" if d.residents else "not persistent")
        if d.dependent_launch:
            words.append("PDL")
        return ", ".join(words)

    def program(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Program:
        from tuner.rules.wgmma.kernel import emit_module
        from tuner.rules.wgmma.pipeline import PIPELINE

        layout = Layout(gemm, Decisions.of(schedule))
        return Program(emit_module(layout), PIPELINE, launch_plan(layout))

    def trace(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> "Trace":
        """TVM has no primitive that schedules to wgmma, so the trace holds the decisions alone."""
        from tvm import s_tir

        from tuner.rules.te import find_matmul, matmul_module
        from tuner.rules.trace import record_decisions

        scheduled = s_tir.Schedule(matmul_module(gemm))
        record_decisions(scheduled, find_matmul(scheduled), schedule, self.knobs(gemm, gpu))
        return scheduled.trace
