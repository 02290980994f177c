"""Turn the sources that a user names into one list of distinct shapes."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.shapes.built_in import BUILT_IN_LISTS, RESERVED_LISTS, built_in_list
from tuner.shapes.document import Document, read_file, read_standard_input
from tuner.shapes.flags import Completer, checked_flags, workload
from tuner.shapes.formats import choose_format
from tuner.shapes.rows import BadRow, Notice, Notify, Options, Unsupported
from tuner.shapes.sizes import is_size, parse_size
from tuner.workload import Gemm

_MAX_BAD_ROWS = 10
_ACCEPTED = (
    f"give a size as MxNxK (such as 1024x4096x512), a built-in list ({', '.join(BUILT_IN_LISTS)}), "
    "the path of a CSV file, or - for standard input"
)


def read_shapes(
    sources: Sequence[str], defaults: Mapping[str, object], notify: Notify, *, any_m: bool = False
) -> list[Gemm]:
    """The shapes of all sources in first-seen order, with repeats merged into `count`.

    A source is `MxNxK`, a built-in list's name, a file's path, or `-` for standard input. `defaults` gives
    columns for the shapes that do not say; a value of None is no default. `notify` hears, once each,
    whatever is assumed or dropped. Bad input raises `InputError`.

    With `any_m`, a source may also be `NxK`, and each shape comes as its `any_m`.
    """
    if not sources:
        raise InputError(f"no shapes were named; {_ACCEPTED}")
    if sources.count("-") > 1:
        raise InputError("- is given more than once, but standard input can be read only once")
    flags = checked_flags(defaults)
    notify_once = functools.cache(lambda message: notify(message))
    if any_m:
        sources = [f"1x{source}" if is_size(f"1x{source}") else source for source in sources]
    gemms = (gemm for source in sources for gemm in _read_source(source, flags, notify_once))
    return _merged(gemm.any_m if any_m else gemm for gemm in gemms)


def _read_source(source: str, flags: Mapping[str, Any], notify: Notify) -> Iterable[Gemm]:
    if is_size(source):
        return [workload({**dict(zip("mnk", parse_size(source), strict=True)), **flags})]
    return _read_document(_open(source, notify), flags, notify)


def _open(source: str, notify: Notify) -> Document:
    if source == "-":
        return read_standard_input()
    if source in BUILT_IN_LISTS:
        if not Path(source).is_file():
            return built_in_list(source)
        if source in RESERVED_LISTS:
            notify(f"{source} is the built-in list; to read the file of that name, give ./{source}")
            return built_in_list(source)
        notify(f"{source} is read from the file of that name, which hides the built-in list")
    if _names_nothing(source):
        raise InputError(f"{source!r} is not a size, a built-in list or an existing file; {_ACCEPTED}")
    return read_file(source)


def _names_nothing(source: str) -> bool:
    try:
        return not (source and Path(source).exists())
    except OSError:
        return False  # Opening it will give the cause, such as a folder that cannot be entered.


def _read_document(document: Document, flags: Mapping[str, Any], notify: Notify) -> Iterator[Gemm]:
    completer = Completer(flags)
    problems: list[str] = []
    for row in choose_format(document, None).read(document, Options()):
        if isinstance(row, Notice):
            notify(f"{document.name}: {row.text}")
        elif isinstance(row, BadRow | Unsupported):
            problems.append(document.locate(row.line, row.cause))
        else:
            try:
                yield completer.complete(row.values)
            except InputError as error:
                problems.append(document.locate(row.line, error))
        if len(problems) > _MAX_BAD_ROWS:
            problems[-1] = f"{document.name}: more bad rows follow"
            break
    if problems:
        raise InputError("\n".join(problems))
    for notice in completer.notices():
        notify(f"{document.name}: {notice}")


def _merged(gemms: Iterable[Gemm]) -> list[Gemm]:
    counts: Counter[Gemm] = Counter()
    for gemm in gemms:
        counts[gemm] += gemm.count
    return [gemm if gemm.count == count else replace(gemm, count=count) for gemm, count in counts.items()]
