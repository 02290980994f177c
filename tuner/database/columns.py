"""Turns values into a table's columns, and back. A row that cannot be read raises `DamagedRowError`."""

import functools
import operator
import sqlite3
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from tuner.database import checks, kernels
from tuner.database.checks import DAMAGE, parsed
from tuner.database.comparison import Comparison
from tuner.database.rows import NO_KERNEL, Environment, Outcome, Record, Status, StoredComparison, Trial
from tuner.errors import DatabaseError
from tuner.hardware import ARCHITECTURES, Gpu
from tuner.plan import Kernel, Schedule
from tuner.workload import Gemm
from tuner.workload.columns import MAX_SIZE
from tuner.workload.gemm import resized

_Value = TypeVar("_Value")
_COMPARED = operator.attrgetter(*(field.name for field in fields(Record) if field.compare))


class DamagedRowError(ValueError):
    """A stored row cannot be read. The message names it."""

    def __init__(self, table: str, number: int, cause: str) -> None:
        super().__init__(table, number, cause)
        self.table, self.number, self.cause = table, number, cause

    def __str__(self) -> str:
        return f"row {self.number} of {self.table}: {self.cause}"


def selection(table: str) -> str:
    """The start of a query for a table's rows, each with the table's name as `origin`.

    A row whose reference leads nowhere is selected too.
    """
    if table not in READERS:
        return f"'{table}' AS origin, * FROM {table}"
    looked_up = {"workload_key": ("key", "workloads", "workload"), "model": ("description", "gpus", "gpu")}
    if table != "comparisons":
        looked_up["environment_key"] = "key", "environments", "environment"
    if table == "records":
        looked_up |= {"checksum": ("key", "binaries", "binary"), "cubin": ("cubin", "binaries", "binary")}
    others = (
        f"(SELECT {column} FROM {source} WHERE id = {reference}) AS {name}"
        for name, (column, source, reference) in looked_up.items()
    )
    return f"'{table}' AS origin, *, {', '.join(others)} FROM {table}"


@functools.lru_cache(maxsize=8192)
def key_of(value: Gemm | Gpu | Schedule) -> str:
    """Its key, which many rows share, and which takes longer to make than a row takes to store."""
    return value.key


def of_trial(trial: Trial) -> dict[str, Any]:
    rules = " ".join(trial.rules)
    return {"outcome": trial.outcome, "time_us": trial.time_us, "detail": trial.detail, "rules": rules}


def of_record(record: Record) -> dict[str, Any]:
    values = {
        name: getattr(record, name) for name in ("status", "time_us", "trials", "first_m", "isolated_us")
    }
    return values | {"card_uuid": record.card or None} | ({"is_burst": True} if record.is_burst else {})


def _naming_damage(read: Callable[..., _Value], table: str = "") -> Callable[..., _Value]:
    """Makes a reader blame its row for damage that no other row is to blame for.

    Its first argument is the row, or with `table` the row's id.
    """

    def reader(*stored: Any) -> _Value:
        try:
            return read(*stored)
        except DamagedRowError:
            raise
        except DAMAGE as error:
            name, number = (table, stored[0]) if table else (stored[0]["origin"], stored[0]["id"])
            raise DamagedRowError(name, number, checks.cause(error)) from error

    return reader


@_naming_damage
def trial(row: sqlite3.Row) -> Trial:
    if not checks.has_checksum("trials", row):
        checks.check_names(_schedule(row["schedule"]))
        _check_figures(row, "time_us")
        (row["detail"] + row["rules"]).encode()
    gemm, gpu = _workload_and_gpu(row)
    environment = _environment(row["environment"], row["environment_key"])
    result = Outcome(row["outcome"]), row["time_us"], row["detail"], tuple(row["rules"].split())
    return Trial(gemm, gpu, _schedule(row["schedule"]), environment, *result, row["created"])


@_naming_damage
def record(row: sqlite3.Row) -> Record:
    """The row's record, which is unbuilt if the row has no kernel, or one that fails its checksum."""
    is_built = row["origin"] == "records"
    is_vouched = is_built and kernels.passes_crc(row)  # which covers the schedule too
    if not checks.has_checksum("records", row):
        _check_figures(row, "time_us", "first_m")
        if not is_vouched:
            checks.check_names(_schedule(row["schedule"]))
    gemm, gpu = _workload_and_gpu(row)
    values = {
        "gemm": gemm,
        "gpu": gpu,
        "environment": _environment(row["environment"], row["environment_key"]),
        "status": Status(row["status"]),
        "time_us": row["time_us"],
        "isolated_us": isolated_us(row),
        "is_burst": _is_burst(row),
        "trials": row["trials"],
        "first_m": row["first_m"],
        "card": uuid if isinstance(uuid := row["card_uuid"], str) and uuid.isascii() else "",
        "created": row["created"],
    }
    if is_vouched:
        lazy = object.__new__(_LazyRecord)
        vars(lazy).update(values, stored_schedule=row["schedule"], packed=kernels.PACKED(row))
        return lazy
    kernel = kernels.unpack(*kernels.PACKED(row)) if is_built and row["crc"] is None else NO_KERNEL
    return Record(schedule=_schedule(row["schedule"]), kernel=kernel, **values)


def isolated_us(row: sqlite3.Row) -> float | None:
    """A record's isolated time. A row of format 5 has none, or not even the column."""
    try:
        return None if row["row_crc"] is None else row["isolated_us"]
    except IndexError:
        return None


def _is_burst(row: sqlite3.Row) -> bool:
    try:
        return row["is_burst"] == 1
    except IndexError:  # format 5 lacks the column
        return False


class _LazyRecord(Record):
    """A record that decodes its schedule and its kernel at their first use, since most are never used."""

    @functools.cached_property
    def schedule(self) -> Schedule:
        return _schedule(vars(self)["stored_schedule"])

    @functools.cached_property
    def kernel(self) -> Kernel:
        if (kernel := kernels.still_packed(*vars(self)["packed"])) is NO_KERNEL:
            raise DatabaseError("the database is damaged: a kernel fails its checksum")
        return kernel

    @property
    def is_built(self) -> bool:
        return vars(self).get("kernel") is not NO_KERNEL

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and _COMPARED(self) == _COMPARED(other)

    __hash__ = Record.__hash__


@_naming_damage
def comparison(row: sqlite3.Row, read: Callable[[Any], Any] | None = None) -> StoredComparison:
    """The row's comparison. With `read`, its data is what that function takes from it."""
    has_checksum, data = checks.has_checksum("comparisons", row), dict(parsed(row["data"]))
    gemm, gpu = _workload_and_gpu(row)
    if read:
        return StoredComparison(gemm, gpu, read(data))
    if not has_checksum:
        found = Comparison.from_json(data)
        if unknown := data.keys() - found.to_json().keys() - {"record_m"}:
            raise ValueError(f"{min(unknown)!r} is no field of a comparison")
        if found.status not in ("measured", "predicted", "missing", "failed"):
            raise ValueError(f"its status cannot be {found.status!r}")
    return StoredComparison(gemm, gpu, data)


READERS = {"trials": trial, "records": record, "unbuilt": record, "comparisons": comparison}


@_naming_damage
def checked(row: sqlite3.Row) -> Any:
    """The value of a row of any table, after checks that other readers skip: of its date, or of its key."""
    if (table := row["origin"]) in READERS:
        if table != "comparisons" and not checks.DATE.fullmatch(row["created"]):
            raise ValueError(f"its date cannot be {row['created']!r:.80}")
        return READERS[table](row)
    checks.has_checksum(table, row)
    if table != "gpus":
        return (workload if table == "workloads" else _environment)(row["id"], row["key"])
    if (gpu := _gpu(row["id"], row["description"])).key != row["key"]:
        raise ValueError("its key and its description name different GPUs")
    return gpu


def _check_figures(row: sqlite3.Row, *names: str) -> None:
    """Holds a row without a checksum to what a sound one looks like."""
    for name in names:
        if row[name] is not None:
            checks.check_positive(name, row[name])


def _workload_and_gpu(row: sqlite3.Row) -> tuple[Gemm, Gpu]:
    return workload(row["workload"], row["workload_key"]), _gpu(row["gpu"], row["model"])


@functools.lru_cache(maxsize=1024)
def gemm_of(key: str) -> Gemm:
    """The workload of a key. Most keys differ only in their sizes, so the rest is checked once."""
    options = parsed(key)
    m, n, k = sizes = options.pop("m"), options.pop("n"), options.pop("k")
    if not (type(m) is type(n) is type(k) is int and min(sizes) >= 1 and max(sizes) <= MAX_SIZE):
        return Gemm.from_key(key)  # which says what is wrong
    unit = _unit_gemm(**options)
    return resized(unit, m, n, k, unit.batch, unit.count)


@functools.lru_cache(maxsize=1024, typed=True)
def _unit_gemm(**options: Any) -> Gemm:
    return Gemm(1, 1, 1, **options)


@functools.lru_cache(maxsize=4096)
def _schedule(text: str) -> Schedule:
    decisions = parsed(text)
    rule = decisions.pop("rule")
    is_canonical = set(map(type, decisions.values())) <= {int}
    return Schedule(rule, tuple(sorted(decisions.items()))) if is_canonical else Schedule.of(rule, decisions)


def _gpu_of(data: dict[str, Any]) -> Gpu:
    gpu = checks.typed(Gpu, data)
    if gpu.arch not in ARCHITECTURES:
        raise ValueError(f"its architecture {gpu.arch!r} is unknown")
    return gpu


def _shared(table: str, read: Callable[[str], _Value]) -> Callable[[int, str], _Value]:
    """A reader for a table that many rows refer to. It takes a row's id and text, and reads each once."""
    return functools.lru_cache(maxsize=1024)(_naming_damage(lambda _, text: read(text), table))


workload = _shared("workloads", gemm_of)
_gpu = _shared("gpus", lambda text: _gpu_of(parsed(text)))
_environment = _shared("environments", lambda text: checks.typed(Environment, parsed(text)))
