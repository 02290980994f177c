"""The rule families, and which of them can run a workload."""

from collections.abc import Iterable, Iterator

from tuner.errors import InputError
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.rules.family import Family
from tuner.rules.mma import MMA
from tuner.rules.wgmma import WGMMA
from tuner.workload import Gemm

FAMILIES: dict[str, Family] = {family.name: family for family in (MMA, WGMMA)}

# By the type of the inputs: the accumulator's, and the outputs that can be written.
_TYPES = {
    "float16": ("float32", ("float16", "float32")),
    "bfloat16": ("float32", ("bfloat16", "float32")),
    "int8": ("int32", ("int32",)),
}


def family_of(schedule: Schedule) -> Family:
    return FAMILIES[schedule.rule]


def families_named(names: str | Iterable[str] | None) -> list[Family]:
    """Names may come in one string, with commas between them. None means every family."""
    if names is None:
        return list(FAMILIES.values())
    wanted = [name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)]
    if not wanted or not set(wanted) <= set(FAMILIES):
        raise InputError(f"rules must be among {', '.join(FAMILIES)}, not {names!r}")
    return [family for name, family in FAMILIES.items() if name in wanted]


def unsupported(gemm: Gemm, gpu: Gpu, families: Iterable[Family]) -> list[str]:
    """Why none of `families` can run the workload; nothing if one can."""
    if reasons := list(_beyond_every_family(gemm)):
        return reasons
    refusals = [list(family.refusals(gemm, gpu)) for family in families]
    return [reason for refusal in refusals for reason in refusal] if all(refusals) else []


def _beyond_every_family(gemm: Gemm) -> Iterator[str]:
    if gemm.dtype not in _TYPES:
        yield f"dtype must be one of {', '.join(_TYPES)}, not {gemm.dtype}"
        return
    accumulator, outputs = _TYPES[gemm.dtype]
    supported: dict[str, tuple[object, ...]] = {
        "b_dtype": (gemm.dtype,),
        "group_size": (None,),
        "compute_dtype": (accumulator,),
        "a_layout": ("mk",),
        "batch": (1,),
        "out_dtype": outputs,
        "epilogue": ("",),
    }
    for column, values in supported.items():
        if (value := getattr(gemm, column)) not in values:
            yield f"{column} must be {' or '.join(str(choice or 'none') for choice in values)}, not {value}"
