"""Checks and times stored records again, with no search."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from tuner.api.machine import Machine
from tuner.api.stored import is_stale
from tuner.database import Database, Failure, Outcome, Record, Status, Times
from tuner.database.rows import checked_workload, grouped
from tuner.errors import CudaError, DatabaseError
from tuner.jobs import Jobs
from tuner.measure.measurer import bytes_needed, memory_shortage
from tuner.measure.worker import WorkerDiedError, WorkerError, WorkerTimeoutError
from tuner.plan import Kernel
from tuner.rules.families import FAMILIES, completed
from tuner.search.final_benchmark import final_seconds, raise_if_gpu_failed
from tuner.search.space import Space
from tuner.search.trial_log import TrialLog
from tuner.workload import Gemm
from tuner.workload.split_norm import with_halves_if


class State(StrEnum):
    PASSED = "passed"
    REBUILT = "rebuilt"  # today's build of its decisions passed
    FAILED = "failed"
    UNCHECKED = "unchecked"  # for want of a working GPU, which says nothing of the record
    SKIPPED = "skipped"  # it is not served on this GPU


@dataclass(frozen=True)
class Finding:
    record: Record  # as it was stored
    state: State
    stale: bool  # before this check
    renewed: Record | None = None  # this GPU's record from now on, unless a rival of its family is faster
    detail: str = ""
    stays_stale: bool = False
    unstored: bool = False  # the database could not be written

    @property
    def time_us(self) -> float | None:
        return self.renewed.time_us if self.renewed else None

    @property
    def isolated_us(self) -> float | None:
        return self.renewed.isolated_us if self.renewed else None


def select(
    records: Sequence[Record], gemms: Sequence[Gemm], ranges: Sequence[range] | None
) -> tuple[list[Record], list[Gemm]]:
    """Returns the records of `gemms` with their safe ones, and the workloads that have none.

    No `gemms` means all. With `ranges`, each of them is an `any_m`, and a record must cover one of those M.
    """
    winners = [record for record in records if record.status is not Status.SAFE]
    safe = [record for record in records if record.status is Status.SAFE]
    if ranges is not None:
        winners = [r for r in winners if any(_overlap(r.covered_m, sizes) for sizes in ranges)]
    named = set(gemms)
    subjects = [record.gemm if ranges is None else record.gemm.any_m for record in winners]
    winners = [record for record, gemm in zip(winners, subjects, strict=True) if gemm in named or not named]
    if gemms or ranges:
        families = {checked_workload(record.gemm) for record in winners}
        safe = [record for record in safe if checked_workload(record.gemm) in families]
    found = set(subjects)
    return [*winners, *safe], [
        gemm for gemm in with_halves_if(found.__contains__, gemms) if gemm not in found
    ]


class Verifier:
    def __init__(self, database: Database, machine: Machine, jobs: Jobs, rebuild: bool = False) -> None:
        self._database, self._machine, self._jobs, self._rebuild = database, machine, jobs, rebuild
        self._gpu, self._environments = machine.gpu, machine.environments()

    def verify(self, records: Sequence[Record]) -> Iterator[list[Finding]]:
        """Yields the findings of one workload at a time, each after it is stored."""
        held = *self._database.records(gpu=self._gpu), *self._database.safe_records(gpu=self._gpu)
        own = grouped(held, lambda record: (record.gemm.any_m, record.status))
        for group in groups_of(records):
            gemm, status = group[0].gemm, Status.SAFE if group[0].status is Status.SAFE else Status.MEASURED
            settled = own.get((gemm.any_m, status), ())
            yield self._of_group(group, any(gemm.m in record.covered_m for record in settled))

    def _of_group(self, group: list[Record], has_own: bool) -> list[Finding]:
        """Checks one group. Other GPUs' records are tried only where they would be served."""
        if self._machine.absence:
            return self._untried(group, State.UNCHECKED, "no GPU")
        runnable = [record for record in group if record.gpu.arch == self._gpu.arch]
        spare = [record for record in runnable if has_own and not self._is_own(record)]
        findings = self.check([record for record in runnable if record not in spare])
        if findings and all(finding.state is State.FAILED for finding in findings):
            findings += self.check(spare)
        else:
            findings += self._untried(spare, State.SKIPPED, "this GPU has a record of its own")
        others = [record for record in group if record not in runnable]
        return findings + self._untried(others, State.SKIPPED, f"it is not for {self._gpu.arch}")

    def _untried(self, records: list[Record], state: State, cause: str) -> list[Finding]:
        return [self._finding(record, state, cause) for record in records]

    def check(self, records: list[Record]) -> list[Finding]:
        """Checks the records of one group, which must be for this GPU's architecture."""
        waiting = [record for record in records if not (record.is_built or self._rebuild)]
        untried = self._untried(waiting, State.UNCHECKED, "it has no binary, and --rebuild compiles one")
        ready = [record for record in records if record not in waiting]
        return self._findings(ready) + untried if ready else untried

    def _findings(self, records: list[Record]) -> list[Finding]:
        gemm, is_safe = records[0].checked_gemm, records[0].status is Status.SAFE
        if shortage := memory_shortage(bytes_needed(gemm, self._gpu), self._gpu):
            return self._untried(records, State.UNCHECKED, f"checking it {shortage}")
        log = TrialLog(self._database, Space(gemm, self._gpu, list(FAMILIES.values())), self._environments)
        try:
            attempts = self._attempts(log, records, 0 if is_safe else final_seconds(log))
        except (CudaError, WorkerError, WorkerDiedError, WorkerTimeoutError) as error:
            return self._untried(records, State.UNCHECKED, f"the GPU failed: {error}")
        findings = [self._judged(record, *tried) for record, tried in zip(records, attempts, strict=True)]
        try:
            for attempt in dict.fromkeys(attempt for tried in attempts for attempt in tried):
                if isinstance(attempt.result, Failure):
                    log.add(attempt.finalist.schedule, attempt.result, attempt.finalist.environment)
            self._store(log, findings, is_safe)
            for record in (each.record for each in findings if each.state is not State.UNCHECKED):
                if not record.is_built and self._is_own(record):
                    self._database.drop_unbuilt(record)
            return findings
        except DatabaseError as error:
            cause = f"this is not stored: {error}"
            return [replace(each, detail=_joined(each.detail, cause), unstored=True) for each in findings]

    def _attempts(self, log: TrialLog, records: list[Record], seconds: float) -> list[list["_Attempt"]]:
        """Times each record's binary, and today's build of it if one is due, all together."""
        finalists = [self._here(record) for record in records]
        builds = {
            finalist: self._jobs.build(log.gemm, finalist.schedule)
            for record, finalist in zip(records, finalists, strict=True)
            if self._rebuild and (is_stale(record, self._machine) or not record.is_built)
        }
        built = {finalist: build.result() for finalist, build in builds.items()}
        fresh = [kernel for kernel in built.values() if isinstance(kernel, Kernel)]
        kernels = list(dict.fromkeys([*(each.kernel for each in finalists if each.is_built), *fresh]))
        results = self._jobs.final(log.gemm, kernels, seconds).result()
        raise_if_gpu_failed(results, much_to_lose=True)
        finalists = [replace(each, card=self._jobs.card) for each in finalists]
        result_of = dict(zip(kernels, results, strict=True))

        def timed(finalist: Record) -> _Attempt:
            return _Attempt(finalist, log.verdict(finalist, result_of[finalist.kernel]))

        attempts = [[timed(each)] if each.is_built else [] for each in finalists]
        for finalist, tried in zip(finalists, attempts, strict=True):
            if (kernel := built.get(finalist)) is not None:
                today = replace(finalist, environment=self._environments[finalist.schedule.rule], trials=0)
                if isinstance(kernel, Failure):
                    tried.append(_Attempt(today, kernel))
                else:
                    tried.append(timed(replace(today, kernel=kernel)))
        return attempts

    def _here(self, record: Record) -> Record:
        """Returns the record as this GPU would keep it, with its own toolchain but today's check."""
        today = self._environments[record.schedule.rule]
        environment = replace(record.environment, stopwatch=today.stopwatch, driver=today.driver)
        trials_stand = self._is_own(record) and environment == record.environment
        return replace(
            record,
            gpu=self._gpu,
            schedule=completed(record.schedule),
            environment=environment,
            status=Status.SAFE if record.status is Status.SAFE else Status.MEASURED,
            trials=record.trials if trials_stand else 0,
        )

    def _judged(self, record: Record, old: "_Attempt", rebuilt: "_Attempt | None" = None) -> Finding:
        if not record.is_built:  # its one attempt is today's build
            is_aborted = isinstance(old.result, Failure) and old.result.outcome is Outcome.ABORTED
            state = State.REBUILT if old.passed else State.UNCHECKED if is_aborted else State.FAILED
            return self._finding(record, state, old.cause, old.passed)
        if rebuilt and rebuilt.passed:
            detail = old.cause and f"the old binary failed ({old.cause})"
            return self._finding(record, State.REBUILT, detail, rebuilt.passed)
        rebuild_failure = f"the rebuilt kernel failed ({rebuilt.cause})" if rebuilt else ""
        if old.passed:
            detail = rebuild_failure and f"the old binary stays: {rebuild_failure}"
            return self._finding(record, State.PASSED, detail, old.passed)
        return self._finding(record, State.FAILED, _joined(old.cause, rebuild_failure))

    def _store(self, log: TrialLog, findings: list[Finding], is_safe: bool) -> None:
        """Stores each family's fastest. Predicted rows go last, so that an interruption loses nothing."""
        passed = sorted((f.renewed for f in findings if f.renewed), key=lambda each: each.rank, reverse=True)
        winners = list({record.schedule.rule: record for record in passed}.values())
        own = [each.record for each in findings if self._is_own(each.record) and each.record.is_built]
        rules = {status: [r.schedule.rule for r in own if r.status is status] for status in Status}
        if is_safe:
            gemm = findings[0].record.gemm
            self._database.replace_records(gemm, self._gpu, Status.SAFE, winners, rules[Status.SAFE])
            return
        log.replace_records(Status.MEASURED, winners, rules[Status.MEASURED])
        if rules[Status.PREDICTED]:
            log.replace_records(Status.PREDICTED, [], rules[Status.PREDICTED])

    def _is_own(self, record: Record) -> bool:
        return record.gpu.key == self._gpu.key

    def _finding(self, record: Record, state: State, detail: str, renewed: Record | None = None) -> Finding:
        stays = state is State.UNCHECKED or renewed is not None
        stale, stays_stale = (is_stale(each, self._machine) for each in (record, renewed or record))
        return Finding(record, state, stale, renewed, detail, stays and stays_stale)


def groups_of(records: Iterable[Record]) -> list[list[Record]]:
    """Groups the records that are timed together: a workload's winners, or its safe ones, of every GPU."""
    return list(grouped(records, lambda record: (record.gemm, record.status is Status.SAFE)).values())


@dataclass(frozen=True)
class _Attempt:
    finalist: Record
    result: Times | Failure

    @property
    def passed(self) -> Record | None:
        """The record to keep. A safe one has no time."""
        if isinstance(self.result, Failure):
            return None
        return self.finalist if self.finalist.status is Status.SAFE else self.finalist.timed(self.result)

    @property
    def cause(self) -> str:
        return f"{self.result.outcome}: {self.result.detail}" if isinstance(self.result, Failure) else ""


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _joined(*remarks: str) -> str:
    return "; ".join(filter(None, remarks))
