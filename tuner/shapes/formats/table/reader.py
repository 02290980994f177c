"""Read the rows beneath a header."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from tuner.errors import InputError
from tuner.shapes.document import Document
from tuner.shapes.formats.table.header import Header, find_header, read_header
from tuner.shapes.formats.table.names import SIZE_COLUMNS
from tuner.shapes.formats.table.records import Record, is_comment, looks_like_a_shape, read_records
from tuner.shapes.rows import BadRow, Item, Notice, Options, Row
from tuner.shapes.sizes import parse_whole
from tuner.workload import flag_text
from tuner.workload.gemm import FORMULA_COLUMNS, SWITCHES

_NUMBER_COLUMNS = frozenset((*SIZE_COLUMNS, "batch", "count", "group_size", "chain"))
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SPLIT_NUMBER = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_SUMMARY_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|avg|(geo)?mean):?", re.IGNORECASE)


def read_table(document: Document, options: Options) -> Iterator[Item]:
    said: list[str] = []
    header_line, delimiter = find_header(document, said.append)
    records = read_records(islice(document.lines(), header_line - 1, None), delimiter)
    first = next(records)
    if isinstance(first, BadRow):
        raise InputError(document.locate(first.line, first.cause))
    header = read_header(document, first, said.append)
    yield from map(Notice, said)
    is_empty = True
    for record in records:
        if isinstance(record, Record) and _holds_no_shape(record, header):
            # Under a column of labels, `#1,64,64,64` may be a row as well as a comment.
            if record.is_comment and 0 not in header.column_at and looks_like_a_shape(record.cells):
                yield Notice("skipped rows that start with # or //; quote the label to keep one")
            continue
        is_empty = False
        yield _row(record, header, delimiter) if isinstance(record, Record) else record
    if is_empty:
        raise InputError(document.locate(header_line, "the list has a header but no shapes"))


def _holds_no_shape(record: Record, header: Header) -> bool:
    cells = record.cells
    if record.is_comment or not any(cells):
        return True
    # A spreadsheet quotes a comment that has a comma in it, and joining files repeats their header.
    return (is_comment(cells[0]) and not any(cells[1:])) or cells == header.names


def _row(record: Record, header: Header, delimiter: str) -> Row | BadRow:
    try:
        _check_no_split_formula(record.cells, header)
        _check_width(record.cells, header)
        _check_not_a_summary(record.cells)
        if delimiter == ",":
            _check_no_split_number(record.cells, header)
        values = {
            column: _value(column, record.cells[at], delimiter)
            for at, column in header.column_at.items()
            if record.cells[at] or column in SIZE_COLUMNS
        }
    except InputError as error:
        return BadRow(record.line, str(error))
    return Row(record.line, values)


def _value(column: str, cell: str, delimiter: str) -> object:
    if not cell:
        raise InputError(f"{column} is blank")
    if column in ("group_size", "chain") and cell.lower() == "none":
        return None
    if column in SWITCHES:
        return _truth(column, cell)
    if column in FORMULA_COLUMNS and ":" in cell:
        raise InputError(f"a list cannot name code, as {cell!r} does; give it with {flag_text(column)}")
    if column in _NUMBER_COLUMNS:
        return parse_whole(column, cell, decimal_comma=delimiter != ",")
    return cell


def _truth(column: str, cell: str) -> bool:
    if cell.lower() not in _TRUTH:
        raise InputError(f"{column} must be true or false, yes or no, or 1 or 0, not {cell!r}")
    return _TRUTH[cell.lower()]


def _check_no_split_formula(cells: list[str], header: Header) -> None:
    for at, cell in enumerate(cells):
        if header.column_at.get(at) in FORMULA_COLUMNS and cell.count("(") > cell.count(")"):
            raise InputError(f"{cell!r} lacks a closing bracket; a formula with commas needs double quotes")


def _check_width(cells: list[str], header: Header) -> None:
    if len(cells) < header.width or any(cells[header.width :]):
        found = len(cells) if len(cells) < header.width else max(at for at, c in enumerate(cells, 1) if c)
        raise InputError(
            f"the row has {found} cell{'s' if found > 1 else ''}, but the header has {header.width}"
        )


def _check_not_a_summary(cells: list[str]) -> None:
    """A spreadsheet's row of totals would pass for one huge shape."""
    if label := next(filter(_SUMMARY_LABEL.fullmatch, cells), None):
        raise InputError(
            f"{label!r} seems to label a summary, not a shape; delete the row or change the label"
        )


def _check_no_split_number(cells: list[str], header: Header) -> None:
    """Unquoted, `4,096` pushes the cells after it along, which the width hides if the last was blank."""
    last = header.column_at.get(header.width - 1)
    if last in SIZE_COLUMNS:
        return
    may_be_pushed = len(cells) > len(header.names) and last in (None, *SWITCHES, *_NUMBER_COLUMNS)
    for at, (left, right) in enumerate(pairwise(cells[: header.width])):
        is_suspect = (may_be_pushed or right.startswith("0")) and header.column_at.get(at) in _NUMBER_COLUMNS
        if is_suspect and _SPLIT_NUMBER.fullmatch(f"{left},{right}"):
            raise InputError(
                f"{left},{right} may be one number or two cells; write numbers without commas or leading "
                "zeros, and as many cells as the header has"
            )
