"""Split lines into cells."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.shapes.document import Document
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


def read_records(document: Document, header_line: int, delimiter: str) -> Iterator[Record | BadRow]:
    """The header and all that follows it. A quoted cell may span lines."""
    lines = document.lines
    index = header_line - 1
    while index < len(lines):
        if index >= header_line and is_comment(lines[index]):
            yield Record(index + 1, split_line(lines[index], delimiter), is_comment=True)
            index += 1
            continue
        record, line_count = _read_record(lines, index, delimiter)
        yield record
        index += line_count


def _read_record(lines: list[str], start: int, delimiter: str) -> tuple[Record | BadRow, int]:
    # The line past the end is read only while a quote is open, which the csv module would not report.
    feed = (lines[i] + "\n" if i < len(lines) else "" for i in range(start, len(lines) + 1))
    reader = csv.reader(feed, delimiter=delimiter, skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error:
        return BadRow(start + 1, "a cell is too long, or its quote is never closed"), len(lines) - start
    end = start + reader.line_num
    if end > len(lines):
        return BadRow(start + 1, "a quote is opened and never closed"), reader.line_num
    if any(looks_like_a_shape(split_line(line, delimiter)) for line in _quoted_lines(cells, reader.line_num)):
        return BadRow(start + 1, f"a quote runs on to line {end} and hides a row"), reader.line_num
    return Record(start + 1, _tidy(cells)), reader.line_num


def _quoted_lines(cells: list[str], line_count: int) -> list[str]:
    return [line for cell in cells for line in cell.split("\n")[1:]] if line_count > 1 else []


def _tidy(cells: list[str]) -> list[str]:
    return [cell.strip().strip("'\u2018\u2019\u201c\u201d").strip() for cell in cells]
