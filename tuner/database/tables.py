"""The open file: transactions, rows as columns, and errors that name their cause."""

import json
import shlex
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuner.database import checks, columns, kernels
from tuner.database.locations import check_writable
from tuner.database.rows import NO_KERNEL, Environment, Record, Trial
from tuner.database.schema import connect, mark_current
from tuner.errors import DatabaseError
from tuner.hardware import Gpu
from tuner.workload import Gemm

_WRITE_FAILURES = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE


class Tables:
    def __init__(self, path: Path, create: bool, is_abandoned: Callable[[], bool]) -> None:
        self.path, self._is_abandoned = path, is_abandoned
        self._is_checked = self._is_writable = False
        self._ids: dict[Gemm | Gpu | Environment, int] = {}  # found in this transaction, which may roll back
        with self.explained():
            self.connection = connect(path, create)

    @property
    def rescue(self) -> str:
        """What to do about a damaged row."""
        return f"To copy all the sound rows, run: tuner db merge {shlex.quote(str(self.path))} --db NEW.db"

    def run(self, statement: str, *values: object) -> list[sqlite3.Row]:
        try:
            return self.connection.execute(statement, values).fetchall()
        except Exception as error:
            with self.explained():  # only now, since it would cost a merge a fifth of its time
                # SQLite's own errors have a code. Python's OperationalError is for text that is no UTF-8.
                if not isinstance(error, sqlite3.OperationalError) or hasattr(error, "sqlite_errorcode"):
                    raise
                # One damaged byte has failed the whole query, and named no row. This slower decoder keeps it.
                self.connection.text_factory = lambda data: data.decode("utf-8", "surrogateescape")
                return self.connection.execute(statement, values).fetchall()

    def select(self, table: str, gemm: Gemm | None, gpu: Gpu | None, rest: str, *values: object) -> list[Any]:
        """Rows with the keys that they refer to. `rest` follows the conditions on `gemm` and `gpu`."""
        given = ("workload", gemm), ("gpu", gpu)
        wanted = {name: columns.key_of(each) for name, each in given if each is not None}
        # The plus keeps SQLite from searching a workload's rows by the GPU's index.
        conditions = [
            f"{'+' * (name == 'gpu' and gemm is not None)}{name} = (SELECT id FROM {name}s WHERE key = ?)"
            for name in wanted
        ]
        query = f"SELECT {columns.selection(table)} WHERE {' AND '.join(conditions) or 'TRUE'} {rest}"
        return self.run(query, *wanted.values(), *values)

    def read(self, table: str, gemm: Gemm | None, gpu: Gpu | None, rest: str, *values: object) -> list[Any]:
        """The values of the rows that `select` finds."""
        with self.explained():
            return list(map(columns.READERS[table], self.select(table, gemm, gpu, rest, *values)))

    def select_any_m(self, table: str, gemm: Gemm, rest: str = "") -> list[Any]:
        """The rows of every workload that differs from `gemm` at most in M, found by the index of keys."""
        head, _, tail = gemm.any_m.key.partition('"m":1')
        keys = "key > ? AND key < ? AND ltrim(substr(key, ?), '0123456789') = ?"
        head += '"m":'
        condition = f"AND workload IN (SELECT id FROM workloads WHERE {keys}) {rest}"
        return self.select(table, None, None, condition, head, f"{head}:", len(head) + 1, tail)

    def insert(self, table: str, row: dict[str, Any]) -> int:
        if table in checks.COVERED:
            row = row | {"row_crc": checks.row_crc(table, row)}
        statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self.connection.execute(statement, tuple(row.values())).lastrowid or 0

    def delete(self, row: sqlite3.Row) -> None:
        self.run(f"DELETE FROM {row['origin']} WHERE id = ?", row["id"])

    def insert_record(self, record: Record, created: str | None = None) -> None:
        row = self.context(record) | columns.of_record(record)
        if created is not None:
            row["created"] = created
        if record.is_built:
            packed = kernels.pack(record.kernel)
            row["binary"], packed["cubin"] = self._stored_binary(packed)
            row["crc"] = kernels.crc_of(row | packed | {"workload_key": columns.key_of(record.gemm)})
            row |= {name: packed[name] for name in ("plan", "plan_checksum")}
        self.insert("records" if record.is_built else "unbuilt", row)

    def _stored_binary(self, packed: dict[str, Any]) -> tuple[int, bytes]:
        """Stores a binary, and returns its id and bytes."""
        number = self._id("binaries", packed["checksum"], cubin=packed["cubin"])
        ((held,),) = self.run("SELECT cubin FROM binaries WHERE id = ?", number)
        if held == packed["cubin"] or kernels.unpack(held, *kernels.PACKED(packed)[1:]) is not NO_KERNEL:
            return number, held  # another zlib's bytes stay, since other records' CRCs cover them
        self.run("UPDATE binaries SET cubin = ? WHERE id = ?", packed["cubin"], number)
        return number, packed["cubin"]

    def drop_unused_binaries(self) -> None:
        self.run("DELETE FROM binaries WHERE id NOT IN (SELECT binary FROM records)")

    def context(self, row: Trial | Record) -> dict[str, Any]:
        environment, schedule = self._id_of(row.environment), columns.key_of(row.schedule)
        return {**self.subject(row.gemm, row.gpu), "environment": environment, "schedule": schedule}

    def subject(self, gemm: Gemm, gpu: Gpu) -> dict[str, Any]:
        return {"workload": self._id_of(gemm), "gpu": self._id_of(gpu)}

    def _id_of(self, value: Gemm | Gpu | Environment) -> int:
        if (number := self._ids.get(value)) is None:
            if isinstance(value, Gemm):
                number = self._id("workloads", columns.key_of(value))
            elif isinstance(value, Gpu):
                number = self._id("gpus", value.key, description=json.dumps(vars(value)))
            else:
                number = self._id("environments", json.dumps(vars(value), sort_keys=True))
            self._ids[value] = number
        return number

    def _id(self, table: str, key: str, **others: object) -> int:
        found = self.run(f"SELECT id FROM {table} WHERE key = ?", key)
        return found[0][0] if found else self.insert(table, {"key": key, **others})

    def check(self) -> None:
        """Reads the whole file, once. A write to a damaged one could destroy what can still be saved."""
        if not self._is_checked:
            verdict = self.run("PRAGMA quick_check(1)")[0][0]
            if verdict != "ok":
                raise DatabaseError(f"{self.path} is damaged: {verdict.splitlines()[-1]}")
            self._is_checked = True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._is_abandoned():
            raise DatabaseError("the run has ended")
        self.check()
        with self.explained(), self.connection:
            if not self._is_writable:
                check_writable(self.path)
                self._is_writable = True
            self.connection.execute("BEGIN IMMEDIATE")
            mark_current(self.connection, self.path)
            try:
                yield
            finally:
                self._ids.clear()

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(self._cause(error)) from error
        except columns.DamagedRowError as error:
            raise DatabaseError(f"{self.path} is damaged: {error}. {self.rescue}") from error
        except checks.DAMAGE as error:
            raise DatabaseError(f"{self.path} is damaged: {error}") from error

    def _cause(self, error: Exception) -> str:
        code = getattr(error, "sqlite_errorcode", None)
        if code == sqlite3.SQLITE_NOTADB:
            return f"{self.path} is not a tuner database"
        if code == sqlite3.SQLITE_CORRUPT:
            return f"{self.path} is damaged: {error}"
        if code == sqlite3.SQLITE_READONLY_ROLLBACK:
            advice = "If no run is writing to it, copy it and its -journal file to a local disk"
            return f"{self.path} holds an unfinished write, which cannot be undone here. {advice}"
        if code in _WRITE_FAILURES:
            advice = "What was committed is kept: make room on its disk, and run the command again"
            return f"cannot write to the database {self.path}: {error}. {advice}"
        return f"cannot use the database {self.path}: {error}"
