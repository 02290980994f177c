"""Take what a format's reader yields: keep the shapes, and tell the user the rest."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tuner.errors import InputError
from tuner.shapes.document import Document
from tuner.shapes.flags import Remark, assumed_types, overruled, remarks_on, workload
from tuner.shapes.formats import table
from tuner.shapes.limits import FREE_TABLE_CHARACTERS
from tuner.shapes.merging import LimitError, Merger
from tuner.shapes.rows import BadRow, Format, Item, Notice, Notify, Options, Row, Unlisted, Unsupported
from tuner.workload import Gemm, flag_text, untunable
from tuner.workload.columns import MAX_SIZE, TYPE_COLUMNS
from tuner.workload.dtypes import SPELLINGS
from tuner.workload.support import MAX_NORMALISED_K

_MAX_BAD_ROWS = 10
_MAX_MESSAGES = 100
_MAX_MESSAGE_CHARACTERS = 500
# Real types that no `Gemm` can name. Any other unknown type may be a slip, and is an error.
_FOREIGN_TYPE = re.compile(
    r"(torch\.)?(complex(32|64|128)?|c(half|float|double)|cf?(16|32|64|128)|bool|u?int(1|2|16|64)|uint32"
    r"|[isu](16|64)|u32|long|short|(mx|nv)?fp[46](x2)?|mxfp8|nf4|float4|((float|fp|f)[46]_?)?e(2m1|2m3|3m2)"
    r"(fn)?(_?x2)?|(float8_)?e8m0(fnu)?)",
    re.IGNORECASE,
)
_ANY_RULES_SIZE = 2**30  # a multiple of whatever a rule asks for

_Columns = tuple[tuple[str, Any], ...]


class _Kind(NamedTuple):
    """What rows have in common if they differ only in sizes and counts."""

    number: int
    remarks: tuple[Remark, ...]
    untunable: str


class Causes:
    """Counts rows by cause, so that those of one cause are listed as one, at the first of them."""

    def __init__(self) -> None:
        self._rows: dict[str, list[int]] = {}

    def add(self, line: int, cause: str, times: int) -> None:
        if len(self._rows) >= _MAX_MESSAGES and cause not in self._rows:
            cause = "for further causes"
        self._rows.setdefault(cause, [line, 0])[1] += times

    @property
    def row_count(self) -> int:
        return sum(rows for _, rows in self._rows.values())

    def messages(self, document: Document, verdict: str) -> Iterator[str]:
        for cause, (line, rows) in self._rows.items():
            more = f" (and {rows - 1:,} more)" if rows > 1 else ""
            yield document.locate(line, f"{verdict}: {_shortened(cause)}{more}")


@dataclass
class Collector:
    """Reads one document into a `Merger`."""

    document: Document
    form: Format
    flags: Mapping[str, Any]
    merger: Merger
    any_m: bool  # gives every shape an M of 1
    notify: Notify

    def __post_init__(self) -> None:
        self.left_out, self.untunable = Causes(), Causes()
        self._kind_of = functools.lru_cache(maxsize=4096)(self._new_kind)
        self._row_count = self._calls = self._unlisted_calls = 0
        self._unlisted: Unlisted | None = None
        self._remarks: Counter[Remark] = Counter()
        self._problems: list[str] = []
        self._notices: set[str] = set()

    @property
    def unlisted_share(self) -> float:
        if self._unlisted:
            return self._unlisted.share
        return self._unlisted_calls / max(self._calls + self._unlisted_calls, 1)

    def read(self, options: Options) -> None:
        try:
            for item in self.form.read(self.document, options):
                self._take(item)
                if len(self._problems) > _MAX_BAD_ROWS:
                    self._problems[-1] = f"{self.document.name}: more bad rows follow"
                    break
        except BadRow as error:
            for cause in error.cause.split("\n"):
                self._take(BadRow(error.line, cause))
        except InputError as error:
            self._problems.append(_shortened(str(error)))
        if self._problems:
            if any("\ufffd" in text for text in (*self._problems, *self.document.head)):
                self._problems.append(
                    f"{self.document.name}: some of its text is not UTF-8; save it as UTF-8"
                )
            raise InputError("\n".join(self._problems))
        if not self._row_count and not self.left_out.row_count:
            raise InputError(self.document.locate(1, "the list has no shapes"))
        for (start, end), rows in self._remarks.items():
            share = "" if rows == self._row_count else f" for {rows} of {self._row_count} rows"
            self.notify(f"{self.document.name}: {start}{share}, {end}")
        for message in self.left_out.messages(self.document, "unsupported, and left out"):
            self.notify(message)

    def _take(self, item: Item) -> None:
        if isinstance(item, Row):
            try:
                self._add(item)
            except LimitError as error:
                raise BadRow(item.line, str(error)) from error
            except InputError as error:
                self._take(BadRow(item.line, str(error)))
        elif isinstance(item, BadRow):
            self._problems.append(self.document.locate(item.line, _shortened(item.cause)))
        elif isinstance(item, Unsupported):
            self.left_out.add(item.line, item.cause, item.times)
            self._unlisted_calls += item.times
        elif isinstance(item, Unlisted):
            self._unlisted = item
        elif item.text not in self._notices and len(self._notices) <= _MAX_MESSAGES:
            self._notices.add(item.text)
            last = Notice("more notices follow") if len(self._notices) > _MAX_MESSAGES else item
            text = _shortened(last.text)
            self.notify(
                self.document.locate(last.line, text) if last.line else f"{self.document.name}: {text}"
            )

    def _add(self, row: Row) -> None:
        rest, flags = dict(row.values), self.flags
        if "m" not in rest and not self.any_m:
            raise LimitError("the file gives no M; give it with --m, such as --m 1,16,2048")
        m, n, k = rest.pop("m", 1), rest.pop("n"), rest.pop("k")
        batch, count = rest.pop("batch", flags.get("batch", 1)), rest.pop("count", flags.get("count", 1))
        sizes = m, n, k, batch, count
        if {*map(type, sizes)} != {int} or min(sizes) < 1 or max(sizes) > MAX_SIZE:
            Gemm(m, n, k, batch=batch, count=count)  # it says what is wrong, if anything is
        if isinstance(kind := self._kind_of(tuple(rest.items()), row.likely), str):
            self.left_out.add(row.line, kind, row.times)
            self._unlisted_calls += count * row.times
            return
        self._calls += count * row.times
        self.merger.add(kind.number, 1 if self.any_m else m, n, k, batch, count * row.times, row.most_m)
        if row.is_spare:
            self.merger.set_aside(kind.number, 1 if self.any_m else m, n, k, batch, count * row.times)
        if row.first_m is not None and row.first_m < m and not self.any_m:
            self.merger.extend_down(kind.number, m, n, k, batch, row.first_m)
        if self.form is not table.FORMAT or self.document.characters_read > FREE_TABLE_CHARACTERS:
            self.merger.check_limit()
        self._row_count += row.times
        for remark in kind.remarks:
            self._remarks[remark] += row.times
        for column, value in (("batch", batch), ("count", count)):
            if flags.get(column, value) != value:
                self._remarks[overruled(column, flags[column])] += row.times
        if kind.untunable:
            self.untunable.add(row.line, kind.untunable, row.times)

    def _new_kind(self, columns: _Columns, likely: _Columns) -> _Kind | str:
        """The kind of a row with these columns, or why no `Gemm` can hold it."""
        values = dict.fromkeys("mnk", _ANY_RULES_SIZE) | dict(columns)
        if column := next((c for c in TYPE_COLUMNS if _is_foreign(str(values.get(c)))), None):
            return f"no kernel has {column} {values[column]}"
        is_full_precision = SPELLINGS.get(str(values.get("dtype")).lower()) == "float32"
        if self.form.describes_a_model and is_full_precision and "dtype" in self.flags:
            del values["dtype"]  # such a checkpoint is cast as it is loaded
        taken = {column: value for column, value in likely if column not in {*values, *self.flags}}
        gemm = workload({**self.form.assumes, **taken, **self.flags, **values})
        for text in assumed_types(values):
            self._take(Notice(text))
        words = {"dtype": "type of activations"} if gemm.top_k else {}  # there, 'dtype' is the weights'
        remarks = (
            *(
                (f"no {words.get(name, name)} is given", f"so {flag_text(name, value)} is assumed")
                for name, value in taken.items()
            ),
            *remarks_on(gemm, taken | values, self.flags),
        )
        return _Kind(self.merger.kind_of(gemm), remarks, "; ".join(untunable(_at_fitting_sizes(gemm))))


def _at_fitting_sizes(gemm: Gemm) -> Gemm:
    """The workload with sizes to which no rule objects, since the rows of a kind differ in theirs."""
    if gemm.is_expert_layer:
        return replace(gemm, m=1, n=MAX_NORMALISED_K, k=MAX_NORMALISED_K, batch=1)
    k = MAX_NORMALISED_K if gemm.is_normalised or gemm.quantise_a else gemm.k
    return replace(gemm, m=1, n=sum(gemm.part_sizes), k=k, batch=1)


def _shortened(message: str) -> str:
    """Cuts out the middle of a long message, since it may quote a huge cell."""
    half = _MAX_MESSAGE_CHARACTERS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"


def _is_foreign(dtype: str) -> bool:
    return bool(_FOREIGN_TYPE.fullmatch(dtype)) and dtype.lower().removeprefix("torch.") not in SPELLINGS
