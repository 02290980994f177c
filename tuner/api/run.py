"""The state that a run's searches share: the machine, the settings, the budget and the listener."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.api.machine import Machine
from tuner.api.result import Result, ResultStatus
from tuner.api.verify import Verifier, groups_of, select
from tuner.database import Database, Record, Status, best_records
from tuner.database.rows import checked_workload
from tuner.errors import CudaError, InputError
from tuner.jobs import Jobs
from tuner.measure.measurer import bytes_needed, memory_shortage
from tuner.measure.worker import WorkerDiedError, WorkerTimeoutError
from tuner.report.while_tuning import LibraryTimer
from tuner.rules.families import families_named, unsupported
from tuner.rules.family import Family
from tuner.search.budget import Budget
from tuner.search.constrained import ConstrainedTrialLog, is_feasible, obstacle
from tuner.search.constraint import FREE, Constraint
from tuner.search.nearby import Nearest
from tuner.search.planning import PlanningProcess
from tuner.search.space import Space
from tuner.search.trial_log import TrialLog
from tuner.workload import Gemm
from tuner.workload.split_norm import with_halves_if

GPU_FAILURES = CudaError, WorkerDiedError, WorkerTimeoutError


@dataclass(frozen=True)
class Settings:
    families: Sequence[Family]
    trials: int
    budget_s: float | None = None
    seed: int = 0
    constraint: Constraint = FREE

    def __post_init__(self) -> None:
        self.constraint.families_among(self.families)
        if not isinstance(self.trials, int) or self.trials < 0:
            raise InputError(f"trials must be a whole number, 0 or more, not {self.trials!r}")
        if not isinstance(self.seed, int):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")
        budget = self.budget_s
        if budget is not None and not (isinstance(budget, int | float) and 0 < budget <= math.inf):
            raise InputError(f"budget must be a positive number of seconds, not {budget!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the families by name."""
        names = [family.name for family in self.families]
        return _settings, (names, self.trials, self.budget_s, self.seed, self.constraint)


def _settings(rules: list[str], *others: Any) -> Settings:
    return Settings(families_named(rules), *others)


class SearchThread(NamedTuple):
    """What the searches on one GPU work with."""

    database: Database
    jobs: Jobs
    nearest: Nearest = lambda *_: []


class Ended(NamedTuple):
    """What has come of one shape or one sweep."""

    item: Any
    outcome: Any
    gpu_failure: str | None = None  # With one, another GPU may try the item, in place of this outcome.


# Carries out the orders that one GPU draws. It may be pickled, and run in a search process.
Work = Callable[["Run", Iterator[Any], SearchThread], Iterator[Ended]]


class Listener:
    """Receives a run's progress, and only logs the warnings. With several GPUs, several threads call it."""

    def began(self, title: str, shapes: int) -> None:
        """A pass over so many shapes starts. The only one of a run has no title."""

    def progressed(self, gemm: Gemm, measured: int, best_us: float | None) -> None:
        """A shape has started, or some of its trials have ended."""

    def finished(self, result: Result) -> None:
        """A shape has its result of this pass."""

    def swept(self, result: Result) -> None:
        """Some more of a range of M has its record."""

    def warned(self, text: str) -> None:
        """Something is amiss with a GPU, a worker or a stored kernel."""
        logging.getLogger("tuner").warning("%s", text)


class Run:
    def __init__(self, machine: Machine, settings: Settings, listener: Listener) -> None:
        self.machine, self.settings = machine, settings
        self.budget = Budget(settings.budget_s)
        self.measures = not machine.absence and settings.trials > 0
        self.listener = listener
        self.planning: PlanningProcess | None = None  # Without it, each sweep plans in a thread.
        self._library = LibraryTimer(machine.gpu, lambda text: self.listener.warned(text))

    def check_constraint(self, gemms: Sequence[Gemm]) -> None:
        """Raises if the fixed decisions rule out every workload. If only some, those are unsupported."""
        gpu, families, constraint = self.machine.gpu, self.settings.families, self.settings.constraint
        supported = [gemm for gemm in gemms if constraint and not self.refusal(gemm)]
        # More rows allow nothing new, unless their number aligns A.
        descending = sorted(supported, key=lambda gemm: gemm.m, reverse=True)
        kinds = {(gemm.any_m, gemm.a_layout == "km" and math.gcd(gemm.m, 16)): gemm for gemm in descending}
        if kinds and not any(is_feasible(gemm, gpu, families, constraint) for gemm in kinds.values()):
            raise InputError(f"{supported[0]}: {self.obstacle(supported[0])}")

    def result_of(self, gemm: Gemm, record: Record, database: Database) -> Result:
        served = best_records(database.records(gemm, record.gpu)) if self.settings.constraint else [record]
        is_served = any(each.schedule == record.schedule for each in served)
        return Result(
            gemm=gemm,
            gpu=record.gpu.name,
            status="measured" if record.status is Status.MEASURED else "predicted",
            time_us=record.time_us,
            schedule=record.schedule,
            reason="" if is_served else _not_served(record, served),
        )

    def time_library(self, gemm: Gemm, thread: SearchThread) -> None:
        """Compares a workload's stored record with the library's default, where that is installed."""
        if self.measures and not self.budget.interrupted:
            self._library.compare(gemm, thread.database, thread.jobs)

    def obstacle(self, gemm: Gemm) -> str:
        constraint = self.settings.constraint
        is_due = constraint and self.budget.run_left_s
        return obstacle(gemm, self.machine.gpu, self.settings.families, constraint) if is_due else ""

    def needed(self, gemms: Iterable[Gemm]) -> list[Gemm]:
        """A model's workloads, less the split norms that this GPU cannot run: the others do their work."""
        gpu, families = self.machine.gpu, self.settings.families
        return with_halves_if(lambda half: not all(any(each.refusals(half, gpu)) for each in families), gemms)

    def refusal(self, gemm: Gemm) -> str:
        gpu = self.machine.gpu
        if reasons := unsupported(gemm, gpu, self.settings.families):
            return "; ".join(reasons)
        shortage = memory_shortage(bytes_needed(gemm, gpu) if self.measures else gemm.bytes_moved, gpu)
        return shortage and f"{shortage}: split it into smaller products, or use a GPU with more"

    def open_log(self, gemm: Gemm, database: Database, families: Sequence[Family] | None = None) -> TrialLog:
        space = Space(gemm, self.machine.gpu, families or self.settings.families, self.settings.constraint)
        kind = ConstrainedTrialLog if space.constraint else TrialLog
        return kind(database, space, self.machine.environments())

    def restore(self, gemm: Gemm, thread: SearchThread) -> None:
        """Rebuilds a workload's imported and damaged records, and its safe one, before it is searched."""
        gpu, database, unbuilt = self.machine.gpu, thread.database, []
        for each in dict.fromkeys((gemm, checked_workload(gemm).any_m, gemm.unpromised)):
            for text in database.set_damaged_aside(each, gpu):
                self.listener.warned(text)
            unbuilt += database.unbuilt_records(each, gpu)
        if self.measures:
            self._rebuild([r for r in unbuilt if r.gemm == gemm or r.status is Status.SAFE], thread)

    def restore_range(self, gemm: Gemm, sizes: range, thread: SearchThread) -> None:
        """Rebuilds the imported and damaged records that a sweep of these M would meet."""
        for text in thread.database.set_damaged_aside(None, self.machine.gpu):
            self.listener.warned(text)
        unbuilt = thread.database.unbuilt_records(None, self.machine.gpu)
        self._rebuild(select([r for r in unbuilt if r.gemm.any_m == gemm.any_m], [], [sizes])[0], thread)

    def _rebuild(self, unbuilt: list[Record], thread: SearchThread) -> None:
        """Compiles each from its schedule, checks it in full, and times it beside the stored records."""
        database = thread.database
        for group in groups_of(unbuilt):
            if self.budget.run_left_s:
                stored = database.safe_records if group[0].status is Status.SAFE else database.records
                verifier = Verifier(database, self.machine, thread.jobs, rebuild=True)
                verifier.check([*stored(group[0].gemm, self.machine.gpu), *group])

    def explained(self, log: TrialLog) -> Result:
        """Returns the result of a search that found no record."""
        if self.budget.run_left_s:
            return self.without_record(log.gemm, "failed", log.explain_failures())
        reason = f"{self.budget.why_spent} before it had a record"
        if log.trials and not log.times_us():
            reason += f"; so far, {log.explain_failures()}"
        return self.without_record(log.gemm, "skipped", reason)

    def without_record(self, gemm: Gemm, status: ResultStatus, reason: str) -> Result:
        return Result(gemm=gemm, gpu=self.machine.gpu.name, status=status, reason=reason)


def gpu_failure(error: Exception | str) -> str:
    return f"the GPU failed, and a later run can try again: {error}"


def _not_served(record: Record, own: list[Record]) -> str:
    if record.status is Status.PREDICTED:
        return "not stored: a prediction with fixed decisions displaces no record"
    if not own or own[0].time_us is None:
        return "not stored: the record that already serves this shape is faster"
    return f"not served: the stored record takes {own[0].time_us:.2f} µs"
