"""The search driver, which tunes one workload: it builds candidates, times them and stores the winners.

Builds and timings run side by side, and the cost model learns as results arrive. An `Effort` says how much
is done. `scheduler` plans the tasks of a list, and `sweep` those of a range of M.
"""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tuner.database import Failure, Record, Status
from tuner.jobs import Jobs
from tuner.plan import Kernel, Schedule
from tuner.search import stopping
from tuner.search.budget import POLL_S, Budget
from tuner.search.evolution import Evolution
from tuner.search.final_benchmark import FinalBenchmark, final_seconds
from tuner.search.model import CostModel
from tuner.search.safe import SafeKernel
from tuner.search.shipped import prior_for_predicting, prior_for_searching
from tuner.search.trial_log import TrialLog

BRIEF_TRIALS = 8
SHORT_TRIALS = 2 * BRIEF_TRIALS  # A search of no more is not yet a full one.
BATCH = 4  # the fewest candidates that are chosen together
TRIALS_TO_A_SLOT = 3  # more builds at once would choose most candidates before the first result
FINAL_SHARE = 0.25  # the most of a shape's time that its final benchmark may take
MOST_PREDICTED_BUILDS = 32  # under a heavy prologue, most tiles spill


@dataclass(frozen=True)
class Effort:
    """How much work a search does."""

    trials: int | None  # the limit up to which the model proposes candidates; None to time only the seeds
    final_length: float = 1.0  # as a share of the usual one; 0 for no final benchmark
    few_finalists: bool = False  # with no screening
    needs_gain: bool = False  # Unless it explores, only a faster trial challenges a current record.
    is_narrow: bool = False  # It climbs in one tile, and need not try every family.
    searches_to_a_fit: int = 1  # that share one fit of the cost model

    def up_to(self, trials: int) -> "Effort":
        return replace(self, trials=min(self.trials or 0, trials))


FULL = Effort(sys.maxsize)
TRANSFER = Effort(None, 0.25, few_finalists=True, needs_gain=True)  # of another M's winner
BRIEF = replace(TRANSFER, trials=BRIEF_TRIALS, is_narrow=True, searches_to_a_fit=12)
ANCHOR = Effort(sys.maxsize, 0.01)  # at the few M from which a sweep starts
SPAN = replace(ANCHOR, trials=None, searches_to_a_fit=24)  # at the last M of a sweep's span
LOOKUP = Effort(None, 0)


class Task(NamedTuple):
    """One search to be done. `seeds` is called only if needed, since it can be slow in a large database."""

    log: TrialLog
    effort: Effort
    seeds: Callable[[], Iterable[Schedule]] = tuple


class CostModels:
    """The cost models of successive searches, which may share a fit to the other workloads' trials."""

    def __init__(self, seed: int) -> None:
        self.seed, self._searches = seed, 0

    def next_for(self, log: TrialLog, effort: Effort) -> CostModel:
        return self.shared_for(log, effort).copy()

    def shared_for(self, log: TrialLog, effort: Effort) -> CostModel:
        """Returns the same model until the next fit, so it must be copied before it is used."""
        if self._searches % effort.searches_to_a_fit == 0:
            self._model = CostModel(log.history(), self.seed, prior_for_searching(log.gpu))
        self._searches += 1
        return self._model


class Search:
    """Carries out one task. `run` does all of it, and `start` lets its first builds begin earlier."""

    def __init__(self, task: Task, jobs: Jobs, models: CostModels) -> None:
        self.log, self.effort, self._seeds = task
        self._jobs, self._models, self._trials = jobs, models, task.effort.trials or 0
        self._kernels: dict[Schedule, Kernel] = {}
        self._pending: dict[Future[Any], Schedule] = {}
        self._is_started = False
        self._opening: Future[None] | None = None
        self._evolution: Evolution | None = None
        self._safe: SafeKernel | None = None
        self.final = FinalBenchmark(self.log, jobs, self._kernels)

    def start(self, thread: Executor | None = None) -> None:
        """Chooses the first candidates and starts their builds. The slow ranking runs in `thread`."""
        if self._is_started:
            return
        log, self._is_started = self.log, True
        if self.effort.trials is None:
            self._build(each for each in dict.fromkeys(self._seeds()) if not log.has_tried(each))
            return
        self._safe = SafeKernel(log, self._jobs)
        if not stopping.is_over(log, self._trials):
            inputs = self._models.next_for(log, self.effort), log.earlier_winners(), self._seeds()
            if thread is None:
                self._open(*inputs)
            else:
                self._opening = thread.submit(self._open, *inputs)

    def run(self, budget: Budget, progressed: Callable[[], None] = lambda: None) -> Record | None:
        """Measures until the trials, the gains or the budget are used up, and returns the best record."""
        log = self.log
        if not budget.run_left_s:
            return log.best_record(Status.MEASURED)
        final_s = min(self.effort.final_length * final_seconds(log), FINAL_SHARE * budget.shape_left_s)
        self.measure(lambda: budget.is_spent(final_s, may_borrow=not log.times_us()), progressed)
        if self._needs_final():
            self.final.run(final_s, budget, self.effort.few_finalists)
        record = log.best_record(Status.MEASURED)
        if record is not None and self._safe is not None and not budget.interrupted:
            self._safe.keep()
        return record

    def measure(
        self, must_stop: Callable[[], bool] = lambda: False, progressed: Callable[[], None] = lambda: None
    ) -> None:
        """Builds and times candidates, and commits a trial for each."""
        self.start()
        if self._opening is not None:
            self._opening.result()
        try:
            while self._pending and not must_stop():
                done = wait(self._pending, POLL_S, FIRST_COMPLETED).done
                for future in [each for each in self._pending if each in done]:  # a set's order varies
                    self._collect(future)
                progressed()
                if done and self._evolution is not None and not must_stop():
                    self._refill(self._evolution)
        finally:
            for future in self._pending:
                future.cancel()
        # A measurement that has begun is kept. Builds that have are left to fill the cache.
        for future, schedule in list(self._pending.items()):
            if schedule in self._kernels and not future.cancelled():
                self._collect(future)

    def predict(self, budget: Budget) -> Record | None:
        """Compiles the model's best pick that builds cleanly, unless there is a measured record already."""
        log = self.log
        stored = log.best_record(Status.MEASURED) or log.best_record(Status.PREDICTED)
        if (stored is not None and stored.status is Status.MEASURED) or not budget.run_left_s:
            return stored
        evolution = evolution_for_predicting(log, self._models.seed)
        evolution.adopt(self._seeds(), 0)
        for schedule in evolution.fallbacks()[:MOST_PREDICTED_BUILDS]:
            if stored is not None and stored.schedule == schedule and log.is_current(stored):
                break
            if not isinstance(kernel := self._jobs.build(log.gemm, schedule).result(), Failure):
                record = log.new_record(schedule, Status.PREDICTED, kernel)
                log.replace_records(Status.PREDICTED, [record], log.rules)
                return record
            log.add(schedule, kernel)
        return stored

    def _open(self, model: CostModel, earlier: Iterable[Schedule], seeds: Iterable[Schedule]) -> None:
        """Starts the first builds. It reads no database, so any thread may call it."""
        space = self.log.space
        evolution = Evolution(space, model, space.random(self._models.seed), self.effort.is_narrow)
        for schedule in self.log.trials:
            evolution.take(schedule)
        for schedule in earlier:
            if self._wanted and evolution.is_open(schedule):
                evolution.take(schedule)
                self._build([schedule])
        self._build(evolution.adopt(seeds, min(self._wanted // BATCH, BATCH)))
        self._refill(evolution)
        self._evolution = evolution

    @property
    def _wanted(self) -> int:
        """How many more candidates may start."""
        return max(stopping.trials_left(self.log, self._trials) - len(self._pending), 0)

    def _refill(self, evolution: Evolution) -> None:
        """Keeps a batch more in flight than there are cores, so that none waits for the model."""
        log, trials = self.log, self._trials
        most_slots = max(stopping.trial_limit(log.space, trials) // TRIALS_TO_A_SLOT, BATCH)
        slots = min(self._jobs.build_slots, most_slots)
        if not self._wanted or len(self._pending) > slots:
            return
        count = min(self._wanted, slots + max(slots // 2, BATCH) - len(self._pending))
        best, is_stalled = stopping.last_gain(log, trials)
        descending = count if is_stalled else count - max(self._wanted - int(stopping.LAST_SHARE * trials), 0)
        neighbours = stopping.untried_neighbours(log, best) if descending > 0 else []
        if is_stalled and not any(map(evolution.is_open, neighbours)):
            return
        if times_us := log.times_us():
            evolution.learn(times_us)
        self._build(picks := evolution.adopt(neighbours, max(descending, 0)))
        if not is_stalled and len(picks) < count:
            self._build(evolution.propose(count - len(picks)))

    def _build(self, schedules: Iterable[Schedule]) -> None:
        for schedule in schedules:
            self._pending[self._jobs.build(self.log.gemm, schedule)] = schedule

    def _collect(self, future: Future[Any]) -> None:
        schedule, result = self._pending.pop(future), future.result()
        if isinstance(result, Kernel):
            self._kernels[schedule] = result
            self._pending[self._jobs.measure(self.log.gemm, result)] = schedule
        else:
            self.log.add(schedule, result)

    def _needs_final(self) -> bool:
        if not self.effort.final_length:
            return False
        may_skip = self.effort.needs_gain and self._evolution is None and self.log.has_settled_record()
        return not may_skip or stopping.has_gained_since_final(self.log)


def evolution_for_predicting(log: TrialLog, seed: int) -> Evolution:
    model = CostModel(log.history(), seed, prior_for_predicting(log.gpu))
    return Evolution(log.space, model, log.space.random(seed))
