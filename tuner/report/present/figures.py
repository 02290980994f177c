"""The report's arithmetic, for each shape and over the list."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.floor import floor_us
from tuner.report.comparison import BASELINES, RIVALS, Comparison, Entry, Role, Timing, Verdict, calls_of
from tuner.report.present.gain import Phase, phases, terms
from tuner.report.present.matchup import (
    MEASURED,
    Matchup,
    against,
    against_best,
    back_to_back,
    best_baseline,
    control,
    dependent_launch,
    has_isolated,
    has_sustained,
    served_pdl,
    timed_rivals,
    with_both_launches,
)
from tuner.report.present.over_m import Step, steps
from tuner.workload import COLUMNS, late_columns_last

BEST = "best"
OWN_RIVALS = (Role.TUNER_PLAIN, Role.TUNER_ORDINARY)
_WITH_COLUMNS = [role for role in Role if role not in (Role.TUNER_BESIDE_RIVALS, *RIVALS)]


@dataclass(frozen=True)
class Score:
    """How a set of matchups went."""

    speedup: float | None  # the geometric mean; None without shapes
    shapes: int
    wins: int
    ties: int
    losses: int
    another_run: int  # the shapes in which a time is another run's


@dataclass(frozen=True)
class Worst:
    shape: str
    speedup: float
    baseline: Role
    another_run: bool


@dataclass(frozen=True)
class Summary:
    """The figures over a whole list. Stand-ins count only in the fields that are named for them."""

    shapes: int
    over: dict[str, Score]  # by each baseline's role, and `BEST`
    burst_over: dict[str, Score]  # the same shapes, by their back-to-back burst figures alone
    sustained_shapes: int  # without any, `back_to_back_over` and `burst_over` are equal
    worst: Worst | None
    saving_us: float | None  # against the best baseline, with each shape called `count` times
    saving_share: float | None  # of that baseline's total
    dependent_launch: Score  # on over off
    controls: int
    controls_tied: int
    left_out: dict[str, int]  # the shapes in no mean over a baseline, by cause
    over_stand_ins: dict[str, Score]  # `BEST` has the shapes that no library ran as they are
    burst_over_stand_ins: dict[str, Score]
    worst_over_stand_ins: Worst | None
    over_plain: Score  # over our own kernels without the prologue and the epilogue
    worst_over_plain: Worst | None
    over_ordinary: Score  # over our own kernels without batch invariance
    worst_over_ordinary: Worst | None
    switches: int  # between two records, with both sides timed
    worst_step: Step | None
    isolated_shapes: int  # without any, `over` and `back_to_back_over` are equal
    back_to_back_over: dict[str, Score]
    back_to_back_over_stand_ins: dict[str, Score]
    phases: dict[str, Phase]  # the headline: what is saved over cuBLASLt's default, in decode and in prefill
    unlisted_share: float  # of the work, which the list's reader could not turn into shapes


def left_out_because(comparison: Comparison) -> str | None:
    if comparison.status != MEASURED:
        return comparison.status
    if comparison.entries[Role.TUNER].timing is None:
        return "not timed"
    return "no baseline" if best_baseline(comparison) is None else None


def counted(comparisons: Iterable[Comparison]) -> list[tuple[Comparison, Matchup]]:
    """The shapes that count, each with its matchup against the best baseline."""
    return [(c, matchup) for c in comparisons if c.status == MEASURED and (matchup := against_best(c))]


def summarize(comparisons: Sequence[Comparison], unlisted_share: float = 0.0) -> Summary:
    measured = [comparison for comparison in comparisons if comparison.status == MEASURED]
    every, in_a_row = counted(comparisons), [comparison.back_to_back for comparison in measured]
    matchups = [(c, matchup) for c, matchup in every if not matchup.stand_in]
    plain, ordinary = (
        [(c, matchup) for c in measured if (matchup := against(c, role))] for role in OWN_RIVALS
    )
    found = steps(comparisons)
    our_us = sum(calls_of(c) * matchup.ours.median_us for c, matchup in matchups)
    their_us = sum(calls_of(c) * matchup.theirs.median_us for c, matchup in matchups)
    controls = _score(map(control, comparisons))
    return Summary(
        shapes=len(comparisons),
        over=_scores(measured, burst=False),
        burst_over=_scores(measured, burst=True),
        sustained_shapes=sum(has_sustained(comparison) for comparison, _ in every),
        worst=_worst(matchups),
        saving_us=their_us - our_us if their_us else None,
        saving_share=1 - our_us / their_us if their_us else None,
        dependent_launch=_score(map(dependent_launch, measured)),
        controls=controls.shapes,
        controls_tied=controls.ties,
        left_out=dict(Counter(cause for c in comparisons if (cause := left_out_because(c)) is not None)),
        over_stand_ins=_scores(measured, burst=False, stand_in=True),
        burst_over_stand_ins=_scores(measured, burst=True, stand_in=True),
        worst_over_stand_ins=_worst([(c, matchup) for c, matchup in every if matchup.stand_in]),
        over_plain=_score(matchup for _, matchup in plain),
        worst_over_plain=_worst(plain),
        over_ordinary=_score(matchup for _, matchup in ordinary),
        worst_over_ordinary=_worst(ordinary),
        switches=len(found),
        worst_step=max(found, key=lambda step: max(step.ratio, 1 / step.ratio), default=None),
        isolated_shapes=sum(has_isolated(comparison) for comparison, _ in every),
        back_to_back_over=_scores(in_a_row, burst=False),
        back_to_back_over_stand_ins=_scores(in_a_row, burst=False, stand_in=True),
        phases=phases(terms(comparisons), unlisted_share),
        unlisted_share=unlisted_share,
    )


def shape_figures(comparison: Comparison) -> dict[str, Any]:
    """One row of the CSV, with None where there is no figure. New columns go at the end."""
    entries = with_both_launches(comparison)
    launch, check = dependent_launch(comparison), control(comparison)
    row = {
        **comparison.gemm.columns(),
        "card": comparison.gpu.name,
        "status": comparison.status,
        "left_out": left_out_because(comparison),
        "schedule": entries[Role.TUNER].name or None,
        **_rates(comparison),
        **_outcome(comparison),
        "served_pdl": served_pdl(comparison),
        "pdl_speedup": launch and launch.speedup,
        "control_verdict": check and check.verdict.value,
    }
    for role in _WITH_COLUMNS:
        if role not in OWN_RIVALS:
            row |= _entry_figures(role, entries.get(role))
    del row["batch_invariant"]  # it is newer than the columns of stand-ins
    newest = {name: row.pop(name) for name in COLUMNS[COLUMNS.index("b_parts") :]}
    newest |= _condition_figures(comparison)
    return late_columns_last(row) | _last_figures(comparison) | newest


def rival_figures(comparison: Comparison) -> dict[str, Any]:
    """The speed-up over each of the row's own rivals, which has no column in the CSV."""
    matchups = {role: against(comparison, role) for role in RIVALS if role in comparison.entries}
    return {f"speedup_{role}": matchup and matchup.speedup for role, matchup in matchups.items()}


def _condition_figures(comparison: Comparison) -> dict[str, Any]:
    """The columns that tell isolated calls from those back to back."""
    matchup, entries = back_to_back(comparison), with_both_launches(comparison)
    figures = {
        "back_to_back_best_baseline": matchup and matchup.rival.value,
        "back_to_back_speedup": matchup and matchup.speedup,
        "back_to_back_verdict": matchup and matchup.verdict.value,
    }
    isolated = {role: entries.get(role, Entry()).isolated for role in _WITH_COLUMNS}
    return figures | {f"{role}_isolated_us": each and each.median_us for role, each in isolated.items()}


def _last_figures(comparison: Comparison) -> dict[str, Any]:
    """The columns of stand-ins, of our own rivals, and of reports over M."""
    stand_ins = {role: entry.stand_in or None for role, entry in comparison.entries.items()}
    rival = best_baseline(comparison)
    return {
        "stand_in": rival and stand_ins[rival],
        **{f"{role}_stand_in": stand_ins.get(role) for role in BASELINES},
        **_own_rival_figures(comparison, Role.TUNER_PLAIN),
        "batch_invariant": comparison.gemm.batch_invariant,
        "record_m": comparison.record_m,
        **_own_rival_figures(comparison, Role.TUNER_ORDINARY),
    }


def _own_rival_figures(comparison: Comparison, role: Role) -> dict[str, Any]:
    matchup = against(comparison, role)
    return {f"speedup_{role}": matchup and matchup.speedup} | _entry_figures(
        role, comparison.entries.get(role)
    )


def _rates(comparison: Comparison) -> dict[str, float | None]:
    gemm, timing = comparison.gemm, comparison.entries[Role.TUNER].timing
    if timing is None:
        return dict.fromkeys(("tflops", "gb_per_s", "floor_share"))
    return {
        "tflops": gemm.flops / timing.median_us / 1e6,
        "gb_per_s": gemm.bytes_moved / timing.median_us / 1e3,
        "floor_share": floor_us(gemm, comparison.gpu) / timing.median_us,
    }


def _outcome(comparison: Comparison) -> dict[str, Any]:
    rival, best = best_baseline(comparison), against_best(comparison)
    burst = against_best(comparison, burst=True) if has_sustained(comparison) else None
    each = {role: against(comparison, role) for role in BASELINES}
    return {
        "best_baseline": rival and rival.value,
        "best_baseline_name": rival
        and (comparison.entries[rival].isolated_name or comparison.entries[rival].name),
        "speedup": best and best.speedup,
        "noise": best and best.noise,
        "verdict": best and best.verdict.value,
        "another_run": best and best.another_run,
        "burst_best_baseline": burst and burst.rival.value,
        "burst_speedup": burst and burst.speedup,
        "burst_verdict": burst and burst.verdict.value,
        **{f"speedup_{role}": matchup and matchup.speedup for role, matchup in each.items()},
    }


def _entry_figures(role: Role, entry: Entry | None) -> dict[str, Any]:
    entry = entry or Entry()
    figures: dict[str, Any] = {}
    for prefix, timing in (("", entry.timing), ("burst_", entry.burst), ("sustained_", entry.sustained)):
        figures |= {f"{prefix}us": timing and timing.median_us, f"{prefix}spread": known_spread(timing)}
    figures |= {
        "name": entry.name or None,
        "absent": entry.absent or None,
        "another_run": entry.timing and entry.another_run,
        "remarks": " | ".join(entry.remarks) or None,
    }
    return {f"{role}_{name}": value for name, value in figures.items()}


def known_spread(timing: Timing | None) -> float | None:
    """The spread, or None for a lone sample, which is not the same as a spread of 0."""
    return timing.spread if timing and timing.samples > 1 else None


def _scores(measured: Sequence[Comparison], *, burst: bool, stand_in: bool = False) -> dict[str, Score]:
    by_rival = {
        BEST: [against_best(c, burst=burst) for c in measured],
        **{
            role.value: [against(c, role, burst=burst) for c in measured]
            for role in (*BASELINES, *timed_rivals(measured))
        },
    }
    return {
        rival: _score(matchup for matchup in matchups if matchup and matchup.stand_in == stand_in)
        for rival, matchups in by_rival.items()
    }


def _score(matchups: Iterable[Matchup | None]) -> Score:
    held = [matchup for matchup in matchups if matchup]
    verdicts = Counter(matchup.verdict for matchup in held)
    return Score(
        speedup=statistics.geometric_mean(matchup.speedup for matchup in held) if held else None,
        shapes=len(held),
        wins=verdicts[Verdict.WIN],
        ties=verdicts[Verdict.TIE],
        losses=verdicts[Verdict.LOSS],
        another_run=sum(matchup.another_run for matchup in held),
    )


def _worst(matchups: Sequence[tuple[Comparison, Matchup]]) -> Worst | None:
    if not matchups:
        return None
    comparison, matchup = min(matchups, key=lambda pair: pair[1].speedup)
    return Worst(str(comparison.gemm), matchup.speedup, matchup.rival, matchup.another_run)
