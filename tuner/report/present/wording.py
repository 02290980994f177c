"""The words that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tuner.report.comparison import BASELINES, Comparison, Entry, Role, Timing, Verdict
from tuner.report.present.figures import BEST, Score, Summary, known_spread
from tuner.report.present.matchup import MEASURED, control

NAMES: dict[str, str] = {
    Role.TUNER: "tuner",
    Role.TUNER_PDL_ON: "tuner with dependent launch",
    Role.TUNER_PDL_OFF: "tuner without dependent launch",
    Role.CUBLASLT_DEFAULT: "cuBLASLt default",
    Role.CUBLASLT_TUNED: "cuBLASLt tuned",
    Role.CUTLASS: "CUTLASS",
    Role.CONTROL: "control",
    BEST: "the best baseline",
}
MARK = "†"
MARK_MEANING = f"{MARK} Uses another run's time, which was not interleaved and has no spread."
_MOST_VALUES = 4


@dataclass(frozen=True)
class Note:
    text: str
    shapes: list[str]


def plain(text: object) -> str:
    """One line, with anything that could steer a terminal or reorder text spelt out."""
    line = " ".join(str(text).split())
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def shape_count(number: int) -> str:
    return f"{number:,} shape{'' if number == 1 else 's'}"


def some_of(shapes: Sequence[str], total: int, most: int = 3) -> str:
    if len(shapes) == total > 1:
        return "every shape"
    rest = len(shapes) - most
    return ", ".join(shapes[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def mark(another_run: object) -> str:
    return MARK if another_run else ""


def ratio(speedup: float | None, another_run: object = False) -> str:
    return "-" if speedup is None else f"{speedup:.3f}×{mark(another_run)}"


def microseconds(time_us: float) -> str:
    return f"{time_us:.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f}"


def spread(timing: Timing | None) -> str:
    share = known_spread(timing)
    return "" if share is None else f"{share:.1%}"


def tally(score: Score) -> str:
    return f"{score.wins} won, {score.ties} tied, {score.losses} lost"


def uses_another_run(comparisons: Iterable[Comparison]) -> bool:
    return any(e.another_run and e.timing for c in comparisons for e in c.entries.values())


def findings(summary: Summary) -> Iterator[tuple[str, str]]:
    """All of the summary but the means over baselines, as labels and texts."""
    if worst := summary.worst:
        speedup = ratio(worst.speedup, worst.another_run)
        yield "Worst shape", f"{worst.shape}, at {speedup} over {NAMES[worst.baseline]}"
    if summary.saving_us is not None:
        saving = f"{summary.saving_us:,.1f} µs{mark(summary.over[BEST].another_run)}"
        share = f"{summary.saving_share:.1%} of the best baselines' time"
        yield "Saving", f"{saving}, or {share}, with each shape weighted by its count"
    if (launch := summary.dependent_launch).shapes:
        gain = ratio(launch.speedup, launch.another_run)
        yield "Dependent launch", f"on is {gain} as fast as off, over {shape_count(launch.shapes)}"
    if summary.controls:
        tied = f"{summary.controls_tied} of {shape_count(summary.controls)}"
        yield "Control", f"cuBLASLt's default tied with itself on {tied}"
    if summary.left_out:
        causes = ", ".join(f"{number} {cause}" for cause, number in summary.left_out.items())
        yield "Left out", f"{sum(summary.left_out.values())} of {shape_count(summary.shapes)}: {causes}"


def notes(comparisons: Iterable[Comparison]) -> list[Note]:
    """Each reason and remark once, with the shapes that it is about."""
    shapes = defaultdict(list)
    for comparison in comparisons:
        for text in notes_on(comparison):
            shapes[text].append(str(comparison.gemm))
    return [Note(text, named) for text, named in shapes.items()]


def notes_on(comparison: Comparison) -> list[str]:
    texts = []
    if comparison.status != MEASURED:
        texts.append(f"Left out of every mean: our record's status is {comparison.status}")
    for role, entry in comparison.entries.items():
        texts.extend(_entry_notes(role, entry, comparison.entries[Role.TUNER]))
    if (check := control(comparison)) and check.verdict != Verdict.TIE:
        texts.append("The control did not tie with itself, so a narrow verdict is in doubt")
    return list(dict.fromkeys(texts))


def _entry_notes(role: Role, entry: Entry, ours: Entry) -> Iterator[str]:
    name = NAMES[role] + (" (another run)" if entry.another_run else "")
    if entry.absent:
        yield f"{name} is absent: {entry.absent}"
    yield from (f"{name}: {remark}" for remark in entry.remarks)
    if role in BASELINES and ours.sustained and entry.burst and not entry.sustained:
        yield f"{name} has no sustained figure, so its only time is set against our sustained one"


def setting(comparisons: Sequence[Comparison]) -> list[tuple[str, str]]:
    """Card, conditions, clocks and power, as labels and texts."""
    shapes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for comparison in comparisons:
        gpu = comparison.gpu
        card = f"{gpu.name} ({gpu.arch}, {gpu.multiprocessors} multiprocessors)"
        for label, value in {"card": card, **comparison.conditions}.items():
            shapes[label][value].append(str(comparison.gemm))
    stated = [(label, _values(by_value, len(comparisons))) for label, by_value in shapes.items()]
    return [*stated, *_observed(comparisons)]


def _values(shapes: dict[str, list[str]], total: int) -> str:
    if len(shapes) > _MOST_VALUES:
        return f"{len(shapes)} values, from {min(shapes)} to {max(shapes)}"
    return "; ".join(
        value
        if len(named) == total
        else f"{value} ({named[0] if len(named) == 1 else shape_count(len(named))})"
        for value, named in shapes.items()
    )


def _observed(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, str]]:
    entries = [entry for comparison in comparisons for entry in comparison.entries.values()]
    for regime in ("burst", "sustained"):
        timings = [timing for entry in entries if (timing := getattr(entry, regime))]
        clock = _range([timing.clock_mhz for timing in timings], "MHz")
        power = _range([timing.power_w for timing in timings], "W")
        if clock or power:
            yield f"{regime} clock", ", at ".join(filter(None, (clock, power)))


def _range(readings: Sequence[int | None], unit: str) -> str:
    known = [reading for reading in readings if reading is not None]
    if not known:
        return ""
    return f"{min(known)} {unit}" if min(known) == max(known) else f"{min(known)} to {max(known)} {unit}"
