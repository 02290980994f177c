"""Reads and writes trials and records. Every write is one transaction."""

import functools
import json
import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tuner.database import checks, columns, failures
from tuner.database.failures import CORRUPTING, Completion, Withdrawal
from tuner.database.rows import Record, Row, Status, Trial
from tuner.database.schema import SUBJECT_KEYS
from tuner.database.tables import Tables
from tuner.errors import DatabaseError, InputError
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.workload import Gemm

DEFAULT_PATH = "logs/records.db"

_PAGE_ROWS = 500
_OF_SUBJECT = """workload = (SELECT id FROM workloads WHERE key = ?)
    AND gpu = (SELECT id FROM gpus WHERE key = ?) AND status = ?"""
_OF_FAMILY = f"{_OF_SUBJECT} AND json_extract(schedule, '$.rule') = ?"


class Database:
    """One connection to a database. It refuses to write once `is_abandoned` says so."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = False,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        try:
            self.path = Path(path).expanduser()
        except (TypeError, RuntimeError) as error:
            raise InputError(f"{path!r} is not a path to a database: {error}") from error
        self.tables = Tables(self.path, create, is_abandoned)
        self._announced: set[Trial] = set()
        self._latest: dict[tuple[str, str], int] = {}  # comparisons' ids, by workload and GPU key
        self._last_noted = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tables.connection.close()

    def format_version(self) -> int:
        """The file's format, which is an earlier release's until this one writes to it."""
        return self.tables.run("PRAGMA user_version")[0][0]

    def add_trial(self, trial: Trial, completed: Completion = lambda schedule: schedule) -> list[Record]:
        """Stores a trial. Returns the records that it withdraws, as a wrong result or a stray write does."""

        def failure(record: Record) -> Trial | None:
            return trial if failures.ran_its_binary(trial, record, completed) else None

        with self.tables.transaction():
            self.tables.insert("trials", self.tables.context(trial) | columns.of_trial(trial))
            is_corrupting = trial.outcome in CORRUPTING
            withdrawn = failures.withdraw(self.tables, trial.gemm, failure) if is_corrupting else []
            if withdrawn:
                self.tables.drop_unused_binaries()
        for each in withdrawn:
            if (each.record.gemm, each.record.gpu.key) != (trial.gemm, trial.gpu.key):
                each.announce()
        return [each.record for each in withdrawn]

    def add_harmless_trials(self, trials: Iterable[Trial]) -> None:
        """Stores trials that withdraw no record, in one transaction."""
        with self.tables.transaction():
            for trial in trials:
                self.tables.insert("trials", self.tables.context(trial) | columns.of_trial(trial))

    def wrong_results(self, records: Iterable[Record], completed: Completion) -> list[list[Trial]]:
        """For each record, the trials at any M that show its kernel to be wrong."""
        return [failures.wrong_results(record, self.tables, completed) for record in records]

    def newest_trials(self, gpu: Gpu, count: int) -> list[Trial]:
        return self.trials_after(0, gpu, count)[1]

    def trials_after(self, last: int, gpu: Gpu, count: int) -> tuple[int, list[Trial]]:
        """The id of the last trial, and the newest `count` of a GPU's since the one with the id `last`."""
        ((latest,),) = self.tables.run("SELECT ifnull(max(id), 0) FROM trials")
        rest = "AND id > ? AND id <= ? ORDER BY id DESC LIMIT ?"
        return latest, self.tables.read("trials", None, gpu, rest, last, latest, count)[::-1]

    def trials(self, gemm: Gemm | None = None, gpu: Gpu | None = None, *, newest: int = -1) -> list[Trial]:
        """The trials, oldest first. `newest` keeps only that many."""
        return self.tables.read("trials", gemm, gpu, "ORDER BY id DESC LIMIT ?", newest)[::-1]

    def replace_records(
        self, gemm: Gemm, gpu: Gpu, status: Status, records: Sequence[Record], rules: Iterable[str] = ()
    ) -> None:
        """Stores each record in place of its family's. The families in `rules` lose theirs in any case."""
        tables, subject = self.tables, (gemm.key, gpu.key, status)
        with tables.transaction():
            for rule in {*rules, *(record.schedule.rule for record in records)}:
                tables.run(f"DELETE FROM records WHERE {_OF_FAMILY}", *subject, rule)
            for record in records:
                tables.insert_record(record)
                if status is not Status.MEASURED:  # a measured one waits for its own final benchmark
                    tables.run(f"DELETE FROM unbuilt WHERE {_OF_FAMILY}", *subject, record.schedule.rule)
            tables.drop_unused_binaries()

    def set_first_m(self, gemm: Gemm, gpu: Gpu, first_m: int) -> None:
        """Changes the range of M of a workload's measured records, which keep their dates."""
        with self.tables.transaction():
            for row in self.tables.select("records", gemm, gpu, "AND status = 'measured'"):
                columns.record(row)  # raises for damage, which a new checksum would hide
                values = first_m, checks.row_crc("records", dict(row, first_m=first_m)), row["id"]
                self.tables.run("UPDATE records SET first_m = ?, row_crc = ? WHERE id = ?", *values)

    def enter_in_order(self, gemms: Iterable[Gemm], gpu: Gpu) -> None:
        """Enters workloads in a list's order, in which their records will then be listed."""
        with self.tables.transaction():
            for gemm in gemms:
                self.tables.subject(gemm, gpu)

    def winning_schedules(self, gpu: Gpu) -> Iterator[tuple[Gemm, Schedule]]:
        """The measured winners' schedules. They are only hints, so a damaged one is passed over."""
        query = """SELECT workloads.key, schedule FROM records JOIN workloads ON workloads.id = workload
            WHERE gpu = (SELECT id FROM gpus WHERE key = ?) AND status = ?"""
        for key, schedule in self.tables.run(query, gpu.key, Status.MEASURED):
            with suppress(*checks.DAMAGE):
                yield columns.gemm_of(key), Schedule.from_json(json.loads(schedule))

    def records(self, gemm: Gemm | None = None, gpu: Gpu | None = None) -> list[Record]:
        """The winners, in the order in which their workloads were first tuned."""
        return self._records(gemm, gpu, "status != 'safe'")

    def records_near(self, gemm: Gemm, gpu: Gpu | None = None) -> list[Record]:
        """The winners with its N and K, among which are all that could serve it."""
        sizes = "json_extract(key, '$.n') = ? AND json_extract(key, '$.k') = ?"
        sizes = f"CASE WHEN json_valid(key) THEN ifnull({sizes}, TRUE) ELSE TRUE END"  # so damage is named
        condition = f"status != 'safe' AND workload IN (SELECT id FROM workloads WHERE {sizes})"
        return self._records(None, gpu, condition, gemm.n, gemm.k)

    def safe_records(self, gemm: Gemm | None = None, gpu: Gpu | None = None) -> list[Record]:
        """The safe records, each of which is stored under the `any_m` of its workloads."""
        return self._records(gemm and gemm.any_m, gpu, "status = 'safe'")

    def _records(self, gemm: Gemm | None, gpu: Gpu | None, condition: str, *values: int) -> list[Record]:
        records = self.tables.read("records", gemm, gpu, f"AND {condition} ORDER BY workload, id", *values)
        if damaged := next((each for each in records if not each.is_built), None):
            raise DatabaseError(
                f"{self._damage(damaged)}. To compile it again and go on with the rest, run: "
                f"tuner db verify --rebuild --db {shlex.quote(str(self.path))}"
            )
        return [each for each in records if not self._is_known_wrong(each)]

    @functools.cached_property
    def _suspects(self) -> set[Gemm]:
        return failures.suspects(self.tables)

    def _is_known_wrong(self, record: Record) -> bool:
        """A file of format 5 may hold a record beside the trial that shows its kernel to be wrong."""
        is_suspect = self._suspects and record.gemm.any_m in self._suspects
        if not (is_suspect and (trials := failures.wrong_results(record, self.tables))):
            return False
        if trials[0] not in self._announced:
            self._announced.add(trials[0])
            Withdrawal(record, trials[0]).announce()
        return True

    def unbuilt_records(self, gemm: Gemm | None = None, gpu: Gpu | None = None) -> list[Record]:
        """The records that wait for a binary and a check, safe ones among them. None is served."""
        return self.tables.read("unbuilt", gemm, gpu, "ORDER BY workload, id")

    def drop_unbuilt(self, record: Record) -> None:
        with self.tables.transaction():
            values = record.gemm.key, record.gpu.key, record.status, record.schedule.key
            self.tables.run(f"DELETE FROM unbuilt WHERE {_OF_SUBJECT} AND schedule = ?", *values)

    def set_damaged_aside(self, gemm: Gemm | None = None, gpu: Gpu | None = None) -> list[str]:
        """Makes an unbuilt record of each whose kernel fails its checksum, and names it."""
        if all(record.is_built for record in self.tables.read("records", gemm, gpu, "")):
            return []
        tables, notes = self.tables, []
        with tables.transaction():
            for row in tables.select("records", gemm, gpu, ""):
                if not (record := columns.record(row)).is_built:
                    tables.delete(row)
                    tables.insert_record(record, record.created)
                    notes.append(f"{self._damage(record)}. It is not served until it is compiled again.")
            tables.drop_unused_binaries()
        return notes

    def add_comparison(self, gemm: Gemm, gpu: Gpu, data: dict[str, Any]) -> None:
        with self.tables.transaction():
            self.tables.insert("comparisons", self.tables.subject(gemm, gpu) | {"data": json.dumps(data)})

    def latest_comparison(self, gemm: Gemm, gpu: Gpu) -> dict[str, Any] | None:
        """Comparisons have no index, so each is noted once. A new or moved one has the highest id."""
        query = f"SELECT id, {SUBJECT_KEYS} FROM comparisons WHERE id > ? ORDER BY id"
        for number, workload_key, gpu_key in self.tables.run(query, self._last_noted):
            self._latest[workload_key, gpu_key] = self._last_noted = number
        if (number := self._latest.get((columns.key_of(gemm), gpu.key))) is None:
            return None
        latest = self.tables.read("comparisons", gemm, gpu, "AND id >= ? ORDER BY id LIMIT 1", number)
        return latest[0].data if latest else None

    def latest_comparisons(self, read: Callable[[Any], Any] | None = None) -> dict[tuple[Gemm, str], Any]:
        """The latest comparison by workload and GPU key. A damaged one is skipped with a warning.

        `read` takes what is wanted from each, and the rest is then checked only by its checksum.
        """
        latest = "AND id IN (SELECT max(id) FROM comparisons GROUP BY workload, gpu)"
        rows = self.tables.select("comparisons", None, None, latest)
        found = (self._or_skipped(warnings.warn, columns.comparison, row, read) for row in rows)
        return {(each.gemm, each.gpu.key): each.data for each in found if each}

    def everything(self, complain: Callable[[str], None]) -> Iterator[Row]:
        """Yields trials, records and then comparisons. No lock is held between pages, so writers go on."""
        self.tables.check()
        misdated = failures.misdated(self.tables)
        for table in columns.READERS:
            for row in self._paged(table):
                if (value := self._or_skipped(complain, columns.checked, row)) is None:
                    continue
                if table == "records" and not value.is_built:
                    complain(f"{self._damage(value)}. Its record goes on without it.")
                is_misdated = isinstance(value, Record) and (value.gemm.key, value.gpu.key) in misdated
                yield replace(value, created="") if is_misdated else value

    def _or_skipped(self, complain: Callable[[str], None], read: Any, row: Any, *options: Any) -> Any:
        try:
            return read(row, *options)
        except columns.DamagedRowError as error:
            cause = error.cause if error.table == row["origin"] else error
            complain(f"{self.path} is damaged: row {row['id']} of {row['origin']} is skipped: {cause}")
            return None

    def damaged_rows(self) -> list[str]:
        """Reads the whole file, and names each damaged row once. Kernels are checked as records are read."""
        self.tables.check()
        found: dict[tuple[str, int], str] = {}
        for table in checks.COVERED:
            for row in self._paged(table):
                try:
                    columns.checked(row)
                except columns.DamagedRowError as error:
                    found.setdefault((error.table, error.number), f"{self.path} is damaged: {error}")
        return list(found.values())

    def _paged(self, table: str) -> Iterator[Any]:
        last, rest = 0, "AND id > ? ORDER BY id LIMIT ?"
        while page := self.tables.select(table, None, None, rest, last, _PAGE_ROWS):
            yield from page
            last = page[-1]["id"]

    def _damage(self, record: Record) -> str:
        return f"{self.path} is damaged: the kernel for {record.gemm} on {record.gpu.name} fails its checksum"
