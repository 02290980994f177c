"""Find a table's header and delimiter, and work out its columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.errors import InputError
from tuner.shapes.document import Document
from tuner.shapes.formats.table.names import SIZE_COLUMNS, check_ignorable, known_column
from tuner.shapes.formats.table.records import Record, is_comment, looks_like_a_shape, split_line
from tuner.shapes.rows import Notify
from tuner.shapes.sizes import is_size

_DELIMITERS = ",;\t|"
_DELIMITER_LINE = re.compile(r'\s*"?sep=([^\w" ])"?[\s,;]*', re.IGNORECASE)
_EXPECTED = "a table starts with a header such as m,n,k,dtype, split by commas, semicolons or tabs"


@dataclass(frozen=True)
class Header:
    names: list[str]
    column_at: dict[int, str]
    width: int  # up to the last cell that has a name


@dataclass(frozen=True)
class _Candidate:
    line: int
    delimiter: str
    cells: list[str]
    is_comment: bool

    @property
    def missing(self) -> list[str]:
        named = {known_column(cell) for cell in self.cells}
        return [column for column in SIZE_COLUMNS if column not in named]


def find_header(document: Document, notify: Notify) -> tuple[int, str]:
    """The header's line number and its delimiter."""
    above_data: list[_Candidate] = []
    for candidate in _candidates(document):
        if not candidate.is_comment and (looks_like_a_shape(candidate.cells) or is_size(candidate.cells[0])):
            return _fall_back(document, above_data, candidate.line, notify)
        if not candidate.is_comment and not candidate.missing:
            return _accept(document, candidate, above_data, notify)
        above_data.append(candidate)
    if all(candidate.is_comment for candidate in above_data):
        raise InputError(document.locate(1, "the list has no shapes"))
    return _fall_back(document, above_data, above_data[0].line, notify)


def read_header(document: Document, record: Record, notify: Notify) -> Header:
    names = record.cells
    width = max((at + 1 for at, name in enumerate(names) if name), default=0)
    column_at: dict[int, str] = {}
    problems = []
    for at, name in enumerate(names):
        try:
            if (column := known_column(name)) is None:
                check_ignorable(name)
            elif column in column_at.values():
                raise InputError(f"column {column!r} is given twice, the second time as {name!r}")
            else:
                column_at[at] = column
        except InputError as error:
            problems.append(document.locate(record.line, error))
    if problems:
        raise InputError("\n".join(problems))
    ignored = [
        repr(n) if n else f"{at + 1} (unnamed)" for at, n in enumerate(names[:width]) if at not in column_at
    ]
    if ignored:
        notify(f"ignored column{'s' if len(ignored) > 1 else ''} {', '.join(ignored)}")
    return Header(names, column_at, width)


def _candidates(document: Document) -> Iterator[_Candidate]:
    delimiters = _DELIMITERS
    for number, line in enumerate(document.head, start=1):
        if declared := _DELIMITER_LINE.fullmatch(line):
            # A file that was saved again can keep a declaration that is no longer true.
            delimiters = declared[1] + _DELIMITERS
        elif re.search(r"\w", line):
            splits = (_Candidate(number, d, split_line(line, d), is_comment(line)) for d in delimiters)
            yield min(splits, key=lambda s: (len(s.missing), not looks_like_a_shape(s.cells)))


def _fall_back(document: Document, seen: list[_Candidate], line: int, notify: Notify) -> tuple[int, str]:
    """No plain line is a header. NumPy writes one as `# m,n,k`, and `#` can head a column of row numbers."""
    if complete := [candidate for candidate in seen if not candidate.missing]:
        return _accept(document, complete[-1], seen, notify)
    nearest = min((c for c in seen if not c.is_comment), key=lambda c: len(c.missing), default=None)
    if nearest is None or len(nearest.missing) == len(SIZE_COLUMNS):
        line = line if nearest is None else nearest.line
        raise InputError(document.locate(line, f"no header names the columns m, n and k; {_EXPECTED}"))
    missing = " or ".join(map(repr, nearest.missing))
    raise InputError(document.locate(nearest.line, f"the header has no column {missing}; {_EXPECTED}"))


def _accept(
    document: Document, header: _Candidate, seen: list[_Candidate], notify: Notify
) -> tuple[int, str]:
    if titles := [c.line for c in seen if c.line < header.line and not c.is_comment]:
        notify(f"ignored the text from line {titles[0]}, above the header on line {header.line}")
    return header.line, header.delimiter
