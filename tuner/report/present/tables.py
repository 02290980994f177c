"""The page's tables, as data for `templates/table.js`. A cell is a text, or a text with more to show."""

from collections.abc import Sequence
from typing import Any

from tuner.floor import floor_us
from tuner.report.comparison import RIVALS, Comparison, Entry, Role, Timing, Verdict, calls_of
from tuner.report.present import wording
from tuner.report.present.figures import Summary
from tuner.report.present.gain import Call, Gain, Route, Term, by_layer, call_of, grouped, phase_of
from tuner.report.present.headline import ROUTES, percent
from tuner.report.present.matchup import MEASURED, Matchup, against_best, against_today, served_pdl
from tuner.report.present.wording import microseconds

Table = dict[str, Any]

# A heading, whether its cells are figures, and what it means.
_SHAPE_COLUMNS = (
    ("M", True, ""),
    ("N×K", False, ""),
    ("result", False, "Against cuBLASLt's default"),
    ("speed-up", True, "The default's time over tuner's"),
    ("calls", True, ""),
    ("saved µs", True, "By all of its calls, with losses left to cuBLASLt"),
    ("default µs", True, "One call. ≈ is an estimate"),
    ("tuner µs", True, "One call"),
    ("of floor", True, "The least time that the GPU needs, over tuner's"),
    ("over the best", True, "The speed-up over the fastest baseline"),
)
_LAYER_COLUMNS = (
    ("N×K", False, ""),
    ("share of time", True, "Of this phase's GEMM time today"),
    ("saved", True, "Of this layer's time"),
    ("saved µs", True, ""),
)
_CONTENDER_HEADINGS = ("", "isolated µs", "sustained µs", "MHz", "burst µs", "best of", "kernel")


def shapes(comparisons: Sequence[Comparison], note_numbers: Sequence[list[int]]) -> Table:
    """A row for each shape: the losses first, then the gaps in coverage, each with the costliest on top."""
    several_gpus = len({each.gpu.name for each in comparisons}) > 1
    ranked = []
    for row, numbers in zip(comparisons, note_numbers, strict=True):
        call, today, gemm = call_of(row), against_today(row), row.gemm
        result, rank = _result(call, today)
        shown = {
            "cells": _shape_cells(row, call, today, result, several_gpus),
            "words": f"{gemm.size_text} m={gemm.m} n={gemm.n} k={gemm.k} {phase_of(gemm.m)} {row.status}",
            "isGap": rank[0] < 2,
            "contenders": [_contender(row, role, entry) for role, entry in row.entries.items()],
            "notes": numbers,
        }
        ranked.append(((rank[0], rank[1] * calls_of(row)), shown))
    rows = [shown for _, shown in sorted(ranked, key=lambda pair: pair[0])]
    return {"columns": _SHAPE_COLUMNS, "rows": rows, "contenderHeadings": _CONTENDER_HEADINGS}


def _result(call: Call, today: Matchup | None) -> tuple[dict[str, str], tuple[int, float]]:
    """The cell that says what becomes of a shape, and its place in the order for one call."""
    route = ROUTES[call.route]
    if today and today.verdict is Verdict.LOSS:
        cell = {"text": "loss", "small": route, "style": "loss"}
        return cell, (0, today.theirs.median_us - today.ours.median_us)
    if today is None or call.route is not Route.TUNER:
        return {"text": route, "style": "gap"}, (1, -call.today_us)
    place = (2, call.saved_us) if today.verdict is Verdict.TIE else (3, -call.saved_us)
    return {"text": today.verdict, "style": today.verdict}, place


def _shape_cells(
    row: Comparison, call: Call, today: Matchup | None, result: dict[str, str], with_gpu: bool
) -> list[Any]:
    size, kind = wording.layer_name(row)
    ours = today.ours if today else row.entries[Role.TUNER].timing if row.status == MEASURED else None
    best = against_best(row) if row.status == MEASURED else None
    is_timed = today and not row.entries[Role.CUBLASLT_DEFAULT].allowance_us
    return [
        str(row.gemm.m),
        {"text": size, "small": f"{kind}, {row.gpu.name}" if with_gpu else kind},
        result,
        wording.ratio_of(today),
        f"{calls_of(row):,}",
        f"{calls_of(row) * call.saved_us:z,.1f}" if call.route is Route.TUNER else "-",
        "-" if ours and not today else ("" if is_timed else "≈") + microseconds(call.today_us),
        microseconds(ours.median_us) if ours else "-",
        f"{floor_us(row.gemm, row.gpu) / ours.median_us:.0%}" if ours else "-",
        {"text": wording.ratio_of(best), "small": _verdict_over(best)} if best else "-",
    ]


def _verdict_over(best: Matchup) -> str:
    return f"{best.verdict}, {RIVALS[best.rival]}" if best.rival in RIVALS else best.verdict


def _contender(row: Comparison, role: Role, entry: Entry) -> list[str]:
    name = wording.NAMES[role] + wording.mark(entry.another_run, entry.stand_in)
    if role is Role.TUNER and (record := wording.served_by(row)):
        name += f", record {record}"
    if role is Role.TUNER and (launch := served_pdl(row)):
        name += f", dependent launch {launch}"
    kernel = entry.name + (f" (isolated: {entry.isolated_name})" if entry.isolated_name else "")
    clock = entry.sustained and entry.sustained.clock_mhz
    times = _time(entry.isolated), _time(entry.sustained), str(clock or ""), _time(entry.burst)
    return [name, *times, str(entry.tried or ""), "absent" if entry.absent else kernel]


def _time(timing: Timing | None) -> str:
    spread = wording.spread(timing)
    return microseconds(timing.median_us) + (f" ({spread})" if spread else "") if timing else ""


def layers(terms: Sequence[Term], summary: Summary) -> dict[str, Table]:
    """For each phase, a row for each layer, with the longest first."""
    found = {}
    for name, own in grouped(terms, lambda term: phase_of(term.m)).items():
        whole_us = summary.phases[name].gain.today_us
        sums = [(gain, wording.layer_name(row)) for gain, row in by_layer(own)]
        if summary.unlisted_share:
            shares = dict.fromkeys(ROUTES, 0.0) | {Route.UNSUPPORTED.value: 1.0}
            rest = Gain(whole_us * summary.unlisted_share, 0, None, shares, 0, 0)
            sums.append((rest, ("the rest", "in no shape")))
        sums.sort(key=lambda pair: -pair[0].today_us)
        rows = [{"cells": _layer_cells(*names, gain, whole_us, sums[0][0].today_us)} for gain, names in sums]
        found[name] = {"columns": _LAYER_COLUMNS, "rows": rows}
    return found


def _layer_cells(size: str, kind: str, gain: Gain, whole_us: float, most_us: float) -> list[Any]:
    length = gain.today_us / most_us
    bar = {route: share * length for route, share in gain.shares.items() if share}
    saved: Any = {"text": ROUTES[max(bar, key=bar.__getitem__)], "style": "gap"}
    if gain.shares[Route.TUNER]:
        saved = percent(gain.saved_us / gain.today_us)
    return [
        {"text": size, "small": kind},
        {"text": percent(gain.today_us / whole_us), "bar": bar},
        saved,
        f"{gain.saved_us:z,.1f}" if gain.shares[Route.TUNER] else "-",
    ]
