"""One run over a list of workloads."""

import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tuner.api.machine import Machine
from tuner.api.restoring import Restorer
from tuner.api.result import Result
from tuner.database import Database, Record, Status, best_records
from tuner.errors import CudaError, InputError
from tuner.jobs import Jobs
from tuner.measure.referee import bytes_needed, memory_shortage
from tuner.measure.worker import WorkerDiedError, WorkerTimeoutError
from tuner.rules.families import unsupported
from tuner.rules.family import Family
from tuner.search.budget import Budget
from tuner.search.constrained import open_ledger
from tuner.search.constraint import FREE, Constraint
from tuner.search.feasibility import is_feasible, obstacle
from tuner.search.shape import ShapeSearch
from tuner.search.space import Space
from tuner.workload import Gemm

CARD_FAILURES = CudaError, WorkerDiedError, WorkerTimeoutError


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


class Listener:
    """Hears how a run goes. This one ignores it."""

    def progressed(self, gemm: Gemm, measured: int, best_us: float | None) -> None:
        """A shape has started, or some of its trials have ended."""

    def finished(self, result: Result) -> None:
        """A shape has its result."""

    def swept(self, result: Result) -> None:
        """Some more of a range of M has its record."""

    def noted(self, text: str) -> None:
        """Something in the database was damaged."""


class Run:
    def __init__(self, machine: Machine, settings: Settings, listener: Listener) -> None:
        self.machine, self.settings = machine, settings
        self.budget = Budget(settings.budget_s)
        self.measures = not machine.absence and settings.trials > 0
        self.listener = listener

    def tune(self, gemms: Sequence[Gemm], database: Database, jobs: Jobs, spared: int = 0) -> list[Result]:
        """A result for each workload. Ctrl-C sets `budget.interrupted`, and the rest are not tuned.

        `spared` is how many shapes' shares of the budget to leave for later.
        """
        refusals = [self._refusal(gemm) for gemm in gemms]
        shapes_left, results = refusals.count("") + spared, []
        with stopping_on_interrupt(self.budget):
            for gemm, refusal in zip(gemms, refusals, strict=True):
                if not refusal:
                    self.budget.start_shape(shapes_left)
                    shapes_left -= 1
                if reason := refusal or self._obstacle(gemm):
                    result = Result(gemm=gemm, gpu=self.machine.gpu.name, status="unsupported", reason=reason)
                else:
                    result = self._tune_shape(gemm, database, jobs)
                results.append(result)
                self.listener.finished(result)
        return results

    def check_constraint(self, gemms: Sequence[Gemm]) -> None:
        """Raises if it leaves nothing to tune. If it rules out only some workloads, those are unsupported."""
        gpu, families, constraint = self.machine.gpu, self.settings.families, self.settings.constraint
        supported = [gemm for gemm in gemms if constraint and not self._refusal(gemm)]
        # More rows allow nothing new, unless their number aligns A.
        descending = sorted(supported, key=lambda gemm: gemm.m, reverse=True)
        kinds = {(gemm.any_m, gemm.a_layout == "km" and math.gcd(gemm.m, 16)): gemm for gemm in descending}
        if kinds and not any(is_feasible(gemm, gpu, families, constraint) for gemm in kinds.values()):
            raise InputError(f"{supported[0]}: {self._obstacle(supported[0])}")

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

    def _obstacle(self, gemm: Gemm) -> str:
        constraint = self.settings.constraint
        is_due = constraint and self.budget.run_left_s
        return obstacle(gemm, self.machine.gpu, self.settings.families, constraint) if is_due else ""

    def _refusal(self, gemm: Gemm) -> str:
        gpu = self.machine.gpu
        if reasons := unsupported(gemm, gpu, self.settings.families):
            return "; ".join(reasons)
        shortage = memory_shortage(bytes_needed(gemm, gpu) if self.measures else gemm.bytes_moved, gpu)
        return shortage and f"{shortage}: split it into smaller products, or use a card with more"

    def _tune_shape(self, gemm: Gemm, database: Database, jobs: Jobs) -> Result:
        restorer = Restorer(database, self.machine, jobs, self.listener.noted)
        if (unbuilt := restorer.waiting_for(gemm)) and self.measures:
            restorer.rebuild(unbuilt, self.budget)
        space = Space(gemm, self.machine.gpu, self.settings.families, self.settings.constraint)
        ledger = open_ledger(database, space, self.machine.environments())
        search = ShapeSearch(space, ledger, jobs, self.budget, self.settings.seed)

        def progressed() -> None:
            self.listener.progressed(gemm, ledger.measured, min(ledger.times_us().values(), default=None))

        progressed()
        try:
            record = search.measure(self.settings.trials, progressed) if self.measures else search.predict()
        except CARD_FAILURES as error:
            return self._failed(gemm, card_failure(error))
        if record is not None:
            return self.result_of(gemm, record, database)
        if self.budget.interrupted:
            return self._failed(gemm, "interrupted before it had a record")
        if not self.budget.run_left_s:
            return self._failed(gemm, "the budget ran out before it had a record")
        return self._failed(gemm, ledger.explain_failures())

    def _failed(self, gemm: Gemm, reason: str) -> Result:
        return Result(gemm=gemm, gpu=self.machine.gpu.name, status="failed", reason=reason)


def card_failure(error: Exception) -> str:
    return f"the card failed, and a later run can try again: {error}"


def _not_served(record: Record, own: list[Record]) -> str:
    if record.status is Status.PREDICTED:
        return "not stored: a prediction with fixed decisions displaces no record"
    if not own or own[0].time_us is None:
        return "not stored: the record that already serves this shape is faster"
    return f"not served: the standing record takes {own[0].time_us:.2f} µs"


@contextmanager
def stopping_on_interrupt(budget: Budget) -> Iterator[None]:
    """The first Ctrl-C lets the shape in hand have its final. The second raises KeyboardInterrupt."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def stop(*_: object) -> None:
        budget.interrupt()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
