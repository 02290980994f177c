"""Float8 with block scales: results in the emulator, and what ptxas makes of the large tiles."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from tests.rules.mma import calls
from tests.rules.mma.test_block_scales import scaled, with_distinct_scales
from tests.support import reference
from tests.support.schedules import wgmma, wgmma_for_block_scales
from tuner.compiler.build import build
from tuner.hardware import H100
from tuner.plan import Kernel
from tuner.rules.wgmma import WGMMA
from tuner.rules.wgmma.decisions import Decisions, Load, Store
from tuner.search.space import Space
from tuner.workload.scaling import A_SCALES

SWIGLU = "mul(x,0.0625)+swiglu"
CASES = {
    "tiles across blocks": (scaled(130, 576, 384), Decisions(128, 176, 128, 2, consumers=2, cluster_m=2)),
    "two runs of columns": (scaled(20, 392, 256, epilogue="bias"), Decisions(32, 208, 128, 2, stream_k=1)),
    "scales a stage ahead": (scaled(300, 264, 640), Decisions(256, 128, 128, 3, consumers=2, cluster_n=2)),
    "scales ahead, in shares of K": (
        scaled(260, 392, 640),
        Decisions(128, 192, 128, 3, consumers=2, stream_k=1),
    ),
    "ping-pong": (
        scaled(150, 264, 640, b_dtype="e5m2", fast_math=True),
        Decisions(128, 48, 256, 2, consumers=2, ping_pong=1, stagger=3),
    ),
    "swapped and split past K": (
        scaled(19, 320, 640, epilogue="residual", out_dtype="bfloat16"),
        Decisions(16, 192, 256, 2, swap=1, cluster_k=2, split_k=2),
    ),
    "the up within a block": (scaled(9, 400, 256, epilogue=SWIGLU), Decisions(16, 64, 128, 2, swap=1)),
    "the up at an odd column": (
        scaled(9, 266, 256, epilogue=SWIGLU),
        Decisions(16, 40, 128, 2, store=Store.ELEMENTS),
    ),
}


def check(emulator, gemm, decisions):
    assert list(WGMMA.violations(gemm, decisions.schedule, H100)) == []
    calls.check(emulator, gemm, decisions, with_distinct_scales(gemm), tolerance=2**-16 * gemm.is_gated)


@pytest.mark.parametrize("name", CASES)
def test_each_sum_takes_the_scales_of_its_own_blocks(emulator, name):
    check(emulator, *CASES[name])


@pytest.mark.parametrize("name", ["tiles across blocks", "swapped and split past K"])
def test_scales_may_be_row_major_and_nothing_past_them_is_read(emulator, monkeypatch, name):
    def dense(gemm, extra, data, *_):
        return calls.Placed(data.extras[extra.name], extra.dtype)

    monkeypatch.setattr(calls, "_extra", dense)
    check(emulator, *CASES[name])


def test_aligned_scales_come_in_vectors_except_in_the_last_tile(emulator, monkeypatch):
    def aligned(gemm, extra, data, *_):
        return calls.Placed(data.extras[extra.name], extra.dtype, transposed=True)

    monkeypatch.setattr(calls, "_extra", aligned)
    check(emulator, scaled(404, 136, 384), Decisions(192, 64, 256, 2, consumers=3))


def test_early_loads_take_no_scale_before_the_wait(emulator, monkeypatch):
    def with_b_alone_constant(run_call, source, values, inputs, output, **_):
        return run_call(source, values, inputs, output, constants=inputs[1:2])

    monkeypatch.setattr(emulator, "run_call", functools.partial(with_b_alone_constant, emulator.run_call))
    decisions = Decisions(8, 64, 256, 2, swap=1, cluster_n=2, early_steps=4, dependent_launch=1)
    check(emulator, scaled(3, 576, 896, constant_b=True), decisions)


def test_a_rows_bits_depend_on_neither_m_nor_the_schedule(emulator):
    gemm, random = scaled(40, 200, 384, batch_invariant=True), np.random.default_rng(0)
    a, b = (reference.rounded(random.normal(size=size), gemm.dtype) for size in ((40, 384), (384, 200)))
    data = calls.Data(a, b, {x.name: random.uniform(0.5, 2, (x.rows, x.columns)) for x in gemm.extras})
    many = calls.run(emulator, gemm, calls.source_of(gemm, Decisions(64, 80, 128, 2)), data)
    gemm, data.a, data.extras[A_SCALES] = replace(gemm, m=1), data.a[-1:], data.extras[A_SCALES][-1:]
    one = calls.run(emulator, gemm, calls.source_of(gemm, Decisions(8, 64, 256, 2, swap=1)), data)
    assert np.isfinite(many).all()
    np.testing.assert_array_equal(one, many[-1:])


@pytest.mark.parametrize("schedule", wgmma_for_block_scales()[:5], ids=WGMMA.describe)
def test_large_tiles_neither_spill_nor_serialise_their_products(schedule):
    kernel = build(scaled(4096, 7168, 2048, out_dtype="bfloat16", constant_b=True), schedule, H100)
    assert isinstance(kernel, Kernel), kernel


def test_scales_cost_a_seed_no_stage():
    def most_stages(gemm):
        seeds = map(Decisions.of, Space(gemm, H100, [WGMMA]).seeds())
        return max(d.stages for d in seeds if (d.tile_m, d.tile_n) == (256, 128))

    gemm = scaled(4096, 7168, 2048, out_dtype="bfloat16")
    assert most_stages(gemm) == most_stages(replace(gemm, block_scales=False)) == 4


def test_factors_with_block_scales_do_not_load_by_cp_async():
    schedule = wgmma(64, 64, 128, 4, load_a=Load.COPIES)
    assert list(WGMMA.violations(scaled(64, 64, 256), schedule, H100)) == [
        "factors with block scales load by TMA"
    ]
