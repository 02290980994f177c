"""Write shapes as a table that reads back the same."""

import csv
import functools
import io
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter
from typing import TextIO

from tuner.workload import COLUMNS, Gemm

_ROWS_A_WRITE = 1000  # the stream may have no buffer
_NUMBERS = tuple(column for column in COLUMNS if column in ("m", "n", "k", "batch", "count"))
_OTHERS = tuple(column for column in COLUMNS if column not in _NUMBERS)


def write_csv(gemms: Iterable[Gemm], stream: TextIO) -> None:
    numbers, others = attrgetter(*_NUMBERS), attrgetter(*_OTHERS)
    stream.write(",".join(COLUMNS) + "\n")
    rows = (_row_form(others(gemm)) % numbers(gemm) for gemm in gemms)
    while block := "".join(islice(rows, _ROWS_A_WRITE)):
        stream.write(block)


@functools.lru_cache(maxsize=1024)
def _row_form(others: tuple[object, ...]) -> str:
    """With `%d` for each number, since long lists have few kinds of row."""
    cells = (each.replace("%", "%%") if isinstance(each, str) else each for each in others)
    named, line = dict(zip(_OTHERS, cells, strict=True)), io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(named.get(column, "%d") for column in COLUMNS)
    return line.getvalue()
