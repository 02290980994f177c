"""Adds a workload's rivals to its comparison."""

import importlib.machinery
import importlib.util
import re
import sys
from dataclasses import replace
from pathlib import Path

from tuner.errors import InputError
from tuner.measure.benchmark import Samples
from tuner.report.comparison import RIVALS, Comparison, Entry, Role, Timing, Timings
from tuner.report.rivals.lineup import OURS, packages_of, refusal, rival_in, rivals_of
from tuner.report.rivals.racer import Racer
from tuner.report.rivals.result import WRONG, Result
from tuner.workload import Gemm


def _check_packages(folder: Path) -> None:
    """Raises InputError unless this Python can import rivals from the folder."""
    if not any(_is_in(folder, name) for name in ("torch", "vllm", "humming")):
        raise InputError(f"{folder} holds neither PyTorch, vLLM nor Humming; give a site-packages folder")
    ours, theirs = "python{}.{}".format(*sys.version_info), folder.resolve().parent.name
    if re.fullmatch(r"python\d+\.\d+", theirs) and theirs != ours:
        raise InputError(f"{folder} is for {theirs}, and this is {ours}; run the report with {theirs}")


def _is_in(folder: Path | None, package: str) -> bool:
    return bool(folder and importlib.machinery.PathFinder.find_spec(package, [str(folder)]))


class Rivals:
    """It starts no process unless a workload has a rival that is installed."""

    def __init__(self, db: Path, packages: Path | None = None) -> None:
        if packages:
            _check_packages(packages)
        self._racer, self._packages = Racer(db, packages), packages

    def will_race(self, gemm: Gemm) -> bool:
        return not all(self._absence(gemm, role) for role in rivals_of(gemm))

    def added_to(self, comparison: Comparison, bursts_only: bool = False) -> Comparison:
        """Times our kernel once more, beside the rivals. A wrong result of its own fails the row."""
        gemm = comparison.gemm
        absent = {role: cause for role in rivals_of(gemm) if (cause := self._absence(gemm, role))}
        if not self.will_race(gemm):
            entries = {role: Entry(absent=cause) for role, cause in absent.items()}
            return replace(comparison, entries={**comparison.entries, **entries})
        result = self._racer.race(gemm, None, {RIVALS[role]: absent[role] for role in absent}, bursts_only)
        assert result, "there is no deadline"
        timings = _timings(result)
        ours = _entry(OURS, result, timings)
        entries = {role: _entry(RIVALS[role], result, timings) for role in rivals_of(gemm)}
        if self._racer.versions:  # or else PyTorch cannot be used, which is like having none
            named = replace(ours, name=comparison.entries[Role.TUNER].name, tried=0)
            entries = {Role.TUNER_BESIDE_RIVALS: named} | entries
        return replace(
            comparison,
            status="failed" if ours.absent.startswith(WRONG) else comparison.status,
            entries={**comparison.entries, **entries},
            conditions={**comparison.conditions, **self._racer.versions},
        )

    def close(self) -> None:
        self._racer.close()

    def _absence(self, gemm: Gemm, rival: Role) -> str:
        missing = (name for name in packages_of(gemm, rival) if not self._is_installed(name))
        return refusal(gemm) or next((f"the package {name} is not installed" for name in missing), "")

    def _is_installed(self, package: str) -> bool:
        return _is_in(self._packages, package) or importlib.util.find_spec(package) is not None


def _timings(result: Result) -> dict[str, Timings]:
    """Each contender's. All lose their isolated times if the subtraction leaves one of them none."""
    burst, isolated, sustained = (result.samples.get(each, {}) for each in ("burst", "isolated", "sustained"))
    if any(Timing.of(each).low_us <= 0 for each in isolated.values()):
        isolated = {}
    return {
        name: Timings.of(
            Samples(burst[name], isolated.get(name, [])), Timing.of(sustained[name]) if sustained else None
        )
        for name in sustained or burst
    }


def _entry(rival: str, result: Result, timings: dict[str, Timings]) -> Entry:
    """Has the rival's fastest setting under each condition."""
    causes = {name: cause for name, cause in result.absent.items() if rival_in(name) == rival}
    own = {name: each for name, each in timings.items() if rival_in(name) == rival}
    if not own:
        return Entry(absent=causes.get(rival) or f"measuring failed: {result.fault}")
    best = min(own, key=lambda name: (own[name].sustained or own[name].burst).median_us)
    isolated = {name: each.isolated for name, each in own.items() if each.isolated}
    other = min(isolated, key=lambda name: isolated[name].median_us, default=best)
    tried = sum(rival_in(name) == rival for name in result.samples["burst"])
    by_cause = {cause: [name for name in causes if causes[name] == cause] for cause in causes.values()}
    return Entry(
        best,
        own[best].burst,
        own[best].sustained,
        tried=tried,
        remarks=tuple(f"left out as {'; '.join(names)}: {cause}" for cause, names in by_cause.items()),
        isolated=own[other].isolated,
        isolated_name="" if other == best else other,
    )
