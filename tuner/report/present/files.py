"""The report as CSV and as JSON Lines."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from tuner.errors import InputError
from tuner.hardware import H100
from tuner.report.comparison import Comparison, Entry, Role
from tuner.report.present.figures import Summary, rival_figures, shape_figures, summarize
from tuner.report.present.wording import plain
from tuner.text import READ_ERRORS, open_text, read_failure
from tuner.workload import Gemm

# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one, quoted or not.
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def write_csv(comparisons: Sequence[Comparison], stream: TextIO) -> None:
    """Writes a row a shape. The columns are the same for every list, even an empty one."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(shape_figures(Comparison(Gemm(1, 1, 1), H100, "missing", {Role.TUNER: Entry()})))
    writer.writerows(map(_cell, shape_figures(each).values()) for each in comparisons)


def write_json(comparisons: Sequence[Comparison], stream: TextIO, summary: Summary | None = None) -> None:
    lines = [{**each.to_json(), "figures": shape_figures(each) | rival_figures(each)} for each in comparisons]
    for line in (*lines, {"summary": asdict(summary or summarize(comparisons))}):
        stream.write(json.dumps(line, allow_nan=False) + "\n")


def read_json(path: str | Path) -> list[Comparison]:
    return read_report(path)[0]


def read_report(path: str | Path) -> tuple[list[Comparison], float]:
    """What `write_json` wrote, plain or compressed, and its `unlisted_share`. Reports may be joined."""
    try:
        with open_text(path) as stream:
            lines = [(number, line.rstrip("\n")) for number, line in enumerate(stream, 1) if line.strip()]
    except READ_ERRORS as error:
        raise InputError(f"{path}: cannot be read: {read_failure(error)}") from error
    if not lines:
        raise InputError(f"{path}:1: is empty, not a report")
    comparisons, unlisted_share = [], 0.0
    for number, line in lines:
        try:
            data = json.loads(line)
            if not isinstance(data, dict):
                raise ValueError("it is not a JSON object")
            if data.keys() != {"summary"}:
                comparisons.append(Comparison.from_json(data))
            elif 0 <= (share := data["summary"].get("unlisted_share", 0)) < 1:
                unlisted_share = max(unlisted_share, share)
            else:
                raise ValueError(f"its unlisted_share of {share} is not from 0 to under 1")
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"{path}:{number}: is not a line of a report: {_cause(error)}") from error
    return comparisons, unlisted_share


def _cell(value: object) -> object:
    """A figure to six digits, or text that no spreadsheet takes for a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return _FORMULA_START.sub(r"\1'", plain(value)) if isinstance(value, str) else value


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"bad JSON at column {error.colno}"
    return f"it lacks {error}" if isinstance(error, KeyError) else plain(error)
