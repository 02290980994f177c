"""wgmma kernels in the emulator, against NumPy. `python -m tests.emulator` runs many more."""

from dataclasses import replace

import pytest

from tests.emulator.checks import check_schedule, check_source
from tests.pins.kernels import spelled
from tests.support.kinds import (
    CHAINS,
    FOLDED_NORMS,
    KINDS,
    NARROW_SPLITS,
    NORMS_AND_PARTS,
    SPLIT_NORMS,
    wgmma_schedules,
    workload,
)
from tests.support.schedules import wgmma, wgmma_early_loads, wgmma_for_any_rows, wgmma_variety
from tests.support.symmetric import SYMMETRIC, mirrored_schedules
from tuner.compiler.build import source_of
from tuner.hardware import H100
from tuner.workload import Gemm

PLAIN = [
    Gemm(1, 8, 8),
    Gemm(1, 8, 8, "bfloat16", b_layout="nk", out_dtype="float32"),
    Gemm(1, 16, 16, "int8", b_layout="nk"),
]


def with_ragged_tiles(gemm, schedule):
    """The output has six clusters' tiles, so that persistent blocks loop and their pipelines wrap."""
    d = schedule.as_dict()
    m, n = d["tile_m"] * d["cluster_m"] + 9, 2 * d["tile_n"] * d["cluster_n"] + 16
    return replace(gemm, m=m, n=n, k=d["tile_k"] * max(d["stages"] // 2 + 1, 4) + 16), schedule


def in_turn(gemms, first=0):
    """One schedule for each workload, and another for the next."""
    for turn, gemm in enumerate(gemms, first):
        if schedules := wgmma_schedules(gemm, H100):
            yield gemm, schedules[turn % len(schedules)]


def parts():
    for turn, gemm in enumerate(PLAIN):
        yield from (with_ragged_tiles(gemm, each) for each in wgmma_variety(gemm.dtype)[turn :: len(PLAIN)])
    for gemm in Gemm(70, 135, 202), Gemm(45, 68, 301, "int8"):
        yield from ((gemm, each) for each in wgmma_for_any_rows(gemm)[:2])
    yield with_ragged_tiles(PLAIN[1], wgmma(64, 32, 64, 3, cluster_m=2, clip_rows=0))
    constant = Gemm(40, 264, 720, b_layout="nk", constant_b=True)
    yield from ((constant, each) for each in wgmma_early_loads()[1::2])
    # Blocks that lie wholly past the matrices, and yet store partial sums.
    tall = wgmma(64, 64, 64, 8, cluster_m=2, dependent_launch=1)
    yield constant, tall.but(split_k=2, early_steps=8)
    yield Gemm(40, 40, 128, b_layout="nk"), tall.but(cluster_n=2, stream_k=1)


CASES = [
    *parts(),
    *in_turn(workload(kind, 72, 160, 400) for kind in KINDS),
    *in_turn((replace(gemm, m=140) for gemm in CHAINS), first=1),
    *in_turn([*NORMS_AND_PARTS[1:3], NORMS_AND_PARTS[-1]], first=6),
    *FOLDED_NORMS,
    *SPLIT_NORMS,
    *NARROW_SPLITS,
    (SYMMETRIC["gram-tf32"], mirrored_schedules(SYMMETRIC["gram-tf32"])[0]),
]


@pytest.mark.parametrize(("gemm", "schedule"), CASES, ids=[f"{gemm} {spelled(each)}" for gemm, each in CASES])
def test_the_result_is_the_references(emulator, gemm, schedule):
    check_schedule(emulator, gemm, schedule)


@pytest.mark.parametrize(("gemm", "schedule"), FOLDED_NORMS, ids=[str(gemm) for gemm, _ in FOLDED_NORMS])
def test_a_folded_norm_also_reads_in_vectors(emulator, gemm, schedule):
    check_source(emulator, gemm, source_of(gemm, schedule, H100), dense=True)


def test_some_case_departs_from_each_decisions_default():
    defaults = wgmma(0, 0, 0, 0).as_dict()
    varied = {name for _, each in CASES for name, value in each.as_dict().items() if value != defaults[name]}
    assert varied == set(defaults)
