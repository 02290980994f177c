"""The rule families, and which of them can run a workload."""

from collections.abc import Iterable

from tuner.errors import InputError
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.rules.activations import WithFirstKernel
from tuner.rules.chain import WithChains
from tuner.rules.experts import WithExperts
from tuner.rules.family import Family
from tuner.rules.mma import MMA
from tuner.rules.wgmma import WGMMA
from tuner.workload import Gemm, untunable

FAMILIES: dict[str, Family] = {
    family.name: WithExperts(WithFirstKernel(WithChains(family))) for family in (MMA, WGMMA)
}


def family_of(schedule: Schedule) -> Family:
    return FAMILIES[schedule.rule]


def completed(schedule: Schedule) -> Schedule:
    """Returns the schedule with the defaults of decisions that are newer than it."""
    return family_of(schedule).completed(schedule)


def describe(schedule: Schedule) -> str:
    return family_of(schedule).describe(schedule)


def families_named(names: str | Iterable[str] | None) -> list[Family]:
    """Returns the named families, or all for None. One string may hold several names, with commas."""
    if names is None:
        return list(FAMILIES.values())
    words = names if isinstance(names, Iterable) and not isinstance(names, str) else str(names).split(",")
    wanted = [str(word).strip().lower() for word in words]
    if not wanted or not set(wanted) <= set(FAMILIES):
        raise InputError(f"rules must be among {', '.join(FAMILIES)}, not {names!r}")
    return [family for name, family in FAMILIES.items() if name in wanted]


def unsupported(gemm: Gemm, gpu: Gpu, families: Iterable[Family]) -> list[str]:
    """Why none of `families` can run the workload; nothing if one can."""
    if reasons := list(untunable(gemm)):
        return reasons
    if gemm.only_m not in (None, gemm.m):
        return [f"symmetric needs M to be N, which is {gemm.only_m}"]
    refusals = [list(family.refusals(gemm, gpu)) for family in families]
    if not all(refusals):
        return []
    able = [name for name, family in FAMILIES.items() if not any(family.refusals(gemm, gpu))]
    remedies = [f"the {name} rules would run it" for name in able]
    return [reason for refusal in refusals for reason in refusal] + remedies
