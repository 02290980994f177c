"""`tuner db merge` and `tuner db import`."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tuner.database import Database
from tuner.database.exports import read_export
from tuner.database.merge import Merger
from tuner.database.rows import Dated, StoredComparison
from tuner.database.standings import Conventions
from tuner.plan import Schedule
from tuner.report.comparison import Comparison
from tuner.rules.families import FAMILIES, completed
from tuner.search.safe import checked_workload

Counts = Counter[tuple[str, bool]]  # by table, and by whether the row changed anything


def merge_databases(
    db: Path, sources: Sequence[Path], complain: Callable[[str], None]
) -> Iterator[tuple[str, Counts]]:
    """Every source is looked over before anything is written."""
    for path in sources:
        with Database(path) as source:
            source.tables.check()
    with Database(db, create=True) as database:
        merger = _merger(database)
        for path in sources:
            with Database(path) as source:
                yield str(path), merger.merge(source.everything(complain))


def import_exports(
    db: Path, names: Sequence[str], complain: Callable[[str], None]
) -> Iterator[tuple[str, Counts]]:
    """Every source is opened, and its start read, before anything is written."""
    exports = [read_export(name, _check, complain) for name in names]
    starts = [list(itertools.islice(rows, 1)) for rows in exports]
    with Database(db, create=True) as database:
        merger = _merger(database)
        for name, start, rows in zip(names, starts, exports, strict=True):
            yield name, merger.merge(itertools.chain(start, rows))


def _merger(database: Database) -> Merger:
    return Merger(database, Conventions(_completed, checked_workload))


def _check(dated: Dated) -> None:
    if isinstance(dated.row, StoredComparison):
        Comparison.from_json(dated.row.data)
    else:
        _completed(dated.row.schedule)


@functools.lru_cache(maxsize=4096)
def _completed(schedule: Schedule) -> Schedule:
    if schedule.rule not in FAMILIES:
        raise ValueError(f"{schedule.rule!r} is no rule family")
    return completed(schedule)
