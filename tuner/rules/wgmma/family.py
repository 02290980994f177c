"""The wgmma rule as the search and the compiler see it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tuner.hardware import Gpu
from tuner.plan import Plan, Schedule
from tuner.rules.family import Family, Footprint, Program
from tuner.rules.wgmma import legality, resources, seeds
from tuner.rules.wgmma.decisions import RULE, Decisions, Load, Store
from tuner.rules.wgmma.launch import launch_plan
from tuner.rules.wgmma.layout import Layout
from tuner.workload import Gemm

if TYPE_CHECKING:
    from tvm.s_tir import Trace


class WgmmaFamily(Family):
    name = RULE
    version = 3
    decisions = Decisions
    for_any_rows: Mapping[str, int] = {
        "load_a": Load.REPACKED,
        "load_b": Load.REPACKED,
        "store": Store.ELEMENTS,
    }
    takes_unsorted_pairs = True
    refusals = staticmethod(legality.refusals)
    violations = staticmethod(legality.violations)
    seeds = staticmethod(seeds.seeds)

    def footprint(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Footprint:
        return resources.footprint(gemm, Layout(gemm, Decisions.of(schedule)), gpu)

    def describe(self, schedule: Schedule) -> str:
        d = Decisions.of(schedule)
        copied, repacked = (
            " and ".join("A" * (d.load_a == load) + "B" * (d.load_b == load))
            for load in (Load.COPIES, Load.REPACKED)
        )
        words = {
            f"{self.name} {d.tile_m}x{d.tile_n}x{d.tile_k}, {d.stages} stages": True,
            "fused": d.fused,
            "swapped": d.swap,
            "mirrored": d.mirror,
            "folded norm": d.fold_norm,
            "ping-pong" if d.ping_pong else f"{d.consumers} consumers": d.consumers > 1,
            f"cluster {d.cluster_m}x{d.cluster_n}": d.sharers > 1,
            f"cluster split {d.cluster_k}": d.cluster_k > 1,
            f"split {d.split_k}": d.split_k > 1,
            "stores pairs" if d.store == Store.PAIRS else "stores elements": d.store and d.split_k == 1,
            "deferred store": d.defer_store,
            "stream-K": d.stream_k,
            f"copies {copied}": copied,
            f"repacks {repacked}": repacked,
            f"stagger {d.stagger}": d.stagger > 1,
            "early B": d.early_steps,
            f"{d.residents} residents" if d.residents else "not persistent": d.residents != 1,
            "PDL": d.dependent_launch,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    def plan(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Plan:
        return launch_plan(Layout(gemm, Decisions.of(schedule)))

    def program(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Program:
        from tuner.rules.wgmma.kernel import emit_module
        from tuner.rules.wgmma.pipeline import PIPELINE

        layout = Layout(gemm, Decisions.of(schedule))
        plan = launch_plan(layout)
        return Program(emit_module(layout, plan), PIPELINE, plan)

    def trace(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> "Trace":
        """TVM has no primitive that schedules to wgmma, so the trace holds the decisions alone."""
        from tuner.rules.te import decided

        return decided(gemm, schedule, self.knobs(gemm, gpu)).trace
