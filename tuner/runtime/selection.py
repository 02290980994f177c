"""The selection policy: which records may serve a call, and in what order they are tried.

Python asks for the order at one M. A bundle and a Relax model embed it for every M, as a `Table`.

A kernel takes M at run time, and is no slower for fewer rows. So a record's time bounds every M below its
own, and a multiple of that time bounds the M above. It counts as tuned for the M nearby that need as many
tiles, since those get the launch that was timed.
"""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from tuner.database import Record, Status, best_records
from tuner.database.rows import grouped
from tuner.hardware import Gpu
from tuner.plan import Scalar, ceil_div, evaluate
from tuner.runtime.values import dense_values
from tuner.workload import Gemm
from tuner.workload.columns import MAX_SIZE

# A call with one of these switches also takes a record that was tuned without it, but never the reverse.
PERMISSIONS = ("constant_b", "fast_math", "symmetric")

_FRAGMENT_ROWS = 16  # that a tensor core takes at once. More rows of a tile cost loads that were never timed

Fit = IntEnum("Fit", ["TUNED", "BORROWED", "SAFE"], start=0)  # as `TunerFit` in C


class Wanted(NamedTuple):
    """A workload that matches a call."""

    any_m: Gemm
    m: int
    turn: int = 0  # the lowest is preferred

    @property
    def gemm(self) -> Gemm:
        return replace(self.any_m, m=self.m)


class Span(NamedTuple):
    """A range of M over which a record is its family's pick."""

    first_m: int
    last_m: int
    record: Record
    is_tuned: bool  # the record was chosen for these M or for the same launch, rather than borrowed


class Offer(NamedTuple):
    """A record that may serve a call, if its guards agree."""

    wanted: Wanted
    span: Span  # only this M, for a record that stands in for one whose guards refuse


class Run(NamedTuple):
    """Neighbours among a table's records, in either direction. They keep a row short."""

    fit: Fit
    first: int
    last: int


class Row(NamedTuple):
    last_m: int
    runs: tuple[Run, ...]


class Table(NamedTuple):
    """The order at every M, for one workload on one GPU."""

    records: list[Record]
    rows: list[Row]


class _Pick(NamedTuple):
    """A family's span at the wanted M. A family is the served records of one `any_m` and one GPU."""

    wanted: Wanted
    span: Span
    records: list[Record]  # by ascending M
    spans: list[Span]


class Selector:
    """Orders the records of a database. Each family is divided into spans on first use."""

    def __init__(self, records: Iterable[Record], safe: Iterable[Record], allow_predicted: bool) -> None:
        self.records, self._allow_predicted = best_records(records), allow_predicted
        self._winners, self._safe = (grouped(each, lambda r: r.gemm.any_m) for each in (self.records, safe))
        self._families: dict[tuple[Gemm, str], list[tuple[list[Record], list[Span]]]] = {}

    def exact(self, gemm: Gemm, gpu: Gpu) -> Record | None:
        """Returns the best record at the workload's very M."""
        picks = _ranked(self._picks([Wanted(gemm.any_m, gemm.m)], gpu), gpu)
        return next((pick.span.record for pick in picks if pick.span.record.gemm.m == gemm.m), None)

    def offers(self, wanted: Sequence[Wanted], gpu: Gpu) -> Iterator[Offer]:
        """Yields the records to try for a call, the best first."""
        if picks := _rivals(self._picks(wanted, gpu), gpu):
            for (each, span), _, records in _runs(picks, self._safe_offers(wanted, picks[0], gpu), gpu):
                for record in records:
                    yield Offer(each, span if record is span.record else Span(each.m, each.m, record, False))

    def table(self, any_m: Gemm, gpu: Gpu) -> Table | None:
        """Returns the order of `offers` at every M, or None if there are none."""
        wanted, rows = Wanted(any_m, 1), list[Row]()
        if not (picks := _rivals(self._picks([wanted], gpu), gpu)):
            return None
        safe = list(self._safe_offers([wanted], picks[0], gpu))
        records = [record for pick in picks for record in pick.records] + [each.span.record for each in safe]
        places = {id(record): place for place, record in enumerate(records)}
        while wanted.m <= MAX_SIZE:
            picks = [pick._replace(wanted=wanted, span=span_at(wanted.m, pick.spans)) for pick in picks]
            ends = ((fit, id(run[0]), id(run[-1])) for _, fit, run in _runs(picks, safe, gpu) if run)
            runs = tuple(Run(fit, places[first], places[last]) for fit, first, last in ends)
            if rows and rows[-1].runs == runs:
                rows.pop()
            rows.append(Row(_next_switch(picks), runs))
            wanted = Wanted(any_m, rows[-1].last_m + 1)
        return Table(records, rows)

    def _picks(self, wanted: Sequence[Wanted], gpu: Gpu) -> list[_Pick]:
        return [
            _Pick(each, span_at(each.m, spans), records, spans)
            for each in wanted
            for any_m in with_fewer_permissions(each.any_m)
            for records, spans in self._families_of(any_m, gpu.arch)
        ]

    def _families_of(self, any_m: Gemm, arch: str) -> list[tuple[list[Record], list[Span]]]:
        """Sorts them by GPU, so that no tie depends on the order in which records were stored."""
        if (found := self._families.get((any_m, arch))) is None:
            ordered = sorted(self._winners.get(any_m, ()), key=lambda r: (r.gpu.key, r.gemm.m))
            allowed = (r for r in ordered if self._allow_predicted or r.status is Status.MEASURED)
            by_gpu = grouped((r for r in allowed if r.gpu.arch == arch), lambda r: r.gpu.key)
            found = self._families[any_m, arch] = [(each, spans_of(each)) for each in by_gpu.values()]
        return found

    def _safe_offers(self, wanted: Sequence[Wanted], pick: _Pick, gpu: Gpu) -> Iterator[Offer]:
        """Yields this GPU's first. Under batch invariance, only that of the pick's family gives its bits."""
        tuned = pick.span.record
        same_bits = replace(tuned.gemm.any_m, constant_b=False), tuned.gpu.key
        for each in wanted:
            safe = [r for any_m in with_fewer_permissions(each.any_m) for r in self._safe.get(any_m, ())]
            for record in sorted(safe, key=lambda record: (record.gpu.key != gpu.key, record.gpu.key)):
                is_right = not each.any_m.batch_invariant or (record.gemm.any_m, record.gpu.key) == same_bits
                if record.gpu.arch == gpu.arch and is_right:
                    yield Offer(each, Span(each.m, each.m, record, is_tuned=False))


@functools.lru_cache(maxsize=4096)
def with_fewer_permissions(gemm: Gemm) -> list[Gemm]:
    """Returns the workloads whose records may serve this one, from no permissions to all of its own."""
    choices: Iterable[Any] = itertools.product(
        *(sorted({False, getattr(gemm, name)}) for name in PERMISSIONS)
    )
    return [replace(gemm, **dict(zip(PERMISSIONS, each, strict=True))) for each in choices]


def spans_of(records: Iterable[Record]) -> list[Span]:
    """Divides every M from 1 among one family. A predicted record serves other M only if none is measured."""
    ordered = sorted(records, key=lambda record: record.gemm.m)
    lenders = [record for record in ordered if record.status is Status.MEASURED] or ordered
    own, sizes = {record.gemm.m: record for record in ordered}, [record.gemm.m for record in lenders]
    starts = {1, *own, *(m + 1 for m in own), *(record.first_m or 1 for record in lenders)}
    starts |= {_reach(lower, upper) + 1 for lower, upper in itertools.pairwise(lenders)}
    nearby = list(_nearby(lenders))
    starts |= {edge for each in nearby for edge in (each.start, each.stop)}
    edges = [*sorted(start for start in starts if start <= MAX_SIZE), MAX_SIZE + 1] if ordered else []
    spans: list[Span] = []
    for first, stop in itertools.pairwise(edges):
        above = bisect.bisect(sizes, first)
        choice = (own[first], True) if first in own else _lent(first, lenders, nearby, above)
        if spans and spans[-1].record is choice[0] and spans[-1].is_tuned == choice[1]:
            first = spans.pop().first_m
        spans.append(Span(first, stop - 1, *choice))
    return spans


def span_at(m: int, spans: Sequence[Span]) -> Span:
    return spans[bisect.bisect_left(spans, m, key=lambda span: span.last_m)]


def _lent(m: int, lenders: Sequence[Record], nearby: Sequence[range], above: int) -> tuple[Record, bool]:
    """`above` is the index of the first lender with more rows than `m`."""
    for record in lenders[above:]:
        if record.first_m is not None and record.first_m <= m:
            return record, True
    if above == len(lenders) or (above and m <= _reach(lenders[above - 1], lenders[above])):
        return lenders[above - 1], m in nearby[above - 1]
    if above and m in nearby[above - 1] and m not in nearby[above]:
        return lenders[above - 1], True
    return lenders[above], m in nearby[above]


def _nearby(lenders: Sequence[Record]) -> Iterator[range]:
    """Yields for each record the M between its neighbours at which its product has as many tiles."""
    for place, record in enumerate(lenders):
        m, lowest = record.gemm.m, lenders[place - 1].gemm.m + 1 if place else 1
        stop = min(ceil_div(m, _FRAGMENT_ROWS) * _FRAGMENT_ROWS, MAX_SIZE) + 1
        stop = m + 1 if record.schedule.folds_norm else stop  # each row takes it longer
        stop = min(stop, lenders[place + 1].covered_m.start) if place + 1 < len(lenders) else stop
        below, over = range(lowest, record.covered_m.start), range(m + 1, stop)
        if (below or over) and record.status is Status.MEASURED and (tiles_at := _tile_counter(record)):
            first = below.start + bisect.bisect_left(below, tiles_at(m), key=tiles_at)
            yield range(first, over.start + bisect.bisect_right(over, tiles_at(m), key=tiles_at))
        else:
            yield range(m, m + 1)


def _tile_counter(record: Record) -> Callable[[int], int] | None:
    """Returns the product's tiles as a function of M, or None if its plan does not show them.

    The product is the step with the most shared memory. A persistent one gets its tiles as an argument.
    """
    if not (product := max(record.kernel.plan.steps, key=lambda step: step.shared_bytes, default=None)):
        return None
    counts = (each.value for each in product.arguments if isinstance(each, Scalar) and each.name == "tiles")
    tiles, values = next(counts, product.grid[0]), dense_values(record.gemm, record.gpu.multiprocessors)

    def tiles_at(m: int) -> int:
        return evaluate(tiles, values | {"m": m})

    return tiles_at if tiles_at(1) < tiles_at(MAX_SIZE) else None


def _reach(lower: Record, upper: Record) -> int:
    """Returns the most rows that repeats of the lower one cover in less than the upper one's time."""
    repeats = int(upper.time_us / lower.time_us) if upper.time_us and lower.time_us else 1
    return min(lower.gemm.m * max(repeats, 1), upper.gemm.m - 1)


def _rivals(picks: list[_Pick], gpu: Gpu) -> list[_Pick]:
    """Keeps one family for every M under batch invariance, since families may round differently."""

    def precedence(pick: _Pick) -> tuple[Any, ...]:
        is_predicted = all(record.status is Status.PREDICTED for record in pick.records)
        key = pick.span.record.gpu.key
        return is_predicted, pick.wanted.turn, _forgone(pick.span.record), key != gpu.key, key

    return [min(picks, key=precedence)] if picks and picks[0].wanted.any_m.batch_invariant else picks


def _runs(picks: list[_Pick], safe: Iterable[Offer], gpu: Gpu) -> Iterator[tuple[Offer, Fit, list[Record]]]:
    """Yields each family's pick, then each family's larger and smaller records, and then the safe ones."""
    picks = _ranked(picks, gpu)
    for wanted, span, _, _ in picks:
        yield Offer(wanted, span), Fit.TUNED if span.is_tuned else Fit.BORROWED, [span.record]
    for wanted, span, records, _ in picks:
        above = bisect.bisect_left(records, wanted.m, key=lambda record: record.gemm.m)
        for run in (records[above:], records[:above][::-1]):
            yield Offer(wanted, span), Fit.BORROWED, run[1:] if run and run[0] is span.record else run
    for offer in safe:
        yield offer, Fit.SAFE, [offer.span.record]


def _ranked(picks: list[_Pick], gpu: Gpu) -> list[_Pick]:
    """Sorts tuned before borrowed, then measured before predicted, and then by turn.

    Of tuned ones, that with the permissions comes first, and then this GPU's. Of borrowed ones, this GPU's
    comes first, and then the cheapest. An A of either layout is taken as `mk`.
    """
    tiers: dict[tuple[Any, ...], list[_Pick]] = collections.defaultdict(list)
    for pick in picks:
        record = pick.span.record
        is_foreign, is_elsewhere = record.gpu.key != gpu.key, record.gemm.m != pick.wanted.m
        is_km = record.gemm.a_layout == "km" and is_elsewhere
        first = not pick.span.is_tuned, record.status is Status.PREDICTED, pick.wanted.turn
        if pick.span.is_tuned:
            tiers[*first, _forgone(record), is_foreign, is_elsewhere, is_km, record.rank].append(pick)
        else:
            tiers[*first, is_foreign, is_km].append(pick)
    return [pick for _, tier in sorted(tiers.items()) for pick in sorted(tier, key=lambda p: _cost(p, tier))]


def _cost(pick: _Pick, tier: Sequence[_Pick]) -> tuple[Any, ...]:
    """Ranks a smaller record before the larger ones as far as it reaches, and behind them from there on.

    Larger ones go by their time, and smaller ones by their time for a row, or else by how near they are.
    """
    m, record = pick.wanted.m, pick.span.record
    if record.gemm.m >= m:
        return 1, record.time_us or record.gemm.m, _forgone(record)
    reaches = all(m <= _reach(record, each.span.record) for each in tier if each.span.record.gemm.m > m)
    return 0 if reaches else 2, (record.time_us or 1) / record.gemm.m, _forgone(record)


def _forgone(record: Record) -> tuple[bool, ...]:
    """Returns the permissions that a record does not use, the weightiest first."""
    return tuple(not getattr(record.gemm, name) for name in reversed(PERMISSIONS))


def _next_switch(picks: Sequence[_Pick]) -> int:
    """Returns the last M up to which nothing changes that `_runs` reads."""
    m, records = picks[0].wanted.m, [pick.span.record for pick in picks]
    larger = [record for record in records if record.gemm.m > m]
    switches = [*(pick.span.last_m for pick in picks), *(record.gemm.m - 1 for record in larger)]
    switches += (record.gemm.m for record in records)
    switches += (_reach(lower, upper) for lower in records if lower.gemm.m < m for upper in larger)
    return min(switch for switch in switches if switch >= m)
