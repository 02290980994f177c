"""What `batch_invariant` leaves of the space."""

from dataclasses import replace
from random import Random

import pytest

from tests.support.schedules import mma, wgmma
from tuner.hardware import A100, H100
from tuner.rules.families import FAMILIES, families_named, unsupported
from tuner.search.space import Space
from tuner.workload import Gemm

DEEP = Gemm(16, 256, 16384, batch_invariant=True)
ORDERING = {"split_k": 1, "cluster_k": 1, "stream_k": 0, "small_instruction": 0}


def orders(gemm, gpu):
    """Each way to add up K that the search reaches."""
    space, random = Space(gemm, gpu, list(FAMILIES.values())), Random(0)
    seeds = list(space.seeds())
    schedules = [*seeds, *filter(None, (space.mutate(random.choice(seeds), random) for _ in range(200)))]
    return {(each.rule, *(each.as_dict().get(*pair) for pair in ORDERING.items())) for each in schedules}


@pytest.mark.parametrize(("gpu", "rule"), [(H100, "wgmma"), (A100, "mma")])
@pytest.mark.parametrize("gemm", [DEEP, replace(DEEP, m=1100, n=4096), replace(DEEP, chain=64)], ids=str)
def test_one_order_of_summing_is_left_at_every_m(gemm, gpu, rule):
    assert orders(gemm, gpu) == {(rule, *ORDERING.values())}
    assert len(orders(replace(gemm, batch_invariant=False), gpu)) > 1


@pytest.mark.parametrize(
    ("schedule", "gpu"),
    [
        *((wgmma(64, 64, 64, 4, **{name: 2}), H100) for name in ("split_k", "cluster_k")),
        (wgmma(64, 64, 64, 4, stream_k=1), H100),
        (mma(split_k=2), A100),
        (mma(small_instruction=1), A100),
    ],
)
def test_any_other_order_is_illegal(schedule, gpu):
    (reason,) = FAMILIES[schedule.rule].violations(DEEP, schedule, gpu)
    assert reason.startswith("batch invariance allows no split")


def test_integer_sums_keep_every_schedule():
    gemm = Gemm(16, 256, 16384, "int8", b_layout="nk")
    assert orders(replace(gemm, batch_invariant=True), H100) == orders(gemm, H100)


def test_mma_alone_on_hopper_is_refused_with_the_remedy():
    assert unsupported(DEEP, H100, families_named("mma")) == [
        "batch invariance needs one instruction at every M, which on Hopper is wgmma",
        "the wgmma rules would run it",
    ]
