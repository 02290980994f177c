"""What deploying gains: the time of a list's calls with cuBLASLt's default, and with tuner's routing."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, TypeVar

from tuner.floor import floor_us
from tuner.hardware import Gpu
from tuner.measure.floor import is_short
from tuner.report.comparison import (
    INTERRUPTED,
    LAST_DECODE_M,
    NOT_ROUTED,
    PER_SEQUENCE,
    Comparison,
    Role,
    calls_of,
)
from tuner.report.present.matchup import MEASURED, against_today
from tuner.runtime.sources import loss_of
from tuner.workload import Gemm, untunable

# A call that was not timed is charged generously, since too little would flatter the saving. On an H200 the
# default took less than this for 86 of 93 shapes, and for their sums in both phases.
UNTIMED_FLOORS, UNTIMED_START_US = 2.0, 5.0
_MOST_OUTLIERS = 3

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class Route(StrEnum):
    """Who runs a call once tuner is deployed, and why. Only the first saves or costs anything."""

    TUNER = "tuner"
    LIBRARY = "library"  # measured, and left to the library
    UNCOMPARED = "uncompared"  # tuned, but nothing says what it takes today
    UNTUNED = "untuned"
    UNSUPPORTED = "unsupported"


class Call(NamedTuple):
    """One call of a shape."""

    route: Route
    today_us: float
    saved_us: float = 0.0
    allowance_us: float = 0.0  # the part of both that is estimated, for the kernels behind a stand-in
    lacks_isolated: bool = False  # so the saving is that of calls back to back


class Term(NamedTuple):
    """A call, and how often it counts."""

    layer: int  # rows that differ only in M have one number
    row: Comparison
    m: int  # the row's own, unless it is part of a pass at another in a report over M
    calls: float
    call: Call


@dataclass(frozen=True)
class Gain:
    """The sum over some calls."""

    today_us: float
    saved_us: float
    saved_share: float | None  # None if no call was compared
    shares: dict[str, float]  # of today's time, by `Route`
    allowance_us: float
    back_to_back_share: float  # of today's time


def phase_of(m: int) -> str:
    return "decode" if m <= LAST_DECODE_M else "prefill"


def call_of(row: Comparison) -> Call:
    if (matchup := against_today(row)) is None:
        return _uncovered(row)
    ours, today_us = row.entries[Role.TUNER], matchup.theirs.median_us
    may_lose = matchup.speedup < 1 or row.span_start
    is_left = any(each in ours.remarks for each in NOT_ROUTED) or (may_lose and loss_of(row.to_json()))
    if is_left and not row.gemm.batch_invariant:
        return Call(Route.LIBRARY, today_us)
    allowance_us = row.entries[Role.CUBLASLT_DEFAULT].allowance_us
    lacks_isolated = matchup.ours is not ours.isolated and is_short(row.gemm, row.gpu)
    return Call(Route.TUNER, today_us, today_us - matchup.ours.median_us, allowance_us, lacks_isolated)


def _uncovered(row: Comparison) -> Call:
    """It is charged the default's time where that is known, and otherwise no less than our own."""
    ours, default = row.entries[Role.TUNER].timing, row.entries.get(Role.CUBLASLT_DEFAULT)
    if default and default.timing and not default.stand_in:
        today_us = default.timing.median_us
    else:
        today_us = max(_untimed_us(row.gemm, row.gpu), ours.median_us if ours else 0.0)
    if row.status in (MEASURED, INTERRUPTED):
        return Call(Route.UNCOMPARED, today_us)
    return Call(Route.UNSUPPORTED if any(untunable(row.gemm)) else Route.UNTUNED, today_us)


def _untimed_us(gemm: Gemm, gpu: Gpu) -> float:
    return UNTIMED_FLOORS * floor_us(gemm, gpu) + UNTIMED_START_US


def layers(comparisons: Iterable[Comparison]) -> list[list[Comparison]]:
    """The rows that differ only in M."""
    return list(grouped(comparisons, lambda row: (row.gemm.any_m, row.gpu.key)).values())


def terms(comparisons: Sequence[Comparison]) -> list[Term]:
    """A list's rows count as often as they are called. Those of a report over M make a mean pass."""
    is_over_m = any(row.record_m is not None for row in comparisons)
    swept, listed = {}, []
    for layer, rows in enumerate(layers(filter(calls_of, comparisons))):
        if is_over_m and not any(row.status == MEASURED and row.record_m is None for row in rows):
            swept[layer] = rows
        else:
            listed += [Term(layer, row, row.gemm.m, row.gemm.count, call_of(row)) for row in rows]
    # A head's row at M = 1 may be there only for prefill.
    sizes = {row.gemm.m for rows in swept.values() for row in rows if row.gemm.m > 1 or not _is_head(row)}
    weights = _weights(sizes or {1})
    return listed + [term for layer, rows in swept.items() for term in _at_every_m(layer, rows, weights)]


def m_in_pass(row: Comparison, tokens: int) -> int:
    """A pass in prefill is taken for one prompt, of which a head sees only the last token."""
    return 1 if tokens > LAST_DECODE_M and _is_head(row) else tokens


def _is_head(row: Comparison) -> bool:
    return PER_SEQUENCE in row.entries[Role.TUNER].remarks


def _weights(sizes: set[int]) -> dict[int, float]:
    """Each M's part in its phase's mean. Every doubling of M counts alike, however many rows it has."""
    octaves = {m: (m - 1).bit_length() for m in sorted(sizes)}
    rows = Counter(octaves.values())
    in_phase = Counter(phase_of(2**octave) for octave in rows)
    return {m: 1 / (rows[octave] * in_phase[phase_of(m)]) for m, octave in octaves.items()}


def _at_every_m(layer: int, rows: Sequence[Comparison], weights: dict[int, float]) -> Iterator[Term]:
    """One layer at each M that any layer has. Between its own rows it is interpolated, and never beyond."""
    known = {row.gemm.m: (row, call_of(row)) for row in rows}
    sizes = sorted(known)
    for m, weight in weights.items():
        own = m_in_pass(rows[0], m)
        after = bisect.bisect_left(sizes, own)
        near = [own] if own in known else sizes[max(after - 1, 0) : after + 1]
        row, call = known[near[0]]
        calls = weight * row.gemm.count
        if own in known:
            yield Term(layer, row, m, calls, call)
        elif len(near) == 2:
            part = (own - near[0]) / (near[1] - near[0])
            yield Term(layer, row, m, calls * (1 - part), call)
            yield Term(layer, known[near[1]][0], m, calls * part, known[near[1]][1])
        else:
            route = Route.UNCOMPARED if row.status == MEASURED else call.route
            yield Term(layer, row, m, calls, Call(route, _untimed_us(replace(row.gemm, m=own), row.gpu)))


def total(some: Iterable[Term], unlisted_share: float = 0.0) -> Gain:
    """`unlisted_share` of the work is in no row, and is taken to have that share of the time too."""
    times = dict.fromkeys(Route, 0.0)
    saved_us = allowance_us = back_to_back_us = 0.0
    for *_, calls, call in some:
        times[call.route] += calls * call.today_us
        saved_us += calls * call.saved_us
        allowance_us += calls * call.allowance_us
        back_to_back_us += calls * call.today_us * call.lacks_isolated
    times[Route.UNSUPPORTED] += sum(times.values()) * unlisted_share / (1 - unlisted_share)
    today_us = sum(times.values())
    saved_share = saved_us / today_us if times[Route.TUNER] or times[Route.LIBRARY] else None
    shares = {route.value: time_us / today_us for route, time_us in times.items()}
    return Gain(today_us, saved_us, saved_share, shares, allowance_us, back_to_back_us / today_us)


def by_layer(some: Iterable[Term]) -> list[tuple[Gain, Comparison]]:
    """Each layer's sum, with one of its rows."""
    return [(total(own), own[0].row) for own in grouped(some, lambda term: term.layer).values()]


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Phase:
    """Decode or prefill."""

    gain: Gain
    first_m: int
    last_m: int
    is_mean_pass: bool  # of a report over M; otherwise the times are those of all the list's calls
    # Where each M has the same layers, a pass runs at one of them. These are its M and `saved_share`.
    passes: list[tuple[int, float]]
    outliers: list[str]  # the few layers, if any, that have little of the time and most of the saving


def phases(every: Sequence[Term], unlisted_share: float = 0.0) -> dict[str, Phase]:
    by_m = dict(sorted(grouped(every, lambda term: term.m).items()))
    has_passes = len({frozenset(term.layer for term in some) for some in by_m.values()}) == 1
    is_mean, found = any(term.row.record_m is not None for term in every), {}
    for name, sizes in grouped(by_m, phase_of).items():
        own = [term for m in sizes for term in by_m[m]]
        shares = ((m, total(by_m[m], unlisted_share).saved_share) for m in sizes if has_passes)
        passes = [(m, share) for m, share in shares if share is not None]
        found[name] = Phase(total(own, unlisted_share), sizes[0], sizes[-1], is_mean, passes, _outliers(own))
    return found


def _outliers(some: Sequence[Term]) -> list[str]:
    whole, ranked = total(some), sorted(by_layer(some), key=lambda pair: -pair[0].saved_us)
    for count in range(1, _MOST_OUTLIERS + 1):
        gains = [gain for gain, _ in ranked[:count]]
        if sum(gain.today_us for gain in gains) > whole.today_us / 3:
            break
        if sum(gain.saved_us for gain in gains) > 2 / 3 * whole.saved_us > 0:
            return [f"{row.gemm.n}×{row.gemm.k}" for _, row in ranked[:count]]
    return []
