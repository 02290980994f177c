"""Arguments and terminal output."""

import importlib
import sys

from tuner.requirements import MissingPackageError, naming_missing_packages

__all__ = ["main", "tune_gemm"]


def main() -> None:
    _run("main")


def tune_gemm() -> None:
    _run("tune_gemm")


def _run(program: str) -> None:
    """An install for serving has these two commands, but not the packages that they import."""
    try:
        with naming_missing_packages():
            getattr(importlib.import_module("tuner.cli.app"), program)()
    except MissingPackageError as error:
        sys.exit(f"error: {error}")
