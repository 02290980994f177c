"""Read the CSV that `cutlass_profiler` writes, as a baseline from another run."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.errors import InputError
from tuner.report.comparison import Entry, Timing
from tuner.shapes.document import Document, read_file
from tuner.shapes.formats.table.records import read_records, split_line
from tuner.shapes.rows import BadRow
from tuner.shapes.sizes import parse_whole
from tuner.workload import COLUMNS, Gemm
from tuner.workload.gemm import COMPUTE_DTYPES

_REQUIRED = ("Operation", "Disposition", "Status", "m", "n", "k", "A", "B", "accum", "Runtime")
_OPTIONAL = ("Provider", "OperationKind", "gemm_kind", "C", "D", "beta", "batch_count")
_HEADER_WORDS = frozenset(("problem", "provider", "operation", "disposition", "status", "runtime"))
_MAX_CHARACTERS = 64 * 2**20
_DELIMITERS = ",;\t|"
_BANNER = re.compile(r"={5,}")
_TENSOR = re.compile(r"(\w+)\s*:\s*(\w+)", re.ASCII)
_WORD = re.compile(r"\w+", re.ASCII)
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_THOUSANDS_OR_FRACTION = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")

_USABLE = ("passed", "not_verified")
_UNUSABLE = ("failed", "not_run", "invalid_problem", "not_supported", "incorrect")
_DENSE_KINDS = ("gemm", "universal")
_IS_ROW_MAJOR = {"row": True, "column": False}
# The profiler has more types, such as complex and 6-bit ones, but no workload can name them.
_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "tf32": "tf32",
    "f64": "float64",
    "e4m3": "float8_e4m3fn",
    "fe4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "fe5m2": "float8_e5m2",
    "s4": "int4",
    "u4": "uint4",
    "s8": "int8",
    "u8": "uint8",
    "s32": "int32",
}


@dataclass(frozen=True)
class ProfilerResult:
    """The fastest row of one problem."""

    gemm: Gemm  # restated with a row-major output
    kernel: str
    time_us: float
    tried: int  # the problem's rows that ran and were not wrong
    verified: bool
    beta: float


@dataclass(frozen=True)
class _Row:
    line: int
    cells: Mapping[str, str]  # by the profiler's own spelling of each column that is present


@dataclass(frozen=True)
class _Tensor:
    dtype: str
    row_major: bool

    @property
    def transposed(self) -> "_Tensor":
        return _Tensor(self.dtype, not self.row_major)


def read_profiler_csv(path: str | Path) -> list[ProfilerResult]:
    """The best row for each problem, accumulator and beta, from a `.gemm.csv` or a capture of stdout.

    Rows that failed, other providers' rows, and problems that no `Gemm` can state are passed over.
    """
    document = read_file(str(path))
    lines = document.text(_MAX_CHARACTERS).split("\n")
    header_lines = _find_headers(document, lines)
    problems: dict[tuple[Gemm, float], list[ProfilerResult]] = defaultdict(list)
    for header_line, delimiter in header_lines.items():
        for row in _rows(document, lines, header_line, header_lines):
            try:
                result = _result(row, delimiter)
            except InputError as error:
                raise InputError(document.locate(row.line, error)) from error
            if result:
                problems[result.gemm, result.beta].append(result)
    if not problems:
        cause = "no row is a successful, timed run of a dense CUTLASS GEMM with types that a shape can have"
        raise InputError(document.locate(min(header_lines), cause))
    return [replace(min(runs, key=lambda run: run.time_us), tried=len(runs)) for runs in problems.values()]


def entry_for(gemm: Gemm, results: Sequence[ProfilerResult]) -> Entry:
    same_size = [r for r in results if (r.gemm.m, r.gemm.n, r.gemm.k) == (gemm.m, gemm.n, gemm.k)]
    matches = [result for result in same_size if not _differences(gemm, result.gemm)]
    if not matches:
        return Entry(absent=_why_absent(gemm, same_size, results), another_run=True)
    best = min(matches, key=lambda r: (r.gemm.compute_dtype != gemm.compute_dtype, r.beta != 0, r.time_us))
    timing = Timing.single(best.time_us)
    return Entry(best.kernel, timing, tried=best.tried, another_run=True, remarks=tuple(_remarks(gemm, best)))


def _differences(ours: Gemm, theirs: Gemm) -> list[str]:
    names = [
        name for name in COLUMNS if name not in ("compute_dtype", "count", "constant_b", "batch_invariant")
    ]
    if ours.b_dtype == ours.dtype and theirs.b_dtype == theirs.dtype:
        names.remove("b_dtype")
    return [
        f"{name} {getattr(theirs, name) or 'none'}, not {getattr(ours, name) or 'none'}"
        for name in names
        if getattr(ours, name) != getattr(theirs, name)
    ]


def _why_absent(gemm: Gemm, same_size: Sequence[ProfilerResult], results: Sequence[ProfilerResult]) -> str:
    if same_size:
        nearest = min((_differences(gemm, result.gemm) for result in same_size), key=len)
        return f"the profiler's nearest run of this size has {', and '.join(nearest)}"
    if any((r.gemm.n, r.gemm.m, r.gemm.k) == (gemm.m, gemm.n, gemm.k) for r in results):
        return "the profiler ran this size only with M and N exchanged; a column-major output exchanges them"
    return "the profiler's file has no successful run of this size"


def _remarks(gemm: Gemm, result: ProfilerResult) -> Iterator[str]:
    yield "timed by cutlass_profiler, whose file names neither the card nor the inputs"
    if result.gemm.compute_dtype != gemm.compute_dtype:
        yield f"accumulates in {result.gemm.compute_dtype}, whereas ours does in {gemm.compute_dtype}"
    if result.beta:
        yield f"ran with beta = {result.beta:g}, so it also read C, which ours does not"
    if not result.verified:
        yield "the profiler did not verify its result"


def _find_headers(document: Document, lines: Sequence[str]) -> dict[int, str]:
    """Each header's line number and delimiter. Joined files and captures have several."""
    found = {}
    for number, line in enumerate(lines, 1):
        if sum(word in line.lower() for word in _HEADER_WORDS) < 3:
            continue
        for delimiter in _DELIMITERS:
            if len(_HEADER_WORDS.intersection(split_line(line.lower(), delimiter))) >= 3:
                found[number] = delimiter
    if not found:
        cause = "no header names cutlass_profiler's columns, such as Operation, Status and Runtime"
        raise InputError(document.locate(1, f"{cause}; give the .gemm.csv file that its --output writes"))
    return found


def _rows(
    document: Document, lines: Sequence[str], header_line: int, headers: Mapping[int, str]
) -> Iterator[_Row]:
    names: list[str] = []
    numbered = ((at + 1, lines[at]) for at in range(header_line - 1, len(lines)))
    for record in read_records(numbered, headers[header_line]):
        if isinstance(record, BadRow):
            raise InputError(document.locate(record.line, record.cause))
        cells = record.cells
        if record.line == header_line:
            names = cells
            width = max(at for at, name in enumerate(names, 1) if name)
            columns = _columns(document, header_line, names)
        elif record.line in headers or (cells and _BANNER.fullmatch(cells[0])):
            return
        elif not record.is_comment and sum(map(bool, cells)) >= 3:  # fewer is prose, such as a shell's prompt
            if len(cells) < width or any(cells[len(names) :]):
                cause = f"the row has {len(cells)} cells, but the header has {width}"
                raise InputError(document.locate(record.line, cause))
            yield _Row(record.line, {name: cells[at] for name, at in columns.items()})


def _columns(document: Document, line: int, names: Sequence[str]) -> dict[str, int]:
    """The exact spelling goes first, since a user's tag such as `M` may stand beside the profiler's `m`."""
    columns = {}
    for wanted in (*_REQUIRED, *_OPTIONAL):
        exact = [at for at, name in enumerate(names) if name == wanted]
        places = exact or [at for at, name in enumerate(names) if _squeezed(name) == _squeezed(wanted)]
        if len(places) > 1:
            raise InputError(document.locate(line, f"column {wanted!r} is given twice"))
        if places:
            columns[wanted] = places[0]
    return columns


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _result(row: _Row, delimiter: str) -> ProfilerResult | None:
    cells = row.cells
    if _is_another_operation(cells):
        return None
    if missing := [name for name in (*_REQUIRED, "D" if "D" in cells else "C") if name not in cells]:
        raise InputError(f"the header above has no column {' or '.join(map(repr, missing))}")
    disposition = _word(cells, "Disposition")
    if disposition not in _USABLE + _UNUSABLE:
        raise InputError(f"Disposition must be one of {', '.join(_USABLE + _UNUSABLE)}, not {disposition!r}")
    if disposition in _UNUSABLE or _word(cells, "Status") != "success":
        return None
    gemm = _gemm(cells, delimiter)
    time_us = _number("Runtime", cells["Runtime"], delimiter) * 1e3
    if time_us < 0:
        raise InputError(f"Runtime {cells['Runtime']!r} is negative")
    if gemm is None or time_us == 0:  # a run that only verifies leaves the time at 0
        return None
    beta = _number("beta", cells.get("beta", "0"), delimiter)
    if not cells["Operation"]:
        raise InputError("Operation is blank")
    return ProfilerResult(gemm, cells["Operation"], time_us, 1, disposition == "passed", beta)


def _is_another_operation(cells: Mapping[str, str]) -> bool:
    expected = {"Provider": ("cutlass",), "OperationKind": ("gemm",), "gemm_kind": _DENSE_KINDS}
    return any(cells.get(name) and _word(cells, name) not in words for name, words in expected.items())


def _gemm(cells: Mapping[str, str], delimiter: str) -> Gemm | None:
    # Older releases have no D, and write their result to C.
    a, b, out = (_tensor(cells, name) for name in ("A", "B", "D" if "D" in cells else "C"))
    accumulator = _DTYPES.get(_word(cells, "accum"), "")
    if not (a and b and out and accumulator in COMPUTE_DTYPES):
        return None
    m, n, k, batch = (
        parse_whole(name, cells.get(name, "1"), decimal_comma=delimiter != ",")
        for name in ("m", "n", "k", "batch_count")
    )
    if not out.row_major:
        # A column-major A·B is, in the same memory, the row-major product of B's and A's transposes.
        m, n, a, b = n, m, b.transposed, a.transposed
    return Gemm(
        m,
        n,
        k,
        a.dtype,
        b_dtype=b.dtype,
        out_dtype=out.dtype,
        compute_dtype=accumulator,
        a_layout="mk" if a.row_major else "km",
        b_layout="kn" if b.row_major else "nk",
        batch=batch,
    )


def _tensor(cells: Mapping[str, str], name: str) -> _Tensor | None:
    match = _TENSOR.fullmatch(cells[name].lower())
    if match is None:
        raise InputError(f"{name} must be a type and a layout, such as f16:row, not {cells[name]!r}")
    dtype, layout = match.groups()
    if dtype not in _DTYPES or layout not in _IS_ROW_MAJOR:
        return None
    return _Tensor(_DTYPES[dtype], _IS_ROW_MAJOR[layout])


def _word(cells: Mapping[str, str], name: str) -> str:
    """An unknown word only passes its row over, so a damaged one must not be taken for that."""
    if not _WORD.fullmatch(cells[name]):
        raise InputError(f"{name} must be one of the profiler's words, not {cells[name]!r}")
    return cells[name].lower()


def _number(name: str, text: str, delimiter: str) -> float:
    if delimiter != ";" and _THOUSANDS_OR_FRACTION.fullmatch(text):
        raise InputError(f"{name} {text!r} is ambiguous, since ',' may mark thousands or a fraction")
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text.replace(",", "."))):
        raise InputError(f"{name} must be a number, not {text!r}")
    return number
