"""The wgmma family on every kind of workload, through every check that a winner passes."""

from dataclasses import replace

import pytest

from tests.gpu.test_kernels import failures
from tests.support.kinds import CHAINS, KINDS, NARROW_SPLITS, wgmma_schedules, workload
from tests.support.schedules import wgmma, wgmma_for_block_scales
from tests.support.symmetric import SYMMETRIC, mirrored_schedules
from tuner.workload import Gemm

pytestmark = pytest.mark.gpu


def cases_of(gemms, gpu):
    return {gemm: schedules for gemm in gemms if (schedules := wgmma_schedules(gemm, gpu))}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(jobs, hopper, gpu, kind):
    # Many ragged tiles a block; a pipeline that wraps often; rows at any alignment.
    sizes = [(1296, 2208, 336), (16, 416, 2064), (77, 134, 202)]
    assert failures(jobs, cases_of([workload(kind, *size) for size in sizes], gpu)) == []


def test_block_scales_under_large_tiles_and_ragged_sizes(jobs, hopper):
    columns = {"b_layout": "nk", "out_dtype": "bfloat16", "block_scales": True, "constant_b": True}
    sizes = [(1, 2112, 7168), (77, 576, 7168), (2999, 2112, 896)]
    gemms = [Gemm(*size, "e4m3", **columns) for size in sizes]
    gemms.append(Gemm(*sizes[1], "bfloat16", b_dtype="e4m3", quantise_a=True, **columns))
    assert failures(jobs, dict.fromkeys(gemms, wgmma_for_block_scales())) == []


@pytest.mark.parametrize("m", [1, 16, 500])
def test_splits_that_one_block_adds_up(jobs, hopper, m):
    cases = {replace(gemm, m=min(m, 64) if gemm.splits_norm else m): [each] for gemm, each in NARROW_SPLITS}
    assert failures(jobs, cases) == []


def test_float4_whose_k_ends_within_a_step(jobs, hopper, gpu):
    gemms = [Gemm(m, 2880, 2880, dtype, b_dtype="mxfp4") for m, dtype in ((1, "bfloat16"), (77, "float16"))]
    assert failures(jobs, cases_of(gemms, gpu)) == []


@pytest.mark.parametrize("kind", SYMMETRIC)
def test_mirrored_tiles(jobs, hopper, gpu, kind):
    """Also with several tiles a block."""
    small = SYMMETRIC[kind]
    gemms = [small, replace(small, m=small.m + 2560, n=small.n + 2560, batch=1)]
    assert failures(jobs, {gemm: mirrored_schedules(gemm, gpu) for gemm in gemms}) == []


def test_the_rarer_operations(jobs, hopper):
    formulas = [
        "add(sin(x),cos(x))",
        "max(float16(x),0)",
        "int8(int32(x))",
        "pow(log(add(abs(bfloat16(x)),2)),0.3)",
    ]
    gemms = [
        Gemm(77, 144, 208, **{column: text}) for text in formulas for column in ("epilogue", "a_prologue")
    ]
    assert failures(jobs, dict.fromkeys(gemms, (wgmma(64, 32, 64, 3),))) == []


def test_chains_fused_and_as_two_kernels(jobs, hopper, gpu):
    linked = wgmma(64, 32, 64, 3, split_k=2, dependent_launch=1)
    assert failures(jobs, {gemm: [*wgmma_schedules(gemm, gpu), linked] for gemm in CHAINS}) == []


def test_more_than_2_to_the_32_outputs(jobs, hopper, gpu):
    if gpu.memory_bytes < 75 * 2**30:
        pytest.skip("needs 80 GB")
    schedules = [wgmma(128, 128, 64, 3, consumers=2, store=store) for store in range(3)]
    gemms = [Gemm(65536, 65544, 64, epilogue="bias"), Gemm(8192, 8200, 64, batch=64)]
    assert failures(jobs, dict.fromkeys(gemms, schedules)) == []
