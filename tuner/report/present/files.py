"""The report as CSV and as JSON Lines."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from tuner.errors import InputError
from tuner.hardware import ARCHITECTURES
from tuner.report.comparison import SAFE_M, Comparison, Entry, Role
from tuner.report.present.figures import shape_figures, shape_frame, summarize
from tuner.report.present.wording import plain
from tuner.workload import Gemm

# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one, quoted or not.
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_GZIP_MARK = b"\x1f\x8b"


def write_csv(comparisons: Sequence[Comparison], stream: TextIO) -> None:
    frame = shape_frame(comparisons)
    text_columns = frame.select_dtypes(exclude=["number", "bool"]).columns
    frame[text_columns] = frame[text_columns].map(_inert)
    frame.to_csv(stream, index=False, float_format="%.6g", lineterminator="\n")


def write_json(comparisons: Sequence[Comparison], stream: TextIO) -> None:
    lines = [{**each.to_json(), "figures": shape_figures(each)} for each in comparisons]
    for line in (*lines, {"summary": asdict(summarize(comparisons))}):
        stream.write(json.dumps(line, allow_nan=False) + "\n")


def read_json(path: str | Path) -> list[Comparison]:
    """What `write_json` wrote, plain or gzipped. Several reports may be joined in one file."""
    lines = [(number, line) for number, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path}:1: is empty, not a report")
    comparisons = []
    for number, line in lines:
        try:
            data = json.loads(line)
            if not isinstance(data, dict):
                raise ValueError("it is not a JSON object")
            if data.keys() != {"summary"}:
                comparisons.append(_checked(Comparison.from_json(data)))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"{path}:{number}: is not a line of a report: {_cause(error)}") from error
    return comparisons


def _inert(value: object) -> object:
    return _FORMULA_START.sub(r"\1'", plain(value)) if isinstance(value, str) else value


def _read_text(path: str | Path) -> str:
    try:
        data = Path(path).read_bytes()
        if data.startswith(_GZIP_MARK):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from error
    # PowerShell's `>` writes UTF-16.
    return data.decode(json.detect_encoding(data), errors="replace")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"bad JSON at column {error.colno}"
    return f"it lacks {error}" if isinstance(error, KeyError) else plain(error)


def _checked(comparison: Comparison) -> Comparison:
    """Refuse here, where the line is known, what would break the arithmetic or the layout later."""
    gpu = comparison.gpu
    if Role.TUNER not in comparison.entries:
        raise ValueError("it has no entry for tuner")
    if gpu.arch not in ARCHITECTURES:
        raise ValueError(f"its architecture {gpu.arch!r} is unknown")
    _check_positive("a card's figure", gpu.multiprocessors, gpu.clock_mhz, gpu.memory_gb_per_s)
    _check_text(gpu.name, comparison.status, *comparison.conditions.values())
    if comparison.record_m is not None and comparison.record_m != SAFE_M:
        Gemm(comparison.record_m, 1, 1)
    for trial, time_us in comparison.search:
        _check_positive("a point of the search", trial + 1, time_us)
    for entry in comparison.entries.values():
        _check_entry(entry)
    return comparison


def _check_entry(entry: Entry) -> None:
    _check_text(entry.name, entry.absent, entry.stand_in, *entry.remarks)
    for timing in (entry.burst, entry.sustained):
        if timing is not None:
            _check_positive("a time", timing.median_us, timing.low_us, timing.high_us)
            _check_positive("a reading", timing.samples, timing.clock_mhz or 1, timing.power_w or 1)


def _check_positive(what: str, *values: Any) -> None:
    for value in values:
        if not (isinstance(value, int | float) and math.isfinite(value) and value > 0):
            raise ValueError(f"{what} must be a positive number, not {value!r}")


def _check_text(*values: Any) -> None:
    for value in values:
        if not isinstance(value, str):
            raise ValueError(f"{value!r} should be text")
