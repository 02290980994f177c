"""A database as JSON Lines: everything but the binaries."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tuner.database.rows import Record, Trial
from tuner.database.store import Database


def json_lines(database: Database) -> Iterator[str]:
    rows: list[dict[str, Any]] = []
    for trial in database.trials():
        rows.append(_row("trial", trial, outcome=trial.outcome, detail=trial.detail, rules=trial.rules))
    for record in (*database.records(), *database.safe_records()):
        rows.append(
            _row("record", record, status=record.status, trials=record.trials, first_m=record.first_m)
        )
    # Read after the rows, so that it covers whatever another run has written meanwhile.
    header = {"kind": "header", "format": database.format_version()}
    return (json.dumps(row, separators=(",", ":")) + "\n" for row in (header, *rows))


def _row(kind: str, row: Trial | Record, **own: object) -> dict[str, Any]:
    return {
        "kind": kind,
        "workload": json.loads(row.gemm.key),
        "gpu": asdict(row.gpu),
        "environment": asdict(row.environment),
        "schedule": row.schedule.to_json(),
        "time_us": row.time_us,
        **own,
    }
