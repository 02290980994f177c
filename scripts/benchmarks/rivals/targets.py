"""What rows say of their targets."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from tuner.report.rivals.lineup import OURS, rival_in
from tuner.workload import Gemm

MET = "met"
_HEADER = "rows", "routing", "timed", "target", "result", "worst", "isolated", "verdict"


class Target(NamedTuple):
    title: str
    covers: Callable[[Gemm], bool]
    ratio: float  # the least speed-up over the fastest rival, as a geometric mean
    worst: float = 0  # and the least of any row
    above_floor_us: float | None = (
        None  # if given, only such rows count, and `ratio` is the most time over it
    )


def times_of(row):
    """Those that count: back to back, and under sustained load where that meets the power limit."""
    return row["us"].get("sustained") or row["us"].get("burst", {})


def fastest_rival(times):
    return min(times.keys() - {OURS}, key=times.get, default=None)


def speedup(times):
    rival = fastest_rival(times)
    return times[rival] / times[OURS] if rival and min(times.get(OURS, 0), times[rival]) > 0 else None


def missing(row):
    """The contenders that were not timed under any setting."""
    timed = {rival_in(name) for name in row["us"].get("burst", ())}
    return {rival_in(name) for name in row["absent"]} - timed


def line_of(gemm, routing, row):
    times, title = times_of(row), " ".join(filter(None, (str(gemm), routing)))
    parts = [f"{name} {times[name]:.1f} µs" for name in (OURS, fastest_rival(times)) if name in times]
    parts += [f"floor {row['floor_us']:.1f} µs"] if times else []
    parts += [f"speed-up {ratio:.3f}"] if (ratio := speedup(times)) else []
    causes = (f"\n  not timed: {name}: {cause}" for name, cause in row["absent"].items())
    return f"{title}: {', '.join(parts) or 'no times'}{''.join(causes)}"


def judged(target, rows):
    """A target's cells from `timed` on. A row is None if it has not run."""
    if target.above_floor_us is None:
        ratios = [ratio for row in rows if row and (ratio := speedup(times_of(row)))]
        mean, worst = _mean(ratios), min(ratios, default=math.nan)
        wanted = f"{target.ratio}×" + f", none under {target.worst}" * bool(target.worst)
        is_met = mean >= target.ratio and worst >= target.worst
        isolated = _mean([ratio for row in rows if row and (ratio := speedup(isolated_times(row)))])
    else:
        rows = [row for row in rows if not row or row.get("floor_us", math.inf) > target.above_floor_us]
        ratios = [times_of(row)[OURS] / row["floor_us"] for row in rows if row and OURS in times_of(row)]
        mean, worst, isolated = _mean(ratios), max(ratios, default=math.nan), math.nan
        wanted, is_met = f"within {target.ratio}× of the floor", mean <= target.ratio
    verdict = (
        "incomplete" if len(ratios) < len(rows) else "no rows" if not rows else MET if is_met else "missed"
    )
    if lacking := sorted({name for row in rows if row for name in missing(row)}):
        verdict += f", without {', '.join(lacking)}"
    figures = ("" if math.isnan(each) else f"{each:.3f}" for each in (mean, worst, isolated))
    return f"{len(ratios)} of {len(rows)}", wanted, *figures, verdict


def isolated_times(row):
    """A long call's start does not count, so it has no such time of its own."""
    return row["us"].get("isolated") or times_of(row)


def _mean(ratios):
    return statistics.geometric_mean(ratios) if ratios else math.nan


def table(targets, rows):
    """`rows` has every workload and routing that was asked for."""
    return [
        (target.title, routing or "", *judged(target, own))
        for target in targets
        for routing in dict.fromkeys(routing for _, routing in rows)
        if (own := [row for key, row in rows.items() if key[1] == routing and target.covers(key[0])])
    ]


def markdown(lines, header=_HEADER):
    kept = [
        index for index, name in enumerate(header) if name != "routing" or any(each[index] for each in lines)
    ]
    whole = header, ["---"] * len(header), *lines
    return "\n".join(f"| {' | '.join(each[index] for index in kept)} |" for each in whole)
