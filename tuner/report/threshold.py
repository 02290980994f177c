"""Holds a report to a least speed-up, for users' own CI."""

from collections.abc import Sequence

from tuner.report.comparison import SUPERSEDED, WHILE_TUNING, Comparison, Role
from tuner.report.present.figures import counted
from tuner.report.present.matchup import best_baseline


def shortfalls(comparisons: Sequence[Comparison], ratio: float) -> list[str]:
    """Why the report does not show that every shape reaches `ratio`; nothing if it does."""
    if not comparisons:
        return ["there is no shape to hold to it"]
    found = [
        f"{each.gemm} is under it{', against a stand-in' if best.stand_in else ''}"
        for each, best in counted(comparisons)
        if best.speedup < ratio
    ]
    return found + [
        f"{each.gemm} cannot be held to it: {why}" for each in comparisons if (why := _obstacle(each))
    ]


def _obstacle(comparison: Comparison) -> str:
    if comparison.status != "measured":
        return f"its record is {comparison.status}"
    for remark in (SUPERSEDED, WHILE_TUNING):
        if remark in comparison.entries[Role.TUNER].remarks:
            return remark
    if (raced := comparison.entries.get(Role.TUNER_BESIDE_RIVALS)) and raced.absent:
        return f"it was not timed beside its rivals: {raced.absent}"
    return "" if best_baseline(comparison) else "no baseline ran"
