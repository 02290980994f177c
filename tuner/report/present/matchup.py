"""Which two timings of a comparison are set against each other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tuner.report.comparison import (
    BASELINES,
    RIVALS,
    Comparison,
    Entry,
    Role,
    Timing,
    Verdict,
    noise,
    verdict,
)

MEASURED = "measured"
# A kernel that failed verification wins nothing, however fast it ran.
_MAY_COMPETE = (MEASURED, "predicted")


@dataclass(frozen=True)
class Matchup:
    ours: Timing
    theirs: Timing
    rival: Role
    another_run: bool  # on either side
    stand_in: bool  # the rival ran something else

    @property
    def speedup(self) -> float:
        return self.theirs.median_us / self.ours.median_us

    @property
    def noise(self) -> float:
        return noise(self.ours, self.theirs)

    @property
    def verdict(self) -> Verdict:
        return verdict(self.ours, self.theirs)


def against(comparison: Comparison, rival: Role, *, burst: bool = False) -> Matchup | None:
    if comparison.status not in _MAY_COMPETE:
        return None
    ours = comparison.entries.get(Role.TUNER_BESIDE_RIVALS if rival in RIVALS else Role.TUNER)
    return _matchup(ours, comparison.entries.get(rival), rival, burst)


def against_best(comparison: Comparison, *, burst: bool = False) -> Matchup | None:
    """The matchup with the fastest baseline, which may differ between burst and sustained times."""
    rival = best_baseline(comparison, burst=burst)
    return None if rival is None else against(comparison, rival, burst=burst)


def best_baseline(comparison: Comparison, *, burst: bool = False) -> Role | None:
    """The fastest baseline. A stand-in counts only where no library ran the workload itself.

    Rivals have turns of their own, so they rank among the libraries by their ratios to our time in those.
    """
    entries = comparison.entries
    timings = {role: _timing(entries.get(role), burst) for role in BASELINES}
    ranks = {role: (bool(entries[role].stand_in), each.median_us) for role, each in timings.items() if each}
    if Role.TUNER_BESIDE_RIVALS in entries and (ours := _timing(entries[Role.TUNER], burst)):
        raced = (_matchup(entries[Role.TUNER_BESIDE_RIVALS], entries.get(r), r, burst) for r in RIVALS)
        ranks |= {each.rival: (False, each.speedup * ours.median_us) for each in raced if each}
    return min(ranks, key=ranks.__getitem__, default=None)


def timed_rivals(comparisons: Iterable[Comparison]) -> list[Role]:
    timed = {role for each in comparisons for role, entry in each.entries.items() if entry.burst}
    return [role for role in RIVALS if role in timed]


def against_today(comparison: Comparison) -> Matchup | None:
    """Ours against cuBLASLt's default and the kernels that would complete its work, under one condition."""
    entries = comparison.entries
    matchup = _like_for_like(entries[Role.TUNER], entries, Role.CUBLASLT_DEFAULT)
    if matchup is None or comparison.status != MEASURED:
        return None
    allowance_us, theirs = entries[Role.CUBLASLT_DEFAULT].allowance_us, matchup.theirs
    if not allowance_us:  # then nothing turns a stand-in into the workload, but a chain's two calls are it
        return None if matchup.stand_in and not comparison.gemm.chain else matchup
    scale = 1 + allowance_us / theirs.median_us
    median_us, low_us, high_us = (scale * each for each in (theirs.median_us, theirs.low_us, theirs.high_us))
    return replace(matchup, theirs=Timing(median_us, low_us, high_us, theirs.samples))


def control(comparison: Comparison) -> Matchup | None:
    """cuBLASLt's default against itself. It tests the timer, so our record's status does not matter."""
    return _like_for_like(comparison.entries.get(Role.CONTROL), comparison.entries, Role.CUBLASLT_DEFAULT)


def served_pdl(comparison: Comparison) -> str | None:
    """Whether dependent launch is `on` or `off` as served; None for a kernel that has none."""
    if Role.TUNER_PDL_OFF in comparison.entries:
        return "on"
    return "off" if Role.TUNER_PDL_ON in comparison.entries else None


def with_both_launches(comparison: Comparison) -> dict[Role, Entry]:
    """The entries, with the served one also under the dependent-launch role that it plays."""
    entries = dict(comparison.entries)
    if served := served_pdl(comparison):
        entries.setdefault(Role.TUNER_PDL_ON if served == "on" else Role.TUNER_PDL_OFF, entries[Role.TUNER])
    return entries


def dependent_launch(comparison: Comparison) -> Matchup | None:
    """Our kernel with dependent launch, against itself without."""
    entries = with_both_launches(comparison)
    return _like_for_like(entries.get(Role.TUNER_PDL_ON), entries, Role.TUNER_PDL_OFF)


def has_sustained(comparison: Comparison) -> bool:
    return any(entry.sustained for entry in comparison.entries.values())


def has_isolated(comparison: Comparison) -> bool:
    return any(entry.isolated for entry in comparison.entries.values())


def back_to_back(comparison: Comparison) -> Matchup | None:
    """The matchup with the fastest baseline back to back, if the verdict is on isolated calls."""
    return against_best(comparison.back_to_back) if has_isolated(comparison) else None


def _like_for_like(ours: Entry | None, entries: Mapping[Role, Entry], rival: Role) -> Matchup | None:
    theirs = entries.get(rival)
    is_alike = ours and theirs and _kinds(ours) == _kinds(theirs)
    return _matchup(ours, theirs, rival, burst=not is_alike)


def _kinds(entry: Entry) -> tuple[bool, bool]:
    return entry.sustained is None, entry.isolated is None


def _matchup(ours: Entry | None, theirs: Entry | None, rival: Role, burst: bool) -> Matchup | None:
    our_timing, their_timing = _timing(ours, burst), _timing(theirs, burst)
    if not (ours and theirs and our_timing and their_timing):
        return None
    another_run = ours.another_run or theirs.another_run
    return Matchup(our_timing, their_timing, rival, another_run, stand_in=bool(theirs.stand_in))


def _timing(entry: Entry | None, burst: bool) -> Timing | None:
    if entry is None:
        return None
    return entry.burst if burst else entry.timing
