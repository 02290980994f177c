"""Split lines into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from tuner.shapes.limits import MAX_LINE_CHARACTERS
from tuner.shapes.rows import BadRow

# A spreadsheet's error value in the first column (#DIV/0!, #N/A, #NAME?, ####) is no comment.
_COMMENT = re.compile(r"\s*(//|#(?!([A-Z/0]+[!?]|N/[AD]|NV|#{2,}(?=[,;\t]\s*\w))\s*[,;\t|]))")


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]
    is_comment: bool = False


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of a line that may be prose, so that a stray quote in it does not reach the next."""
    try:
        return _tidy(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:
        return [line]


def looks_like_a_shape(cells: list[str]) -> bool:
    return sum(cell[:1].isdigit() and cell[-1].isdigit() for cell in cells) >= 3


def read_records(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Record | BadRow]:
    """The header, which is the first of the lines, and all that follows it. A quoted cell may span lines."""
    rest = iter(lines)
    for at, (number, line) in enumerate(rest):
        if at and is_comment(line):
            yield Record(number, split_line(line, delimiter), is_comment=True)
        else:
            yield read_record(number, line, rest, delimiter)


def read_record(number: int, line: str, rest: Iterator[tuple[int, str]], delimiter: str) -> Record | BadRow:
    """Takes from `rest` the lines that a quoted cell runs on to."""
    # The None past the end is read only while a quote is open, which the csv module would not report.
    taken: list[str | None] = []

    def feed() -> Iterator[str]:
        size = 0
        for text in chain([line], (text for _, text in rest), [None]):
            if (size := size + len(text or "")) > MAX_LINE_CHARACTERS:
                raise csv.Error
            taken.append(text)
            yield "" if text is None else text + "\n"

    try:
        cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return BadRow(number, "a cell is too long, or its quote is never closed")
    if taken[-1] is None:
        return BadRow(number, "a quote is opened and never closed")
    if any(looks_like_a_shape(split_line(each, delimiter)) for each in _quoted_lines(cells, len(taken))):
        return BadRow(number, f"a quote runs on to line {number + len(taken) - 1} and hides a row")
    return Record(number, _tidy(cells))


def _quoted_lines(cells: list[str], line_count: int) -> list[str]:
    return [line for cell in cells for line in cell.split("\n")[1:]] if line_count > 1 else []


def _tidy(cells: list[str]) -> list[str]:
    return [cell.strip().strip("'\u2018\u2019\u201c\u201d").strip() for cell in cells]
