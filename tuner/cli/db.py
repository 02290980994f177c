"""`tuner db`."""

import sys
from pathlib import Path

import typer

from tuner.cli import output, verify
from tuner.cli.options import Db, Json
from tuner.database import DEFAULT_PATH, Database
from tuner.database.jsonl import json_lines
from tuner.rules.families import describe

app = typer.Typer(help="Look into a database, or verify it.", no_args_is_help=True)
app.command()(verify.verify)


@app.command("list")
def list_records(db: Db = Path(DEFAULT_PATH), as_json: Json = False) -> None:
    """List the record that is served for each shape and card."""
    from tuner.api.machine import find_machine
    from tuner.api.stored import is_stale, listed_records

    with Database(db) as database:
        records = listed_records(database.records())
    machine, rows = find_machine(None), []
    for record in records:
        stale = is_stale(record, machine)
        if as_json:
            fields = {
                "status": record.status,
                "time_us": record.time_us,
                "gpu": record.gpu.name,
                "stale": stale,
            }
            swept = {} if record.first_m is None else {"first_m": record.first_m}
            output.print_json(record.gemm, record.schedule, **fields, **swept)
        status = f"{record.status}{', stale' if stale else ''}"
        speed = output.speed_cells(record.gemm, record.gpu, record.time_us)
        rows.append(
            [
                *output.shape_cells(record.gemm, record.first_m),
                record.gpu.name,
                status,
                *speed,
                describe(record.schedule),
            ]
        )
    if not as_json:
        output.print_table(
            [*output.SHAPE_HEADINGS, "card", "status", *output.SPEED_HEADINGS, "schedule"], rows
        )


@app.command()
def export(db: Db = Path(DEFAULT_PATH)) -> None:
    """Print every trial and record as JSON Lines, without the binaries."""
    with Database(db) as database:
        sys.stdout.writelines(json_lines(database))
