"""Finds whether a record's kernel has failed on the GPU, in any of several databases, and withdraws it."""

import logging
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tuner.database import columns
from tuner.database.locations import MANIFEST
from tuner.database.rows import Outcome, Record, Status, Trial
from tuner.database.schema import FAILED_ON_GPU, SUBJECT_KEYS
from tuner.database.tables import Tables
from tuner.plan import Schedule
from tuner.workload import Gemm

Completion = Callable[[Schedule], Schedule]  # adds the defaults of newer decisions

# These count at every M and on every GPU of the architecture, since each may be served the record.
CORRUPTING = (Outcome.WRONG_RESULT, Outcome.OUT_OF_BOUNDS)
_UNTRIED = """created != '' AND NOT EXISTS (
    SELECT 1 FROM trials WHERE trials.workload = records.workload AND +trials.gpu = records.gpu)"""


class Withdrawal(NamedTuple):
    """A record that must not be served, and the trial that shows why."""

    record: Record
    failure: Trial

    @property
    def subject(self) -> str:
        record = self.record
        return f"{record.status} {record.schedule.rule} kernel for {record.gemm} on {record.gpu.name}"

    def __str__(self) -> str:
        return f"the {self.subject}, which has failed on {self.failure.gpu.name} ({self.failure.outcome})"

    def announce(self) -> None:
        failure = self.failure
        logging.getLogger("tuner").warning(
            f"The {self.subject} is withdrawn: it failed for {failure.gemm} on {failure.gpu.name} "
            f"({failure.outcome}). tune-gemm replaces it."
        )


def withdraw(tables: Tables, gemm: Gemm, failure: Callable[[Record], Trial | None]) -> list[Withdrawal]:
    """Deletes each record, at any M of `gemm`, that has a failure. Call it within a transaction."""
    withdrawn = []
    for row in (*tables.select_any_m("records", gemm), *tables.select_any_m("unbuilt", gemm)):
        if trial := failure(record := columns.record(row)):
            tables.delete(row)
            withdrawn.append(Withdrawal(record, trial))
    return withdrawn


def ran_its_binary(trial: Trial, record: Record, completed: Completion) -> bool:
    """Whether the trial, which is of some M of the record's workload, ran the record's kernel."""
    ours, theirs = (
        (each.schedule.rule, each.gpu.arch, each.environment.toolchain, each.environment.generator)
        for each in (record, trial)
    )
    is_alike = trial.outcome.reached_gpu and ours == theirs
    return is_alike and trial.schedule in (record.schedule, completed(record.schedule))


def trials_of(record: Record, gemm: Gemm, tables: Tables, completed: Completion) -> list[Trial]:
    """The trials of a record's schedule at one M, on every GPU, oldest first."""
    keys = record.schedule.key, completed(record.schedule).key
    return tables.read("trials", gemm, None, "AND schedule IN (?, ?) ORDER BY id", *keys)


def failure_of(record: Record, sources: Sequence[Tables], completed: Completion) -> Trial | None:
    """The failure that withdraws a record: one that neither a later trial nor the record itself overrules.

    A record overrules no wrong result, which a race may give only now and then. It overrules nothing if it is
    undated or predicted.
    """
    passed = "" if record.status is Status.PREDICTED else record.created
    for trial in _standing_failures(record, sources, completed):
        is_here = (trial.gemm, trial.gpu.key) == (record.checked_gemm, record.gpu.key)
        if trial.outcome in CORRUPTING or (is_here and not (passed and trial.created <= passed)):
            return trial
    return None


def wrong_results(record: Record, tables: Tables, completed: Completion = lambda same: same) -> list[Trial]:
    """The trials, at any M, that show a record's kernel to be wrong."""
    return [each for each in _standing_failures(record, [tables], completed) if each.outcome in CORRUPTING]


def suspects(tables: Tables) -> set[Gemm]:
    """The workloads, at any M, for which some kernel has been wrong. Raises if one's key is damaged."""
    with tables.explained():
        rows = _failed_workloads(tables, "AND outcome IN (?, ?)", *CORRUPTING)
        return {columns.workload(*row).any_m for row in rows}


def with_failures(tables: Tables) -> set[Gemm]:
    """The workloads, at any M, with a failure on a GPU. One query spares the others `failure_of`."""
    found = set()
    for row in _failed_workloads(tables):
        try:
            found.add(columns.workload(*row).any_m)
        except columns.DamagedRowError as error:
            text = f"{tables.path} is damaged: {error}. Its failed trials are skipped. {tables.rescue}"
            warnings.warn(text, stacklevel=1)
    return found


def _failed_workloads(tables: Tables, rest: str = "", *values: object) -> list[sqlite3.Row]:
    failed = f"SELECT workload FROM trials WHERE {FAILED_ON_GPU} {rest}"
    return tables.run(f"SELECT id, key FROM workloads WHERE id IN ({failed})", *values)


def misdated(tables: Tables) -> set[tuple[str, str]]:
    """The keys of the workloads and GPUs whose records bear the day of an export, and not of a check.

    Bundles of format 5 are dated so, which would overrule an earlier hang or fault. Away from its manifest,
    such a file shows by a record that was chosen from trials which the file lacks.
    """
    is_bundled = tables.path.resolve().with_name(MANIFEST).is_file()
    if not (is_bundled or tables.run(f"SELECT 1 FROM records WHERE trials AND {_UNTRIED} LIMIT 1")):
        return set()
    return set(map(tuple, tables.run(f"SELECT {SUBJECT_KEYS} FROM records WHERE {_UNTRIED}")))


def clear_false_dates(tables: Tables) -> None:
    """Makes undated records of the misdated ones, before the trials arrive that would hide them."""
    if misdated(tables):
        with tables.transaction():
            tables.run(f"UPDATE records SET created = '' WHERE {_UNTRIED}")


def _standing_failures(record: Record, sources: Sequence[Tables], completed: Completion) -> Iterator[Trial]:
    """The failures of a record's kernel, at any M, that no later trial at that M on that GPU overrules."""
    failures = (trial for tables in sources for trial in _failures_at_any_m(record.gemm, tables))
    for gemm in dict.fromkeys(each.gemm for each in failures if ran_its_binary(each, record, completed)):
        found = (trials_of(record, gemm, tables, completed) for tables in sources)
        histories = [[t for t in trials if ran_its_binary(t, record, completed)] for trials in found]
        for history in histories:
            own = {(each, each.created) for each in history}
            elsewhere = [each for other in histories for each in other if (each, each.created) not in own]
            for at, trial in enumerate(history):
                # A pass overrules itself. Within one source rows go by order, since a clock may go back.
                later = history[at:] + [each for each in elsewhere if each.created > trial.created]
                if not any(each.outcome is Outcome.TIMED and each.gpu.key == trial.gpu.key for each in later):
                    yield trial


def _failures_at_any_m(gemm: Gemm, tables: Tables) -> list[Trial]:
    """The failed trials at any M. Every schedule's are decoded, so that a damaged one is named."""
    with tables.explained():
        return list(map(columns.trial, tables.select_any_m("trials", gemm, f"AND {FAILED_ON_GPU}")))
