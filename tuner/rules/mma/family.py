"""The mma rule as the search and the compiler see it."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tuner.errors import BuildError
from tuner.hardware import Gpu
from tuner.plan import Plan, Schedule
from tuner.rules.decisions import RuleDecisions
from tuner.rules.family import Footprint, Knobs, Program, why_illegal
from tuner.rules.mma import launch, legality, resources, space
from tuner.rules.mma.decisions import RULE, WIDEST_ACCESS_BYTES, Decisions
from tuner.rules.mma.geometry import Geometry
from tuner.workload import Gemm

if TYPE_CHECKING:
    from tvm import s_tir


class MmaFamily:
    name = RULE
    version = 3
    decisions: type[RuleDecisions] = Decisions
    fuses_chains = False
    for_any_rows: Mapping[str, int] = {}  # every schedule takes them
    launch_only: frozenset[str] = frozenset()

    def refusals(self, gemm: Gemm, gpu: Gpu) -> Iterator[str]:
        return legality.refusals(gemm, gpu)

    def knobs(self, gemm: Gemm, gpu: Gpu) -> Knobs:
        return space.knobs(gemm, gpu)

    def seeds(self, gemm: Gemm, gpu: Gpu) -> Iterator[Schedule]:
        return (decisions.schedule for decisions in space.seeds(gemm, gpu))

    def completed(self, schedule: Schedule) -> Schedule:
        return Decisions.of(schedule).schedule

    def violations(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
        return legality.violations(gemm, schedule, gpu)

    def footprint(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Footprint:
        return resources.footprint(Geometry(gemm, Decisions.of(schedule)), gpu)

    def describe(self, schedule: Schedule) -> str:
        decisions = Decisions.of(schedule)
        words = [
            f"{RULE} {decisions.tile_m}x{decisions.tile_n}",
            f"{decisions.warps_m}x{decisions.warps_n} warps",
            f"{decisions.stages} stages of {decisions.k_steps} steps",
        ]
        if decisions.split_k > 1:
            words.append(f"split {decisions.split_k}")
        if decisions.small_instruction:
            words.append("small instruction")
        if decisions.max_alignment < WIDEST_ACCESS_BYTES:
            words.append(f"aligned to {decisions.max_alignment} B")
        if decisions.dependent_launch:
            words.append("PDL")
        return ", ".join(words)

    def plan(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Plan:
        return launch.plan(self._legal_geometry(gemm, schedule, gpu))

    def program(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Program:
        from tvm import s_tir

        from tuner.rules.mma.lowering import PIPELINE
        from tuner.rules.mma.tiling import tile
        from tuner.rules.te import matmul_module, sums_module

        geometry = self._legal_geometry(gemm, schedule, gpu)
        sch = s_tir.Schedule((matmul_module if geometry.is_dense else sums_module)(gemm, any_m=True))
        tile(sch, geometry)
        return Program(sch.mod, PIPELINE, launch.plan(geometry))

    def trace(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> "s_tir.Trace":
        """The decisions, then the tiling as postprocessing. It replays on `matmul_module(gemm)`."""
        from tvm import s_tir

        from tuner.rules.mma.tiling import tile
        from tuner.rules.te import find_matmul, matmul_module
        from tuner.rules.trace import record_decisions

        geometry = self._legal_geometry(gemm, schedule, gpu)
        sch = s_tir.Schedule(matmul_module(gemm))
        record_decisions(sch, find_matmul(sch), schedule, self.knobs(gemm, gpu))
        sch.enter_postproc()
        tile(sch, geometry)
        return sch.trace

    def _legal_geometry(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Geometry:
        if reason := why_illegal(self, gemm, schedule, gpu):
            raise BuildError(reason)
        return Geometry(gemm, Decisions.of(schedule))
