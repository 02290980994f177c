"""The cards that can be named when none is present."""

import re

from tuner.errors import InputError
from tuner.hardware.gpu import Gpu

MIB = 2**20
GIB = 2**30

A100 = Gpu("NVIDIA A100-SXM4-80GB", "sm_80", 108, 1410, 40 * MIB, 80 * GIB, 2039)
H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132, 1980, 50 * MIB, 80 * GIB, 3352)
H200 = Gpu("NVIDIA H200", "sm_90a", 132, 1980, 60 * MIB, 140 * GIB, 4814)

TARGETS = {
    "a10": Gpu("NVIDIA A10", "sm_86", 72, 1695, 6 * MIB, 24 * GIB, 600),
    "a100": A100,
    "h100": H100,
    "h200": H200,
    "l40s": Gpu("NVIDIA L40S", "sm_89", 142, 2520, 96 * MIB, 48 * GIB, 864),
}


def target_named(name: str) -> Gpu:
    gpu = TARGETS.get(str(name).strip().lower())
    if gpu is None:
        raise InputError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return gpu


def names_card(target: str, gpu: Gpu) -> bool:
    """`h100` names every variant of that card."""
    return target.strip().lower() in re.split(r"\W+", gpu.name.lower())
