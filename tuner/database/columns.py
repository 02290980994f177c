"""Values as a table's columns, and back."""

import functools
import hashlib
import json
import sqlite3
import zlib
from typing import Any

from tuner.database.rows import NO_KERNEL, Environment, Outcome, Record, Status, StoredComparison, Trial
from tuner.hardware import Gpu
from tuner.plan import Kernel, Plan, Schedule
from tuner.plan.storage import plan_from_json, plan_to_json
from tuner.workload import Gemm

DAMAGE = ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError  # from reading a row


def selection(table: str) -> str:
    """A row whose reference leads nowhere is still selected, so that it is found to be damaged."""
    looked_up = {"workload_key": ("key", "workloads", "workload"), "card": ("description", "gpus", "gpu")}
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
    return {name: getattr(record, name) for name in ("status", "time_us", "trials", "first_m")}


def of_cubin(cubin: bytes) -> tuple[str, bytes]:
    return _checksum(cubin), zlib.compress(cubin)


def of_plan(plan: Plan) -> dict[str, str]:
    text = plan_to_json(plan)
    return {"plan": text, "plan_checksum": _checksum(text.encode())}


def trial(row: sqlite3.Row) -> Trial:
    result = Outcome(row["outcome"]), row["time_us"], row["detail"], tuple(row["rules"].split())
    return Trial(*_context(row), *result)


def record(row: sqlite3.Row) -> Record:
    """It is unbuilt if its row has no kernel, or one that fails its checksum."""
    names = row.keys()
    kernel = _kernel(row) if "plan" in names else NO_KERNEL
    first_m = row["first_m"] if "first_m" in names else None  # earlier formats lack it
    return Record(*_context(row), Status(row["status"]), kernel, row["time_us"], row["trials"], first_m)


def comparison(row: sqlite3.Row) -> StoredComparison:
    return StoredComparison(gemm_of(row["workload_key"]), _gpu(row["card"]), dict(json.loads(row["data"])))


def _kernel(row: sqlite3.Row) -> Kernel:
    try:
        cubin, plan = zlib.decompress(row["cubin"]), row["plan"].encode()
    except (zlib.error, TypeError, AttributeError):
        return NO_KERNEL
    if (_checksum(cubin), _checksum(plan)) != (row["checksum"], row["plan_checksum"]):
        return NO_KERNEL
    return Kernel(cubin, plan_from_json(row["plan"]))


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _context(row: sqlite3.Row) -> tuple[Gemm, Gpu, Schedule, Environment]:
    subject = gemm_of(row["workload_key"]), _gpu(row["card"])
    return *subject, _schedule(row["schedule"]), _environment(row["environment_key"])


gemm_of = functools.lru_cache(maxsize=1024)(Gemm.from_key)


@functools.lru_cache(maxsize=4096)
def _schedule(text: str) -> Schedule:
    return Schedule.from_json(json.loads(text))


@functools.lru_cache
def _gpu(text: str) -> Gpu:
    return Gpu(**json.loads(text))


@functools.lru_cache
def _environment(text: str) -> Environment:
    return Environment(**json.loads(text))
