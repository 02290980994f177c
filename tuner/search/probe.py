"""A short search at one M of a sweep: which kernel wins there, and up to which M it stays the best."""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from typing import NamedTuple

from tuner.database import Failure
from tuner.jobs import Jobs
from tuner.plan import Kernel, Schedule, ceil_div
from tuner.rules.families import completed, family_of
from tuner.search.estimate import estimate
from tuner.search.evolution import Evolution
from tuner.search.finalists import heat_times
from tuner.search.ledger import Ledger
from tuner.search.model import CostModel
from tuner.search.power import handicapped, within
from tuner.search.shipped import prior_for_searching
from tuner.search.space import Space
from tuner.workload.gemm import MAX_SIZE

PROBES_TO_A_SEARCH = 16  # that take as many of the model's picks as one whole search
PROBES_TO_A_FIT = 6  # of the model
HEAT_MARGIN = 1.08
HEAT_RUNNERS = 6
TIE_MARGIN = 1.005  # within it the longer step wins, which saves a switch
FLAT_MARGIN = 1.03
LONGEST_SLOPE = 1.1  # how far M may grow past a step, as long as the time of a row does not
STRIDES = 64  # of one step, about, where its rows of tiles are many


class Winner(NamedTuple):
    schedule: Schedule
    last_m: int


class Proposer:
    """Chooses what a probe tries: winners at other M, which `known` collects, and the model's picks."""

    def __init__(self, known: list[Schedule], trials: int, seed: int) -> None:
        self.known, self._seed = [completed(each) for each in known], seed
        self._new_trials = ceil_div(trials, PROBES_TO_A_SEARCH)
        self._probes = 0

    def candidates(self, ledger: Ledger) -> list[Schedule]:
        if self._probes % PROBES_TO_A_FIT == 0:
            self._model = CostModel(ledger.history(), self._seed, prior_for_searching(ledger.gpu))
        self._probes += 1
        random = ledger.space.random(self._seed)
        evolution = Evolution(ledger.space, self._model, random)
        for failed in ledger.trials.keys() - ledger.times_us().keys():
            evolution.take(failed)
        latest = evolution.adopt(self.known[-1:], 1)
        others = evolution.adopt(self.known, self._new_trials // 2)
        return [*latest, *others, *evolution.propose(self._new_trials)]


class Probe:
    """Its kernels start building at once. A schedule that the ledger has a trial for is not repeated."""

    def __init__(self, ledger: Ledger, jobs: Jobs, schedules: Iterable[Schedule]) -> None:
        self.ledger, self._jobs = ledger, jobs
        new = (each for each in dict.fromkeys(schedules) if not ledger.has_tried(each))
        self._builds = [(jobs.build(ledger.gemm, each), each) for each in new]

    def measure(self) -> dict[Schedule, Kernel]:
        """Commits a trial for each, and returns the kernels that were built."""
        ledger, kernels, pending = self.ledger, {}, dict(self._builds)
        while pending:
            # Of those that are ready, the first: a set's order would break ties differently in each run.
            build = next(filter(wait(pending, return_when=FIRST_COMPLETED).done.__contains__, pending))
            schedule = pending.pop(build)
            result: Kernel | float | Failure = build.result()
            if isinstance(result, Kernel):
                kernels[schedule] = result
                result = self._jobs.measure(ledger.gemm, result).result()
            ledger.add(schedule, result)
        return kernels

    def winner(self) -> Winner | None:
        built, space = self.measure(), self.ledger.space
        if not (close := within(self.ledger.ranked_us(), HEAT_MARGIN)):
            return None
        rested = heat_times(self.ledger, self._jobs, built, close, HEAT_RUNNERS)
        tied = within(handicapped(space, rested), TIE_MARGIN) or close[:1]
        return max((Winner(each, step_end(space, each)) for each in tied), key=lambda winner: winner.last_m)


def step_end(space: Space, schedule: Schedule) -> int:
    """The last M before the schedule's time jumps, by the estimate. It is the end of a row of tiles."""
    gemm, gpu, family = space.gemm, space.gpu, family_of(schedule)
    shape = family.footprint(gemm, schedule, gpu)
    height = shape.tile_m * shape.cluster_m
    stride = height * ceil_div(gemm.m, STRIDES * height)

    def time_us(m: int) -> float:
        return estimate(replace(gemm, m=m), shape, gpu).time_us

    last = min(ceil_div(gemm.m, height) * height, MAX_SIZE)
    step_us, row_us = time_us(last), time_us(gemm.m) / gemm.m
    while (further := last + stride) <= MAX_SIZE:
        is_flat = time_us(further) <= FLAT_MARGIN * step_us
        is_slope = further <= LONGEST_SLOPE * gemm.m and time_us(further) / (last + 1) <= FLAT_MARGIN * row_us
        if not (is_flat or is_slope) or any(family.violations(replace(gemm, m=further), schedule, gpu)):
            break
        last = further
    return last
