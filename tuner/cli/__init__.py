"""Arguments and terminal output. A command that fails ends with one line for the cause, and a status."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tuner
from tuner.errors import DatabaseError, InputError, TunerError
from tuner.requirements import naming_missing_packages

VERSION_LINE = f"tuner {tuner.__version__}"
FAILED, BAD_INPUT = 1, 2
_OBJECTS_TO_A_COLLECTION = 100_000  # imports and a database's rows make many, and hardly a cycle among them


def main() -> None:
    gc.set_threshold(_OBJECTS_TO_A_COLLECTION)
    with reporting_errors():
        try:
            app = importlib.import_module("tuner.cli.app")
        except ModuleNotFoundError:
            if not _run_without_packages(sys.argv[1:]):
                raise
        else:
            app.main()


def tune_gemm() -> None:
    with reporting_errors():
        importlib.import_module("tuner.cli.app").tune_gemm()


def _run_without_packages(arguments: list[str]) -> bool:
    """Runs a command that an install for serving has, which lacks Typer. Returns False for any other."""
    if arguments == ["--version"]:
        print(VERSION_LINE)
        return True
    if arguments[:2] != ["db", "list"]:
        return False
    from tuner.cli.listing import print_records
    from tuner.database import DEFAULT_PATH

    parser = argparse.ArgumentParser(prog="tuner db list", allow_abbrev=False)
    parser.add_argument("--db", type=Path, default=Path(DEFAULT_PATH), metavar="PATH")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args(arguments[2:])
    print_records(given.db, given.json)
    return True


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        if sys.stdout is None:
            raise TunerError("standard output is closed")
        try:
            with naming_missing_packages():
                yield
        finally:
            _flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        sys.exit(FAILED)
    except (TunerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError | DatabaseError) else FAILED)


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again at exit
        raise
