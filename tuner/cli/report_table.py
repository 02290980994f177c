"""A report in the terminal."""

from collections.abc import Iterable, Sequence

from tuner.cli.output import SHAPE_HEADINGS, print_table, shape_cells
from tuner.report.comparison import BASELINES, Comparison, Entry, Role
from tuner.report.present import headline, wording
from tuner.report.present.figures import Summary, shape_figures, summarize
from tuner.report.present.matchup import (
    MEASURED,
    Matchup,
    against,
    against_best,
    back_to_back,
    has_sustained,
    timed_rivals,
)
from tuner.report.present.wording import Mean, plain, ratio, ratio_of

_SHORT_NAMES: dict[str, str] = {**wording.NAMES, Role.CUBLASLT_DEFAULT: "Lt", Role.CUBLASLT_TUNED: "Lt tuned"}
_TEXT_HEADINGS = (
    *SHAPE_HEADINGS,
    "GPU",
    "best",
    "verdict",
    "back to back",
    "burst",
    "notes",
    "speed-up over",
)


def print_report(comparisons: Sequence[Comparison], summary: Summary | None = None) -> None:
    if not comparisons:
        print("There are no shapes to report.")
        return
    summary = summary or summarize(comparisons)
    baselines = [role for role in BASELINES if any(role in c.entries for c in comparisons)]
    several_gpus = len({comparison.gpu.name for comparison in comparisons}) > 1
    notes = wording.notes(comparisons)
    numbered = zip(comparisons, wording.note_numbers(comparisons, notes), strict=True)
    rivals = timed_rivals(comparisons)
    columns = [*baselines, *[Role.TUNER_BESIDE_RIVALS] * bool(rivals), *rivals]
    _print_rows([_shape_row(comparison, columns, several_gpus, own) for comparison, own in numbered])
    print("\nTimes are in µs. Lt is cuBLASLt's default, and Lt tuned the best of its candidates.")
    if any(Role.TUNER_PLAIN in comparison.entries for comparison in comparisons):
        print("Plain is our own kernel without the prologue and the epilogue. It is no baseline.")
    if any(Role.TUNER_ORDINARY in comparison.entries for comparison in comparisons):
        print("Ordinary is our own kernel without batch invariance. It is no baseline.")
    if any(comparison.record_m is not None for comparison in comparisons):
        print("Record is the M of the record that served.")
    for meaning in wording.mark_meanings(comparisons):
        print(meaning)
    _print_lines(headline.lines(summary, comparisons))
    print()
    if means := wording.means(summary, baselines):
        _print_rows([_mean_row(mean, summary) for mean in means])
    else:
        print("No measured shape has a baseline, so there is no verdict.")
    _print_lines(f"{label}: {text}" for label, text in wording.findings(summary))
    _print_lines(f"{number}. {note.text}" for number, note in enumerate(notes, 1))
    _print_lines(f"{label}: {text}" for label, text in wording.setting(comparisons))


def _shape_row(
    comparison: Comparison, columns: Sequence[Role], with_gpu: bool, notes: Sequence[int]
) -> dict[str, str]:
    figures = shape_figures(comparison)
    ours, best = comparison.entries[Role.TUNER], against_best(comparison)
    burst = against_best(comparison, burst=True) if has_sustained(comparison) else None
    rates = {"TFLOP/s": ("tflops", ".1f"), "GB/s": ("gb_per_s", ".0f"), "floor": ("floor_share", ".0%")}
    return {
        **dict(zip(SHAPE_HEADINGS, shape_cells(comparison.gemm), strict=True)),
        "GPU": comparison.gpu.name if with_gpu else "",
        "record": wording.served_by(comparison),
        "tuner": _time(ours),
        "spread": wording.spread(ours.timing),
        **{title: format(figures[key], form) if ours.timing else "-" for title, (key, form) in rates.items()},
        **{_SHORT_NAMES[role]: _time(comparison.entries.get(role)) for role in columns},
        **_own_rival(comparison, Role.TUNER_PLAIN, "plain"),
        **_own_rival(comparison, Role.TUNER_ORDINARY, "ordinary"),
        "best": _SHORT_NAMES.get(figures["best_baseline"], "-"),
        "verdict": _outcome(best, comparison.status),
        "back to back": _back_to_back(comparison),
        "burst": _outcome(burst, comparison.status) if burst else "",
        "notes": ",".join(map(str, notes)),
    }


def _back_to_back(comparison: Comparison) -> str:
    if (matchup := back_to_back(comparison)) is None:
        return ""
    times = (wording.microseconds(each.median_us) for each in (matchup.ours, matchup.theirs))
    return f"{_outcome(matchup, comparison.status)} ({' vs '.join(times)})"


def _own_rival(comparison: Comparison, role: Role, name: str) -> dict[str, str]:
    entry = comparison.entries.get(role)
    return {
        name: _time(entry) if entry else "",
        f"of {name}": ratio_of(against(comparison, role)) if entry else "",
    }


def _time(entry: Entry | None) -> str:
    if entry is None or entry.timing is None:
        return "absent" if entry and entry.absent else "-"
    return wording.mark(entry.another_run, entry.stand_in) + wording.microseconds(entry.timing.median_us)


def _outcome(matchup: Matchup | None, status: str) -> str:
    if matchup is None:
        return "-" if status == MEASURED else status
    return f"{ratio_of(matchup)} {matchup.verdict if status == MEASURED else status}"


def _mean_row(mean: Mean, summary: Summary) -> dict[str, str]:
    score, in_a_row, burst = mean.score, mean.back_to_back, mean.burst
    return {
        "speed-up over": mean.name,
        "geometric mean": ratio(score.speedup, score.another_run),
        "back to back": ratio(in_a_row.speedup, in_a_row.another_run) if summary.isolated_shapes else "",
        "burst only": ratio(burst.speedup, burst.another_run) if summary.sustained_shapes else "",
        "shapes": str(score.shapes),
        "won": str(score.wins),
        "tied": str(score.ties),
        "lost": str(score.losses),
    }


def _print_rows(rows: Sequence[dict[str, str]]) -> None:
    """Prints a table without its empty columns, and with its figures lined up on the right."""
    columns = []
    for heading in rows[0]:
        column = [heading, *(plain(row[heading]) for row in rows)]
        if any(column[1:]):
            width = 0 if heading in _TEXT_HEADINGS else max(map(len, column))
            columns.append([cell.rjust(width) for cell in column])
    headings, *cells = zip(*columns, strict=True)
    print_table(headings, cells)


def _print_lines(lines: Iterable[str]) -> None:
    if text := "\n".join(map(plain, lines)):
        print(f"\n{text}")
