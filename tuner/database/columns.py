"""Values as a table's columns, and back."""

import functools
import json
import sqlite3
from typing import Any

from tuner.database import kernels
from tuner.database.rows import NO_KERNEL, Environment, Outcome, Record, Status, StoredComparison, Trial
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.workload import Gemm
from tuner.workload.gemm import MAX_SIZE, resized

DAMAGE = ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError  # from reading a row


def selection(table: str) -> str:
    """A row whose reference leads nowhere is still selected, so that it is found to be damaged."""
    looked_up = {"workload_key": ("key", "workloads", "workload"), "model": ("description", "gpus", "gpu")}
    if table != "comparisons":
        looked_up["environment_key"] = "key", "environments", "environment"
    if table == "records":
        looked_up |= {"checksum": ("key", "binaries", "binary"), "cubin": ("cubin", "binaries", "binary")}
    others = (
        f"(SELECT {column} FROM {source} WHERE id = {reference}) AS {name}"
        for name, (column, source, reference) in looked_up.items()
    )
    return f"*, {', '.join(others)} FROM {table}"


def of_trial(trial: Trial) -> dict[str, Any]:
    rules = " ".join(trial.rules)
    return {"outcome": trial.outcome, "time_us": trial.time_us, "detail": trial.detail, "rules": rules}


def of_record(record: Record) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in ("status", "time_us", "trials", "first_m")}
    return values | {"card_uuid": record.card or None}


def trial(row: sqlite3.Row) -> Trial:
    result = Outcome(row["outcome"]), row["time_us"], row["detail"], tuple(row["rules"].split())
    return Trial(*_context(row), *result)


def record(row: sqlite3.Row) -> Record:
    """It is unbuilt if its row has no kernel, or one that fails its checksum."""
    names = row.keys()
    kernel = kernels.unpack(row, "crc" in names) if "plan" in names else NO_KERNEL
    first_m = row["first_m"] if "first_m" in names else None  # earlier formats lack it
    card = row["card_uuid"] if "card_uuid" in names and isinstance(row["card_uuid"], str) else ""
    return Record(*_context(row), Status(row["status"]), kernel, row["time_us"], row["trials"], first_m, card)


def subject(row: sqlite3.Row) -> tuple[Gemm, Gpu]:
    """It also raises for a damaged environment, which a record's CRC does not cover."""
    _environment(row["environment_key"])
    return gemm_of(row["workload_key"]), _gpu(row["model"])


def comparison(row: sqlite3.Row) -> StoredComparison:
    return StoredComparison(gemm_of(row["workload_key"]), _gpu(row["model"]), dict(json.loads(row["data"])))


def _context(row: sqlite3.Row) -> tuple[Gemm, Gpu, Schedule, Environment]:
    return *subject(row), _schedule(row["schedule"]), _environment(row["environment_key"])


@functools.lru_cache(maxsize=1024)
def gemm_of(key: str) -> Gemm:
    """Most keys differ only in their sizes, so the other columns are checked once."""
    options = json.loads(key)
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
    decisions = json.loads(text)
    rule = decisions.pop("rule")
    is_canonical = set(map(type, decisions.values())) <= {int}
    return Schedule(rule, tuple(sorted(decisions.items()))) if is_canonical else Schedule.of(rule, decisions)


@functools.lru_cache
def _gpu(text: str) -> Gpu:
    return Gpu(**json.loads(text))


@functools.lru_cache
def _environment(text: str) -> Environment:
    return Environment(**json.loads(text))
