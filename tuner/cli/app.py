"""The two programs, `tuner` and `tune-gemm`, and their exit statuses."""

import sys
from typing import Annotated

import typer

import tuner
from tuner.cli import db, export, model, report, shapes, show, tune
from tuner.errors import DatabaseError, InputError, TunerError

FAILED, BAD_INPUT = 1, 2


def _typer() -> typer.Typer:
    context = {"help_option_names": ["-h", "--help"]}
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, context_settings=context)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tuner {tuner.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An auto-scheduling GEMM tuner for NVIDIA tensor cores."""


def main() -> None:
    app = _typer()
    app.callback()(_root)
    app.command()(tune.tune)
    app.command()(shapes.shapes)
    app.command()(show.show)
    app.command()(report.report)
    app.command()(export.export)
    app.add_typer(db.app, name="db")
    app.add_typer(model.app, name="model")
    _run(app, "tuner")


def tune_gemm() -> None:
    app = _typer()
    app.command()(tune.tune)
    _run(app, "tune-gemm")


def _run(app: typer.Typer, name: str) -> None:
    try:
        app(prog_name=name)
    except TunerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError | DatabaseError) else FAILED)
