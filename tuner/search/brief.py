"""Searches of about a second, which give the shapes of a long list their first records."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from tuner.database import Record, Status
from tuner.jobs import Jobs
from tuner.plan import Schedule
from tuner.search.budget import Budget
from tuner.search.descent import LEAST_GAIN
from tuner.search.evolution import Evolution
from tuner.search.explore import Explorer, is_over
from tuner.search.final import BRIEF_RACE_SHARE, FINAL_SHARE, hold_final, race_seconds
from tuner.search.ledger import Ledger
from tuner.search.model import CostModel
from tuner.search.probe import Probe
from tuner.search.safe import SafeKernel
from tuner.search.shipped import prior_for_searching

BRIEF_TRIALS = 8
SEARCHES_TO_A_FIT = 12  # of the model
PROMISING = 1.03  # an offer's estimate over that of the record


class Scout:
    """Ranks and builds for the next shapes, in a thread of its own, while the card measures this one."""

    def __init__(self, jobs: Jobs, seed: int) -> None:
        self._jobs, self._seed, self._searches = jobs, seed, 0
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def start(self, ledger: Ledger, trials: int, nearby: Sequence[Schedule]) -> Future[Explorer]:
        if self._searches % SEARCHES_TO_A_FIT == 0:
            self._model = CostModel(ledger.history(), self._seed, prior_for_searching(ledger.gpu))
        self._searches += 1
        model, earlier = self._model.copy(), ledger.earlier_winners()

        def explorer() -> Explorer:
            random = ledger.space.random(self._seed)
            evolution = Evolution(ledger.space, model, random, is_brief=True)
            return Explorer(ledger, self._jobs, trials, evolution, earlier, nearby)

        return self._thread.submit(explorer)


class BriefSearch:
    """Starts at once. With `spares_records`, a workload with a current record waits for its whole search."""

    def __init__(
        self,
        ledger: Ledger,
        jobs: Jobs,
        scout: Scout,
        trials: int,
        nearby: Callable[[], Sequence[Schedule]],
        spares_records: bool,
    ) -> None:
        self._ledger, self._jobs, self._safe = ledger, jobs, SafeKernel(ledger, jobs)
        record, trials = ledger.best_record(Status.MEASURED), min(trials, BRIEF_TRIALS)
        stands = record is not None and ledger.stands(record)
        is_tried = (stands and spares_records) or is_over(ledger, trials)
        self._is_settled = stands and (spares_records or (is_tried and not _has_challenger(ledger)))
        self._explorer = None if is_tried else scout.start(ledger, trials, nearby())

    def finish(self, budget: Budget, progressed: Callable[[], None]) -> Record | None:
        ledger, kernels = self._ledger, {}
        if not budget.run_left_s:
            return ledger.best_record(Status.MEASURED)
        is_brief = not _has_whole_search(ledger)  # whose winner must not be decided in a short race
        longest_s = (BRIEF_RACE_SHARE if is_brief else 1) * race_seconds(ledger)
        race_s = min(longest_s, FINAL_SHARE * budget.shape_left_s)
        if self._explorer is not None:
            explorer = self._explorer.result()
            explorer.run(lambda: budget.is_spent(race_s, may_borrow=not ledger.times_us()), progressed)
            kernels = explorer.kernels
        if not self._is_settled:
            hold_final(ledger, self._jobs, kernels, race_s, budget, is_brief)
        record = ledger.best_record(Status.MEASURED)
        if record is not None and not budget.interrupted:
            self._safe.keep()
        return record


def _has_whole_search(ledger: Ledger) -> bool:
    """A stale or imported record tells of its own, though the trials no longer count."""
    counts = [len(ledger.times_us()), *(record.trials for record in ledger.records(Status.MEASURED))]
    return max(counts) > BRIEF_TRIALS


def _has_challenger(ledger: Ledger) -> bool:
    """Whether a trial has gained since the last final, as when a run was killed between the two."""
    judged = {record.schedule.rule: record.trials for record in ledger.records(Status.MEASURED)}
    times_us = ledger.ranked_us()
    before = (each for rule in ledger.rules for each in list(ledger.times_us(rule))[: judged.get(rule, 0)])
    to_beat_us = (1 - LEAST_GAIN) * min(map(times_us.__getitem__, before), default=math.inf)
    return any(time_us < to_beat_us for time_us in times_us.values())


def _best_us(ledger: Ledger) -> float:
    return min(ledger.ranked_us().values(), default=math.inf)


class Offer:
    """Tries the winner of another M, if the estimate gives it a chance. Its build starts at once."""

    def __init__(self, ledger: Ledger, jobs: Jobs, schedule: Schedule, trials: int) -> None:
        self._ledger, self._jobs = ledger, jobs
        record, fitted = ledger.best_record(Status.MEASURED), ledger.space.borrowed(schedule)
        offered = []
        if record is not None and fitted is not None and ledger.measured < trials:
            own, other = map(ledger.space.estimate_us, (record.schedule, fitted))
            offered = [fitted] if other <= PROMISING * own else []
        self._probe = Probe(ledger, jobs, offered)

    def finish(self, budget: Budget) -> Record | None:
        ledger = self._ledger
        to_beat_us = (1 - LEAST_GAIN) * _best_us(ledger) if ledger.times_us() else 0.0
        built = self._probe.measure() if budget.run_left_s else {}
        if _best_us(ledger) < to_beat_us:
            hold_final(ledger, self._jobs, built, BRIEF_RACE_SHARE * race_seconds(ledger), budget, brief=True)
        return ledger.best_record(Status.MEASURED)
