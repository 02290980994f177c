"""What a rule family offers to the search and to the compiler."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tuner.hardware import Gpu
from tuner.plan import Plan, Schedule
from tuner.rules.decisions import Knobs as Knobs
from tuner.rules.decisions import RuleDecisions
from tuner.workload import Gemm

if TYPE_CHECKING:
    from tvm import IRModule
    from tvm.s_tir import Trace


class Footprint(NamedTuple):
    """What a schedule asks of the GPU, in terms that both families share."""

    tile_m: int  # one block's tile, in elements
    tile_n: int
    tile_k: int
    stages: int
    threads: int
    shared_bytes: int
    registers: int  # of each thread; an estimate
    step_cycles: float  # a multiprocessor's math and shared-memory reads for one tile_k of one tile
    group_m: int  # rows of tiles that run side by side
    load_cost: float = 1.0  # the time to fetch a stage, over the time that its bytes alone would take
    waits_for_loads: bool = False  # threads carry a stage in themselves, so more stages hide no latency
    store_cost: float = 1.0  # likewise, for the output
    repacked_bytes: int = 0  # that a kernel before copies
    stream_k: bool = False  # the last wave's steps are shared evenly, and a second kernel adds the parts
    split_k: int = 1  # slices of K that a second kernel adds
    cluster_k: int = 1  # slices of each of those, which a cluster adds
    cluster_m: int = 1
    cluster_n: int = 1
    persistent: bool = False  # one block on each multiprocessor takes tile after tile
    overlaps_epilogue: bool = False
    dependent_launch: bool = False
    separate_link: bool = False  # these are a chain's first product's, and more kernels run its second
    second: "Footprint | None" = None  # that of an expert layer's second product, where these are its first's
    sort_kernels: int = 0  # of an expert layer
    mirrors: bool = False  # only the clusters on and below the diagonal run


@dataclass(frozen=True)
class Program:
    """A tiled program, not yet lowered.

    Each step of `plan` names a device function of the lowered module, and its arguments name that
    function's parameters. The compiler puts them in the function's order and drops the unused ones.
    """

    module: "IRModule"
    pipeline: str  # the name of a registered TIR pipeline
    plan: Plan
    before: "Program | None" = None  # has the first steps' functions, if they need another pipeline

    @property
    def parts(self) -> tuple["Program", ...]:
        """Those that are lowered one by one, with itself last."""
        return (*self.before.parts, self) if self.before else (self,)


class Family(Protocol):
    """A family of kernels. Only `program` and `trace` import TVM, so that a search runs without it."""

    name: str
    version: int  # raised whenever the same decisions start to yield another kernel
    decisions: type[RuleDecisions]
    for_any_rows: Mapping[str, int] = {}  # the decisions that make a seed take matrices at any alignment
    takes_unsorted_pairs: bool = False  # of an expert layer; see `LayerProduct`

    @functools.cached_property
    def launch_only(self) -> frozenset[str]:
        """The decisions that change the plan, and never the generated code."""
        return frozenset(name for name, row in self.decisions.table().items() if row.launch_only)

    def knobs(self, gemm: Gemm, gpu: Gpu) -> Knobs:
        """The choices worth searching. A legal schedule may lie outside them."""
        return self.decisions.choices(gemm, gpu)

    def completed(self, schedule: Schedule) -> Schedule:
        """The same schedule, with the default of each decision that was added after it was stored."""
        return self.decisions.of(schedule).schedule

    def refusals(self, gemm: Gemm, gpu: Gpu) -> Iterator[str]:
        """Why no schedule runs a workload that the rules support. Taking a chain means fusing it."""

    def seeds(self, gemm: Gemm, gpu: Gpu) -> Iterator[Schedule]:
        """A schedule for each tile geometry, with sensible other decisions. Some may be illegal."""

    def violations(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
        """Why the schedule is illegal; nothing if it is legal."""

    def footprint(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Footprint: ...

    def describe(self, schedule: Schedule) -> str:
        """A few words for a table, starting with the family's name and the tile."""

    def plan(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Plan:
        """The launch plan of its `program`."""

    def program(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Program: ...

    def trace(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> "Trace":
        """The schedule as a MetaSchedule trace."""


def why_illegal(family: Family, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> str:
    """Returns a sentence on why the schedule is illegal, or an empty one if it is legal."""
    reasons = "; ".join(family.violations(gemm, schedule, gpu))
    return reasons and f"{schedule} is illegal for {gemm}: {reasons}"
