"""The search loop: builds and measurements run side by side, and the model learns as results arrive."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from tuner.jobs import Jobs
from tuner.plan import Kernel, Schedule
from tuner.search.evolution import Evolution
from tuner.search.ledger import Ledger

MIN_UNBUILT_LIMIT = 16
_POLL_S = 0.05  # how soon a deadline or an interrupt is noticed


class Explorer:
    def __init__(self, ledger: Ledger, jobs: Jobs, trials: int) -> None:
        self.kernels: dict[Schedule, Kernel] = {}
        self._ledger, self._jobs, self._trials = ledger, jobs, trials
        self._batch = max(jobs.build_slots // 2, 4)
        self._pending: dict[Future[Any], Schedule] = {}

    @property
    def wanted(self) -> int:
        """How many more candidates may start. Builds that keep failing end the search too."""
        if self._ledger.unbuilt >= max(self._trials, MIN_UNBUILT_LIMIT):
            return 0
        return max(self._trials - self._ledger.measured - len(self._pending), 0)

    def run(
        self, evolution: Evolution, must_stop: Callable[[], bool], progressed: Callable[[], None]
    ) -> None:
        try:
            self._resume(evolution)
            while not must_stop():
                self._refill(evolution)
                if not self._pending:
                    break
                done = wait(self._pending, _POLL_S, FIRST_COMPLETED).done
                for future in [each for each in self._pending if each in done]:  # a set's order varies
                    self._collect(future)
                progressed()
        finally:
            for future in self._pending:
                future.cancel()
        # A measurement that has begun is kept. Builds that have are left to fill the cache.
        for future, schedule in list(self._pending.items()):
            if schedule in self.kernels and not future.cancelled():
                self._collect(future)

    def _resume(self, evolution: Evolution) -> None:
        """Skips what is current, and starts with earlier winners."""
        for schedule in self._ledger.trials:
            evolution.take(schedule)
        for schedule in self._ledger.earlier_winners():
            if self.wanted and evolution.is_open(schedule):
                evolution.take(schedule)
                self._start(schedule)

    def _refill(self, evolution: Evolution) -> None:
        """Keeps a batch more in flight than there are cores, so that none waits for the model."""
        slots = self._jobs.build_slots
        if self.wanted and len(self._pending) <= slots:
            evolution.learn(self._ledger.times_us())
            for schedule in evolution.propose(min(self.wanted, slots + self._batch - len(self._pending))):
                self._start(schedule)

    def _start(self, schedule: Schedule) -> None:
        self._pending[self._jobs.build(self._ledger.gemm, schedule)] = schedule

    def _collect(self, future: Future[Any]) -> None:
        schedule, result = self._pending.pop(future), future.result()
        if isinstance(result, Kernel):
            self.kernels[schedule] = result
            self._pending[self._jobs.measure(self._ledger.gemm, result)] = schedule
        else:
            self._ledger.add(schedule, result)
