"""Reads and writes trials and records. Every write is one transaction."""

import functools
import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from tuner.database.rows import Environment, Outcome, Record, Status, Trial
from tuner.database.schema import connect, format_of, mark_current
from tuner.errors import DatabaseError, InputError
from tuner.hardware import Gpu
from tuner.plan import Kernel, Schedule
from tuner.plan.storage import plan_from_json, plan_to_json
from tuner.workload import Gemm

DEFAULT_PATH = "logs/records.db"

_CONTEXT_COLUMNS = "workloads.key AS workload_key, gpus.description, environments.key AS environment_key"
_SUBJECT_JOINS = "JOIN workloads ON workloads.id = workload JOIN gpus ON gpus.id = gpu"
_CONTEXT_JOINS = f"{_SUBJECT_JOINS} JOIN environments ON environments.id = environment"


class Database:
    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.path = _as_path(path)
        with self._explained():
            self._connection = connect(self.path, create)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def format_version(self) -> int:
        """The file's own, which is an earlier release's until this one writes to it."""
        with self._explained():
            return format_of(self._connection)

    def add_trial(self, trial: Trial) -> None:
        with self._transaction():
            result = {"outcome": trial.outcome, "time_us": trial.time_us, "detail": trial.detail}
            self._insert("trials", self._context(trial) | result | {"rules": " ".join(trial.rules)})

    def trials(self, gemm: Gemm | None = None, gpu: Gpu | None = None, *, newest: int = -1) -> list[Trial]:
        """Oldest first. `newest` keeps only that many."""
        where, values = _filter(gemm, gpu)
        query = f"SELECT trials.*, {_CONTEXT_COLUMNS} FROM trials {_CONTEXT_JOINS} {where}"
        with self._explained():
            rows = self._connection.execute(f"{query} ORDER BY trials.id DESC LIMIT ?", (*values, newest))
            return [_trial(row) for row in rows][::-1]

    def replace_records(
        self, gemm: Gemm, gpu: Gpu, status: Status, records: Sequence[Record], rules: Iterable[str] = ()
    ) -> None:
        """Each record takes its family's place. The families in `rules` lose theirs in any case."""
        with self._transaction():
            self._connection.executemany(
                """DELETE FROM records WHERE status = ? AND json_extract(schedule, '$.rule') = ?
                AND workload = (SELECT id FROM workloads WHERE key = ?)
                AND gpu = (SELECT id FROM gpus WHERE key = ?)""",
                [(status, rule, gemm.key, gpu.key) for rule in {*rules, *(r.schedule.rule for r in records)}],
            )
            for record in records:
                self._insert_record(record)
            self._connection.execute("DELETE FROM binaries WHERE id NOT IN (SELECT binary FROM records)")

    def records(self, gemm: Gemm | None = None, gpu: Gpu | None = None) -> list[Record]:
        """The winners, in the order in which their workloads were first tuned."""
        return self._records(gemm, gpu, "status != ?")

    def safe_records(self, gemm: Gemm | None = None, gpu: Gpu | None = None) -> list[Record]:
        """Each is stored under the `any_m` of its workloads."""
        return self._records(gemm and gemm.any_m, gpu, "status = ?")

    def _records(self, gemm: Gemm | None, gpu: Gpu | None, safety: str) -> list[Record]:
        where, values = _filter(gemm, gpu)
        query = f"""SELECT records.*, {_CONTEXT_COLUMNS}, binaries.key AS checksum, cubin
            FROM records {_CONTEXT_JOINS} JOIN binaries ON binaries.id = binary {where} AND {safety}
            ORDER BY workload, records.id"""
        with self._explained():
            return [self._record(row) for row in self._connection.execute(query, (*values, Status.SAFE))]

    def add_comparison(self, gemm: Gemm, gpu: Gpu, data: dict[str, Any]) -> None:
        with self._transaction():
            self._insert("comparisons", self._subject(gemm, gpu) | {"data": json.dumps(data)})

    def latest_comparison(self, gemm: Gemm, gpu: Gpu) -> dict[str, Any] | None:
        where, values = _filter(gemm, gpu)
        query = f"SELECT data FROM comparisons {_SUBJECT_JOINS} {where} ORDER BY comparisons.id DESC LIMIT 1"
        with self._explained():
            row = self._connection.execute(query, values).fetchone()
            return None if row is None else json.loads(row["data"])

    def latest_comparisons(self) -> dict[tuple[Gemm, str], dict[str, Any]]:
        """By workload and card's key."""
        query = f"""SELECT workloads.key, gpus.key, data FROM comparisons {_SUBJECT_JOINS}
            WHERE comparisons.id IN (SELECT max(id) FROM comparisons GROUP BY workload, gpu)"""
        with self._explained():
            rows = self._connection.execute(query)
            return {(Gemm.from_key(workload), gpu): json.loads(data) for workload, gpu, data in rows}

    def _record(self, row: sqlite3.Row) -> Record:
        gemm, gpu, schedule, environment = _context(row)
        cubin = zlib.decompress(row["cubin"])
        if (_checksum(cubin), _checksum(row["plan"].encode())) != (row["checksum"], row["plan_checksum"]):
            raise DatabaseError(f"{self.path} is damaged: the kernel for {gemm} fails its checksum")
        kernel = Kernel(cubin, plan_from_json(row["plan"]))
        figures = row["time_us"], row["trials"], dict(row).get("first_m")  # earlier formats lack the last
        return Record(gemm, gpu, schedule, environment, Status(row["status"]), kernel, *figures)

    def _insert_record(self, record: Record) -> None:
        cubin, plan = record.kernel.cubin, plan_to_json(record.kernel.plan)
        columns = {
            "status": record.status,
            "time_us": record.time_us,
            "trials": record.trials,
            "first_m": record.first_m,
            "binary": self._id("binaries", _checksum(cubin), cubin=zlib.compress(cubin)),
            "plan": plan,
            "plan_checksum": _checksum(plan.encode()),
        }
        self._insert("records", self._context(record) | columns)

    def _context(self, row: Trial | Record) -> dict[str, Any]:
        return {
            **self._subject(row.gemm, row.gpu),
            "environment": self._id("environments", json.dumps(asdict(row.environment), sort_keys=True)),
            "schedule": row.schedule.key,
        }

    def _subject(self, gemm: Gemm, gpu: Gpu) -> dict[str, Any]:
        return {
            "workload": self._id("workloads", gemm.key),
            "gpu": self._id("gpus", gpu.key, description=json.dumps(asdict(gpu))),
        }

    def _id(self, table: str, key: str, **columns: object) -> int:
        found = self._connection.execute(f"SELECT id FROM {table} WHERE key = ?", (key,)).fetchone()
        return found[0] if found else self._insert(table, {"key": key, **columns})

    def _insert(self, table: str, columns: dict[str, Any]) -> int:
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        return self._connection.execute(statement, tuple(columns.values())).lastrowid or 0

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            mark_current(self._connection, self.path)
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise DatabaseError(f"{self.path} is not a tuner database") from error
            raise DatabaseError(f"cannot use the database {self.path}: {error}") from error
        except (ValueError, TypeError, KeyError, zlib.error) as error:
            raise DatabaseError(f"{self.path} is damaged: {error}") from error


def _as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{path!r} is not a path to a database: {error}") from error


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _filter(gemm: Gemm | None, gpu: Gpu | None) -> tuple[str, list[str]]:
    wanted = {table: value.key for table, value in (("workloads", gemm), ("gpus", gpu)) if value is not None}
    return "WHERE " + " AND ".join([f"{table}.key = ?" for table in wanted] or ["TRUE"]), list(
        wanted.values()
    )


def _trial(row: sqlite3.Row) -> Trial:
    return Trial(
        *_context(row), Outcome(row["outcome"]), row["time_us"], row["detail"], tuple(row["rules"].split())
    )


def _context(row: sqlite3.Row) -> tuple[Gemm, Gpu, Schedule, Environment]:
    gemm, gpu, environment = _shared_values(row["workload_key"], row["description"], row["environment_key"])
    return gemm, gpu, Schedule.from_json(json.loads(row["schedule"])), environment


@functools.lru_cache(maxsize=1024)
def _shared_values(workload: str, gpu: str, environment: str) -> tuple[Gemm, Gpu, Environment]:
    return Gemm.from_key(workload), Gpu(**json.loads(gpu)), Environment(**json.loads(environment))
