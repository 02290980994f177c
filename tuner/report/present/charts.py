"""The page's charts, as data for `templates/chart.js`. They show only shapes whose status is `measured`."""

import itertools
from collections.abc import Sequence
from typing import Any

from tuner.floor import floor_us
from tuner.measure.floor import is_power_limited
from tuner.report.comparison import BASELINES, Comparison, Role, Verdict
from tuner.report.present import wording
from tuner.report.present.figures import Summary, counted
from tuner.report.present.gain import Term, grouped, total
from tuner.report.present.matchup import MEASURED, best_baseline, has_sustained, timed_rivals
from tuner.report.present.over_m import switches
from tuner.workload import DTYPE_BITS

Chart = dict[str, Any]

_MOST_SEARCHES = 60
_STYLES = (Role.TUNER, *BASELINES, "untuned", "unsupported")  # for their colours


def _series(name: str, style: str, points: Sequence[Any], form: str = "line") -> dict[str, Any]:
    """A point is x, y and perhaps a label."""
    return {"name": name, "style": style, "points": points, "form": form}


def passes(summary: Summary) -> Chart | None:
    points = [(m, 100 * share) for phase in summary.phases.values() for m, share in phase.passes]
    chart = {
        "title": "GEMM time saved in one pass",
        "x": {"label": "M", "base": 2},
        "y": {"unit": "%", "includes": 0},
        "series": [_series("all layers", Role.TUNER, points)],
    }
    return chart if len(points) > 1 else None


def speeds(terms: Sequence[Term]) -> list[Chart]:
    """Times against M for each layer that was timed at several, with the longest layer first."""
    found = []
    for own in sorted(grouped(terms, lambda term: term.layer).values(), key=lambda own: -total(own).today_us):
        by_m = {term.row.gemm.m: term.row for term in own if _is_timed(term.row)}
        if len(by_m) > 1:
            found.append(_speed([by_m[m] for m in sorted(by_m)]))
    return found


def _is_timed(row: Comparison) -> bool:
    return row.status == MEASURED and row.entries[Role.TUNER].timing is not None


def _speed(rows: Sequence[Comparison]) -> Chart:
    # A curve through both sustained and burst times would zigzag.
    in_bursts = len({has_sustained(row) for row in rows if is_power_limited(row.gemm, row.gpu)}) > 1
    series = []
    rivals = timed_rivals(rows)  # whose times are comparable only with ours beside them
    roles = (Role.TUNER_BESIDE_RIVALS, *rivals) if rivals else (Role.TUNER, *BASELINES)
    for role, style in zip(roles, itertools.cycle(_STYLES)):
        entries = [(row.gemm.m, row.entries[role]) for row in rows if role in row.entries]
        timed = [
            (m, entry, each) for m, entry in entries if (each := entry.burst if in_bursts else entry.timing)
        ]
        marks = wording.mark(any(e.another_run for _, e, _ in timed), any(e.stand_in for _, e, _ in timed))
        series.append(_series(wording.NAMES[role] + marks, style, [(m, t.median_us) for m, _, t in timed]))
    floor = _series("floor", "floor", [(row.gemm.m, floor_us(row.gemm, row.gpu)) for row in rows], "bound")
    size, kind = wording.layer_name(rows[0])
    return {
        "title": size,
        "small": kind + ", in bursts back to back" * in_bursts,
        "x": {"label": "M", "base": 2},
        "series": [*series, floor],
        "switches": [before.gemm.m + 0.5 for before, _ in switches(rows)],
        "flopsPerRow": float(rows[0].gemm.any_m.flops),
    }


def overviews(comparisons: Sequence[Comparison]) -> list[Chart]:
    timed = list(filter(_is_timed, comparisons))
    found = _speedups(comparisons), _roofline(timed), _searches(timed)
    return [chart for chart in found if any(series["points"] for series in chart["series"])]


def _speedups(comparisons: Sequence[Comparison]) -> Chart:
    ranked = list(enumerate(sorted(counted(comparisons), key=lambda pair: pair[1].speedup), 1))
    series = [
        _series(
            verdict + wording.mark(False, stand_in),
            verdict,
            [
                (rank, best.speedup, str(row.gemm))
                for rank, (row, best) in ranked
                if (best.verdict, best.stand_in) == (verdict, stand_in)
            ],
            "rings" if stand_in else "dots",
        )
        for stand_in in (False, True)
        for verdict in Verdict
    ]
    return {
        "title": "Speed-up over the best baseline",
        "x": {"label": "shapes, from worst to best", "includes": 0},
        "y": {"unit": "×", "includes": 1},
        "series": series,
    }


def _roofline(timed: Sequence[Comparison]) -> Chart:
    def point(row: Comparison, role: Role) -> tuple[float, float, str]:
        gemm, timing = row.gemm, row.entries[role].timing
        assert timing is not None, "only timed entries are drawn"
        return gemm.flops / gemm.bytes_moved, gemm.flops / timing.median_us / 1e6, str(gemm)

    ours = [point(row, Role.TUNER) for row in timed]
    best = ((row, best_baseline(row)) for row in timed)
    theirs = [point(row, role) for row, role in best if role and not row.entries[role].stand_in]
    series = [_series("tuner", Role.TUNER, ours, "dots"), _series("best baseline", "loss", theirs, "rings")]
    kinds = ((row.gpu, DTYPE_BITS[row.gemm.after_quantiser.dtype], row.gemm.compute_dtype) for row in timed)
    roofs = dict.fromkeys((gpu, bits, 1 / gpu.math_us(10**6, bits, sums)) for gpu, bits, sums in kinds)
    for gpu, _, peak_tflops in roofs:
        tb_per_s = gpu.memory_gb_per_s / 1e3
        ridge, intensities = peak_tflops / tb_per_s, [x for x, *_ in ours]
        corners = min(*intensities, ridge), ridge, max(*intensities, ridge)
        series.append(
            _series("roof", "floor", [(x, min(x * tb_per_s, peak_tflops)) for x in corners], "bound")
        )
    return {
        "title": "Roofline",
        "small": "TFLOP/s, or TOP/s for int8",
        "x": {"label": "operations per byte moved", "base": 10},
        "y": {"base": 10},
        "series": series,
    }


def _searches(timed: Sequence[Comparison]) -> Chart:
    searched = [row.search for row in timed if row.search]
    shown = searched[:: len(searched) // _MOST_SEARCHES + 1]
    name = "each shape" if shown == searched else f"{len(shown)} of {wording.shape_count(len(searched))}"
    curves = ([(trial, us / min(us for _, us in search)) for trial, us in sorted(search)] for search in shown)
    return {
        "title": "Best time against trials",
        "small": "over the shape's final best",
        "x": {"label": "trial", "includes": 0},
        "y": {"unit": "×", "includes": 1},
        "series": [_series(name, Role.TUNER, curve, "steps") for curve in curves],
    }
