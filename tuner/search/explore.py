"""The search loop: builds and measurements run side by side, and the model learns as results arrive."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from tuner.jobs import Jobs
from tuner.plan import Kernel, Schedule
from tuner.search.descent import LAST_SHARE, has_converged, is_stalled, lead_of, untried_neighbours
from tuner.search.evolution import Evolution
from tuner.search.ledger import Ledger
from tuner.search.space import Space
from tuner.workload import Gemm
from tuner.workload.accuracy import bound
from tuner.workload.gemm import operations_of

MIN_UNBUILT_LIMIT = 16
MOST_ADOPTED, TRIALS_TO_AN_ADOPTION = 4, 4
# A short search leaves cores idle, or it would have chosen every candidate before the first result.
TRIALS_TO_A_SLOT, CUT_TRIALS_TO_A_SLOT, LEAST_BATCH = 4, 3, 4
# At the power limit, short timings soon cannot tell the leaders apart, and the final needs the time.
POWER_LIMITED_SHARE, UNCUT_TRIALS = 2 / 3, 64
# Where builds are slow too, there is time for about two rounds of them, so a failed one is not replaced.
SLOW_BUILD_SHARE, UNCUT_SLOW_TRIALS = 3 / 8, 32
_POLL_S = 0.05  # how soon a deadline or an interrupt is noticed


def trials_left(ledger: Ledger, trials: int) -> int:
    """Builds that keep failing end a search too."""
    if ledger.unbuilt >= max(trials, MIN_UNBUILT_LIMIT):
        return 0
    return max(_limit(ledger.space, trials, ledger.unbuilt) - ledger.measured, 0)


def _limit(space: Space, trials: int, unbuilt: int = 0) -> int:
    if not space.is_power_limited:
        return trials
    if _builds_slowly(space.gemm):
        return max(int(SLOW_BUILD_SHARE * trials) - unbuilt, min(trials, UNCUT_SLOW_TRIALS))
    return max(int(POWER_LIMITED_SHARE * trials), min(trials, UNCUT_TRIALS))


def _builds_slowly(gemm: Gemm) -> bool:
    """A function such as GELU is unrolled over a whole tile, and a chain has two products to compile."""
    return gemm.chain is not None or any(bound(op, fast_math=False) for op in operations_of(gemm))


def is_over(ledger: Ledger, trials: int) -> bool:
    return not trials_left(ledger, trials) or has_converged(ledger, trials)


class Explorer:
    """Starts its first builds at once, and reads no database for that, so another thread can make it."""

    def __init__(
        self,
        ledger: Ledger,
        jobs: Jobs,
        trials: int,
        evolution: Evolution,
        earlier_winners: Iterable[Schedule],
        nearby_winners: Iterable[Schedule],
    ) -> None:
        self.kernels: dict[Schedule, Kernel] = {}
        self._ledger, self._jobs, self._trials, self._evolution = ledger, jobs, trials, evolution
        filled = min(trials // TRIALS_TO_A_SLOT, _limit(ledger.space, trials) // CUT_TRIALS_TO_A_SLOT)
        self._most_slots = max(filled, LEAST_BATCH)
        self._pending: dict[Future[Any], Schedule] = {}
        for schedule in ledger.trials:
            evolution.take(schedule)
        for schedule in earlier_winners:
            if self._wanted and evolution.is_open(schedule):
                evolution.take(schedule)
                self._start([schedule])
        self._start(evolution.adopt(nearby_winners, min(self._wanted // TRIALS_TO_AN_ADOPTION, MOST_ADOPTED)))
        self._refill()

    def run(self, must_stop: Callable[[], bool], progressed: Callable[[], None]) -> None:
        try:
            while self._pending and not must_stop():
                done = wait(self._pending, _POLL_S, FIRST_COMPLETED).done
                for future in [each for each in self._pending if each in done]:  # a set's order varies
                    self._collect(future)
                progressed()
                if done and not must_stop():
                    self._refill()
        finally:
            for future in self._pending:
                future.cancel()
        # A measurement that has begun is kept. Builds that have are left to fill the cache.
        for future, schedule in list(self._pending.items()):
            if schedule in self.kernels and not future.cancelled():
                self._collect(future)

    @property
    def _wanted(self) -> int:
        """How many more candidates may start."""
        return max(trials_left(self._ledger, self._trials) - len(self._pending), 0)

    def _refill(self) -> None:
        """Keeps a batch more in flight than there are cores, so that none waits for the model."""
        ledger, evolution = self._ledger, self._evolution
        slots = min(self._jobs.build_slots, self._most_slots)
        if not self._wanted or len(self._pending) > slots:
            return
        count = min(self._wanted, slots + max(slots // 2, LEAST_BATCH) - len(self._pending))
        lead = lead_of(ledger)
        stalled = is_stalled(lead, self._trials)
        descending = count if stalled else count - max(self._wanted - int(LAST_SHARE * self._trials), 0)
        neighbours = untried_neighbours(ledger, lead) if descending > 0 else []
        if stalled and not any(map(evolution.is_open, neighbours)):
            return
        if times_us := ledger.times_us():
            evolution.learn(times_us)
        picks = evolution.adopt(neighbours, max(descending, 0))
        self._start(picks)
        if not stalled and len(picks) < count:
            self._start(evolution.propose(count - len(picks)))

    def _start(self, schedules: Iterable[Schedule]) -> None:
        for schedule in schedules:
            self._pending[self._jobs.build(self._ledger.gemm, schedule)] = schedule

    def _collect(self, future: Future[Any]) -> None:
        schedule, result = self._pending.pop(future), future.result()
        if isinstance(result, Kernel):
            self.kernels[schedule] = result
            self._pending[self._jobs.measure(self._ledger.gemm, result)] = schedule
        else:
            self._ledger.add(schedule, result)
