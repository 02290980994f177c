"""Turns a row into a line of JSON, and back. A line holds everything but the binary."""

import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tuner.database.checks import DATE, is_text, require, typed
from tuner.database.columns import gemm_of, key_of
from tuner.database.comparison import Comparison
from tuner.database.rows import NO_KERNEL, Environment, Outcome, Record, Row, Status, StoredComparison, Trial
from tuner.database.store import Database
from tuner.hardware import ARCHITECTURES, Gpu
from tuner.plan import Schedule
from tuner.workload.columns import MAX_SIZE


def json_lines(database: Database, complain: Callable[[str], None] = warnings.warn) -> Iterator[str]:
    database.tables.check()
    header = {"kind": "header", "format": database.format_version()}
    for data in itertools.chain([header], map(_to_json, database.everything(complain))):
        yield json.dumps(data, separators=(",", ":")) + "\n"


def _to_json(row: Row) -> dict[str, Any]:
    subject = {"workload": json.loads(key_of(row.gemm)), "gpu": vars(row.gpu)}
    if isinstance(row, StoredComparison):
        return {"kind": "comparison", **subject, "data": row.data}
    context = {**subject, "environment": vars(row.environment), "schedule": row.schedule.to_json()}
    if isinstance(row, Trial):
        kind, own = "trial", {name: getattr(row, name) for name in ("outcome", "detail", "rules")}
    else:
        kind, own = "record", {name: getattr(row, name) for name in ("status", "trials", "first_m")}
        own |= {"card": row.card or None, "isolated_us": row.isolated_us, "is_burst": row.is_burst}
    return {"kind": kind, **context, "time_us": row.time_us, **own, "created": row.created or None}


def from_json(data: dict[str, Any]) -> Row:
    """The row of a line. Raises one of `DAMAGE` for anything that a later reader would trip over."""
    if (kind := data["kind"]) not in ("trial", "record", "comparison"):
        raise ValueError(f"{kind!r} is no kind of line")
    gemm, gpu = gemm_of(json.dumps(data["workload"])), typed(Gpu, data["gpu"])
    require(gpu.arch in ARCHITECTURES and all(vars(gpu).values()), "gpu", data)
    if kind == "comparison":
        require(isinstance(data["data"], dict), "data", data)
        Comparison.from_json(data["data"])
        return StoredComparison(gemm, gpu, data["data"])
    decisions = (value for name, value in data["schedule"].items() if name != "rule")
    require(all(map(_is_count, decisions)), "schedule", data)
    context = gemm, gpu, Schedule.from_json(data["schedule"]), typed(Environment, data["environment"])
    require(DATE.fullmatch(created := data.get("created") or ""), "created", data)
    if kind == "trial":
        outcome, rules = Outcome(data["outcome"]), data["rules"]
        require(is_text(data["detail"]), "detail", data)
        require(isinstance(rules, list) and all(map(is_text, rules)), "rules", data)
        time_us = _time(data, outcome is Outcome.TIMED)
        return Trial(*context, outcome, time_us, data["detail"], tuple(rules), created)
    status, first_m = Status(data["status"]), data.get("first_m")
    require(_is_count(data["trials"]), "trials", data)
    require(first_m is None or (_is_count(first_m) and 1 <= first_m <= gemm.m), "first_m", data)
    require((uuid := data.get("card")) is None or is_text(uuid), "card", data)
    is_timed = status is Status.MEASURED
    figures = _time(data, is_timed), data["trials"], first_m
    isolated_us = None if data.get("isolated_us") is None else _time(data, is_timed, "isolated_us")
    require(type(is_burst := data.get("is_burst", False)) is bool, "is_burst", data)
    return Record(*context, status, NO_KERNEL, *figures, uuid or "", created, isolated_us, is_burst)


def _time(data: dict[str, Any], is_timed: bool, name: str = "time_us") -> float | None:
    time_us = data[name]
    is_time = type(time_us) in (int, float) and 0 < time_us < math.inf
    require(is_time if is_timed else time_us is None, name, data)
    return float(time_us) if is_timed else None


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value <= MAX_SIZE
