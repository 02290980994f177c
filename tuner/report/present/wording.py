"""The words that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tuner.report.comparison import BASELINES, RIVALS, SAFE_M, Comparison, Entry, Role, Timing, Verdict
from tuner.report.present.figures import BEST, Score, Summary, Worst, known_spread
from tuner.report.present.headline import duration
from tuner.report.present.matchup import MEASURED, Matchup, control, timed_rivals
from tuner.report.present.over_m import Step

NAMES: dict[str, str] = {
    Role.TUNER: "tuner",
    Role.TUNER_PDL_ON: "tuner with dependent launch",
    Role.TUNER_PDL_OFF: "tuner without dependent launch",
    Role.CUBLASLT_DEFAULT: "cuBLASLt default",
    Role.CUBLASLT_TUNED: "cuBLASLt tuned",
    Role.CUTLASS: "CUTLASS",
    Role.CONTROL: "control",
    Role.TUNER_PLAIN: "tuner's plain product",
    Role.TUNER_ORDINARY: "tuner's ordinary kernel",
    Role.TUNER_BESIDE_RIVALS: "tuner beside rivals",
    **{role.value: name for role, name in RIVALS.items()},
    BEST: "the best baseline",
}
MARK = "†"
MARK_MEANING = f"{MARK} Uses another run's time, which was not interleaved and has no spread."
STAND_IN_MARK = "‡"
STAND_IN_MEANING = (
    f"{STAND_IN_MARK} A stand-in: the library ran other work, which a note names. It has means of its own."
)
ISOLATED_MEANING = (
    "Times and verdicts are for isolated calls, each between two ordinary kernels as in a model, "
    "wherever a back-to-back figure stands beside them."
)
RIVALS_MEANING = (
    "Rivals run through PyTorch, in a process and turns of their own. Each speed-up over one is its time "
    "over that of tuner beside rivals."
)
_MOST_VALUES = 4
_CUBLASLT = (Role.CUBLASLT_DEFAULT, Role.CUBLASLT_TUNED)


@dataclass(frozen=True)
class Note:
    text: str
    shapes: list[str]


@dataclass(frozen=True)
class Mean:
    """A row of the table of means."""

    rival: str
    score: Score
    back_to_back: Score
    burst: Score
    stand_in: bool

    @property
    def name(self) -> str:
        if not self.stand_in:
            return NAMES[self.rival]
        return ("the best stand-in" if self.rival == BEST else NAMES[self.rival]) + STAND_IN_MARK


def plain(text: object) -> str:
    """One line, with anything that could steer a terminal or reorder text spelt out."""
    if (line := " ".join(str(text).split())).isprintable():
        return line
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def shape_count(number: int) -> str:
    return f"{number:,} shape{'' if number == 1 else 's'}"


def some_of(shapes: Sequence[str], total: int, most: int = 6) -> str:
    if len(shapes) == total > 1:
        return "every shape"
    rest = len(shapes) - most
    return ", ".join(shapes[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def mark(another_run: object, stand_in: object = False) -> str:
    return (MARK if another_run else "") + (STAND_IN_MARK if stand_in else "")


def ratio(speedup: float | None, another_run: object = False, stand_in: object = False) -> str:
    return "-" if speedup is None else f"{speedup:.3f}×{mark(another_run, stand_in)}"


def ratio_of(matchup: Matchup | None) -> str:
    return "-" if matchup is None else ratio(matchup.speedup, matchup.another_run, matchup.stand_in)


def microseconds(time_us: float) -> str:
    return f"{time_us:.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f}"


def spread(timing: Timing | None) -> str:
    share = known_spread(timing)
    return "" if share is None else f"{share:.1%}"


def served_by(comparison: Comparison) -> str:
    return {None: "", SAFE_M: "safe"}.get(comparison.record_m, str(comparison.record_m))


def layer_name(comparison: Comparison) -> tuple[str, str]:
    """N×K, and the workload's other columns."""
    gemm = comparison.gemm
    return f"{gemm.n}×{gemm.k}", str(gemm).partition(" ")[2].replace("epilogue=", "")


def tally(score: Score) -> str:
    return f"{score.wins} won, {score.ties} tied, {score.losses} lost"


def mark_meanings(comparisons: Sequence[Comparison]) -> list[str]:
    """The explanations of these figures' conditions and marks."""
    timed = [entry for comparison in comparisons for entry in comparison.entries.values() if entry.timing]
    used = {
        ISOLATED_MEANING: any(entry.isolated for entry in timed),
        MARK_MEANING: any(entry.another_run for entry in timed),
        STAND_IN_MEANING: any(entry.stand_in for entry in timed),
        RIVALS_MEANING: bool(timed_rivals(comparisons)),
    }
    return [meaning for meaning, is_used in used.items() if is_used]


def means(summary: Summary, baselines: Sequence[Role]) -> list[Mean]:
    """The rows of the table of means: like for like first, and then the stand-ins."""
    rivals = BEST, *baselines, *(role for role in RIVALS if role in summary.over)
    like = summary.over, summary.back_to_back_over, summary.burst_over
    other = summary.over_stand_ins, summary.back_to_back_over_stand_ins, summary.burst_over_stand_ins
    alike, unlike = (
        [Mean(rival, over[rival], in_a_row[rival], burst[rival], stand_in) for rival in rivals]
        for (over, in_a_row, burst), stand_in in ((like, False), (other, True))
    )
    unlike = [mean for mean in unlike if mean.score.shapes]
    return alike + unlike if summary.over[BEST].shapes else unlike


def findings(summary: Summary) -> Iterator[tuple[str, str]]:
    """All of the summary but the means over baselines, as labels and texts."""
    if worst := summary.worst:
        yield "Worst shape", _worst(worst)
    if worst := summary.worst_over_stand_ins:
        yield "Worst against a stand-in", _worst(worst, stand_in=True)
    if worst := summary.worst_over_plain:
        yield "Cost of fusing", _cost(summary.over_plain, "our plain products", worst)
    if worst := summary.worst_over_ordinary:
        yield "Cost of batch invariance", _cost(summary.over_ordinary, "our ordinary kernels", worst)
    if summary.worst_step:
        yield "Worst step across a switch", _step(summary.worst_step, summary.switches)
    if summary.saving_us is not None:
        saving = f"{duration(summary.saving_us)}{mark(summary.over[BEST].another_run)}"
        share = f"{summary.saving_share:.1%} of their time"
        yield "Saving over the best baselines", f"{saving}, or {share}, with each row weighted by its count"
    if (launch := summary.dependent_launch).shapes:
        gain = ratio(launch.speedup, launch.another_run)
        yield "Dependent launch", f"on is {gain} as fast as off, over {shape_count(launch.shapes)}"
    if summary.controls:
        tied = f"{summary.controls_tied} of {shape_count(summary.controls)}"
        yield "Control", f"cuBLASLt's default tied with itself on {tied}"
    if summary.left_out:
        causes = ", ".join(f"{number} {cause}" for cause, number in summary.left_out.items())
        yield "Left out", f"{sum(summary.left_out.values())} of {shape_count(summary.shapes)}: {causes}"


def _cost(score: Score, rivals: str, worst: Worst) -> str:
    least = f"the worst is {worst.shape}, at {ratio(worst.speedup)}"
    return f"{ratio(score.speedup)} as fast as {rivals}, over {shape_count(score.shapes)}; {least}"


def _step(step: Step, switches: int) -> str:
    times = f"{microseconds(step.before_us)} to {microseconds(step.after_us)} µs in bursts"
    theirs = f", where the best baseline's is {ratio(step.baseline_ratio)}" if step.baseline_ratio else ""
    return f"{ratio(step.ratio)} from {step.shape} to one more row ({times}){theirs}; of {switches} timed"


def _worst(worst: Worst, stand_in: bool = False) -> str:
    speedup = ratio(worst.speedup, worst.another_run, stand_in)
    return f"{worst.shape}, at {speedup} over {NAMES[worst.baseline]}"


def notes(comparisons: Iterable[Comparison]) -> list[Note]:
    """Each reason and remark once, with the shapes that it is about."""
    shapes = defaultdict(list)
    for comparison in comparisons:
        for text in _notes_on(comparison):
            shapes[text].append(str(comparison.gemm))
    return [Note(text, named) for text, named in shapes.items()]


def note_numbers(comparisons: Iterable[Comparison], listed: Sequence[Note]) -> list[list[int]]:
    """The numbers of each shape's notes, counted from 1."""
    numbers = {note.text: number for number, note in enumerate(listed, 1)}
    return [sorted(numbers[text] for text in _notes_on(each)) for each in comparisons]


def _notes_on(comparison: Comparison) -> list[str]:
    texts = []
    if comparison.status != MEASURED:
        texts.append(f"Left out of every mean: our record's status is {comparison.status}")
    entries = comparison.entries
    said = {role: list(_entry_notes(role, entry, entries[Role.TUNER])) for role, entry in entries.items()}
    of_both = set(said.get(Role.CUBLASLT_DEFAULT, ())) & set(said.get(Role.CUBLASLT_TUNED, ()))
    for role, sayings in said.items():
        for saying in sayings:
            name = "cuBLASLt" if role in _CUBLASLT and saying in of_both else NAMES[role]
            texts.append(name + saying)
    if (check := control(comparison)) and check.verdict != Verdict.TIE:
        texts.append("The control did not tie with itself, so a narrow verdict is in doubt")
    return list(dict.fromkeys(texts))


def _entry_notes(role: Role, entry: Entry, ours: Entry) -> Iterator[str]:
    """What follows the contender's name."""
    run = " (another run)" if entry.another_run else ""
    if entry.absent:
        yield f"{run} is absent: {entry.absent}"
    if entry.stand_in and entry.timing and role in BASELINES:
        yield f"{run} is a stand-in{STAND_IN_MARK}: it ran the product {entry.stand_in}"
    yield from (f"{run}: {remark}" for remark in entry.remarks)
    if role in BASELINES and ours.sustained and entry.burst and not entry.sustained:
        yield f"{run} has no sustained figure, so its only time is set against our sustained one"
    if role in BASELINES and ours.isolated and entry.burst and not entry.isolated:
        yield f"{run} has no isolated figure, so its only time is set against our isolated one"


def setting(comparisons: Sequence[Comparison]) -> list[tuple[str, str]]:
    """GPU, conditions, clocks and power, as labels and texts."""
    shapes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for comparison in comparisons:
        gpu, shape = comparison.gpu, str(comparison.gemm)
        name = f"{gpu.name} ({gpu.arch}, {gpu.multiprocessors} multiprocessors)"
        for label, value in {"GPU": name, **comparison.conditions}.items():
            shapes[label][value].append(shape)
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
