"""Verification's own CUDA, run on the CPU, judges results that NumPy computes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.measure import cases, sums
from tests.measure.cases import E4M3, WORKLOADS, small
from tests.measure.host import InNumPy
from tests.support import reference
from tests.support.symmetric import TRANSPOSED, symmetric
from tuner.database import Outcome
from tuner.measure import reference as on_device
from tuner.measure.data import Data, is_bare_product
from tuner.workload import byte_width, untunable


def failures(verification, contender):
    return {data: failure.detail for data in Data if (failure := verification.check(contender, data))}


@pytest.mark.parametrize("gemm", WORKLOADS, ids=str)
def test_right_results_pass(harness, verification_of, gemm):
    assert not list(untunable(gemm))
    verification = verification_of(gemm)
    for data in Data:
        for compute in (reference.result, cases.as_hardware):
            contender = InNumPy(harness.device, gemm, compute)
            assert verification.check(contender, data) is None
        overflows_on_purpose = "int8" in gemm.dtype and data is Data.SIGNED and not gemm.extras
        assert np.isfinite(contender.output.astype(float)).all() or overflows_on_purpose


@pytest.mark.parametrize("gemm", WORKLOADS, ids=str)
def test_planted_faults_fail_on_the_data_that_every_candidate_sees(harness, verification_of, gemm):
    verification, faults = verification_of(gemm), cases.faults(gemm)
    contenders = {name: InNumPy(harness.device, gemm, fault) for name, fault in faults.items()}
    contenders["unwritten"] = InNumPy(harness.device, gemm, unwritten=byte_width(gemm.out_dtype))
    passing = {
        name for name, contender in contenders.items() if not verification.check(contender, Data.EXACT)
    }
    # Sums that must fit 8 bits come from small inputs, and a plain workload's whole numbers fit float16.
    left_to_the_final = {"takes_a_for_signed"} if "int8" in gemm.out_dtype else set()
    assert passing <= left_to_the_final | ({"rounds_through_float16"} if is_bare_product(gemm) else set())
    assert all(verification.check(contenders[name], Data.SIGNED) for name in passing)


@pytest.mark.parametrize(
    "gemm",
    [
        small(E4M3, 8, 8, 8192, out_dtype="float32"),
        small(E4M3, 8, 8, 8192, out_dtype="float32", fast_math=True),
        small("float32", 8, 8, 8192, compute_dtype="tf32"),
        small("float16", 8, 8, 32768, compute_dtype="float16"),
        small("float16", 16, 16, 8192, b_dtype="int8", compute_dtype="float16"),
        small("bfloat16", 8, 8, 16384, b_dtype="uint8", zero_points=True, epilogue="gelu"),
        small("float16", 8, 8, 16384, a_prologue="gelu"),
        small("uint8", 16, 16, 8192, out_dtype="uint8"),
        small(E4M3, 1, 64, 16384, out_dtype="bfloat16", **cases.BLOCKS),
        small("bfloat16", 1, 64, 16384, **cases.QUANTISED | cases.BLOCKS),
        small("bfloat16", 1, 64, 16384, b_dtype="int4", group_size=128, a_prologue="rms_norm"),
        small("float16", 8, 8, 16384, fast_math=True, **cases.QUANTISED),
        small("bfloat16", 2, 256, 4096, a_prologue="rms_norm", **cases.QUANTISED | cases.BLOCKS),
    ],
    ids=str,
)
def test_long_sums_pass_and_still_show_a_lost_step(harness, verification_of, gemm):
    verification = verification_of(gemm)
    assert verification.check(InNumPy(harness.device, gemm, cases.drops_a_k_step), Data.EXACT)
    assert not failures(verification, InNumPy(harness.device, gemm, cases.as_hardware))


@pytest.mark.parametrize(
    "gemm",
    [
        symmetric(24, 32768, "float16"),
        symmetric(24, 4096, epilogue="addend", batch=2, **TRANSPOSED),
        symmetric(24, 4096, "float32", compute_dtype="tf32", epilogue="bias"),
    ],
    ids=str,
)
def test_a_symmetric_product_may_mirror_its_sums_and_not_its_results(harness, verification_of, gemm):
    def mirrors_results(gemm, a, b, *others):
        assert np.array_equal(a, b.swapaxes(-1, -2))
        return reference.result(gemm, a, b, *others).swapaxes(-1, -2)

    verification = verification_of(gemm)
    assert not failures(verification, InNumPy(harness.device, gemm, cases.as_hardware))
    assert verification.check(InNumPy(harness.device, gemm, cases.drops_a_k_step), Data.EXACT)
    failure = verification.check(InNumPy(harness.device, gemm, mirrors_results), Data.EXACT)
    assert bool(failure) == bool(gemm.epilogue)


@pytest.mark.parametrize("gemm", [each for each in WORKLOADS if each.starts_norm], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["next_a", "next_rms"])
def test_each_output_for_the_next_product_is_checked(harness, verification_of, gemm, name, axis):
    def shifted(*arguments):
        outputs = reference.next_outputs(*arguments)
        return outputs | {name: np.roll(outputs[name], 1, axis)}

    contender = InNumPy(harness.device, gemm)
    contender.next_outputs = shifted
    assert name.upper() in verification_of(gemm).check(contender, Data.EXACT).detail


def test_a_finished_norm_must_count_every_root(harness, verification_of):
    def drops_a_root(gemm, a, b, extras, numbers):
        return reference.result(
            gemm, a, b, extras | {"a_rms": extras["a_rms"] * (np.arange(256) > 0)}, numbers
        )

    gemm = small("bfloat16", k=4096, epilogue="finish_norm")
    assert verification_of(gemm).check(InNumPy(harness.device, gemm, drops_a_root), Data.EXACT)


@pytest.mark.parametrize("k", [1, 3, 32])
def test_short_sums_pass(harness, verification_of, k):
    of_any_k = (
        each for each in WORKLOADS if not (each.is_quantised or each.block_scales or each.splits_norm)
    )
    for gemm in (replace(each.joined, k=k, n=10) for each in of_any_k):
        assert not failures(verification_of(gemm), InNumPy(harness.device, gemm, cases.as_hardware)), gemm


@pytest.mark.parametrize("gemm", [each for each in WORKLOADS if byte_width(each.out_dtype) == 1], ids=str)
def test_narrow_outputs_saturate_in_part(harness, verification_of, gemm):
    contender = InNumPy(harness.device, gemm)
    assert verification_of(gemm).check(contender, Data.EXACT) is None
    output, largest = contender.output.astype(float), reference.rounded(np.inf, gemm.out_dtype)
    assert (output == largest).mean() > 0.005
    assert ((output != 0) & (np.abs(output) < largest)).mean() > 0.2


@pytest.mark.parametrize("data", list(Data))
@pytest.mark.parametrize(
    "gemm",
    [
        small("bfloat16", epilogue="bias+gelu", k=2048),
        small("int8", out_dtype="float16", epilogue=f"{cases.W8A8}+gelu"),
        small(E4M3, out_dtype="float16", epilogue="gelu"),
        small(b_dtype="int4", epilogue="gelu"),
    ],
    ids=str,
)
def test_activations_see_their_curve(harness, verification_of, gemm, data):
    def straight(gemm, *inputs):
        return reference.result(replace(gemm, epilogue=gemm.epilogue.replace("gelu", "relu")), *inputs)

    failure = verification_of(gemm).check(InNumPy(harness.device, gemm, straight), data)
    assert int(failure.detail.split()[0]) > gemm.m * gemm.n / 3


def test_a_float8_sum_must_be_promoted_unless_that_is_waived(harness, verification_of):
    def unpromoted(gemm, *inputs):
        return reference.result(gemm, *inputs, multiply=cases.tensor_cores(gemm, promotes=False))

    gemm = small(E4M3, 8, 8, 4096, out_dtype="bfloat16")
    assert Data.POSITIVE in failures(verification_of(gemm), InNumPy(harness.device, gemm, unpromoted))
    assert not failures(verification_of(gemm), InNumPy(harness.device, gemm, unpromoted, approximate=True))


@pytest.mark.parametrize("by_blocks", [False, True])
def test_the_quantiser_must_round_to_nearest(harness, verification_of, by_blocks):
    gemm = small("bfloat16", 4, 8, 4096, block_scales=by_blocks, **cases.QUANTISED)
    contender = InNumPy(harness.device, gemm, cases.truncates_to_float8)
    assert Data.POSITIVE in failures(verification_of(gemm), contender)


def as_a_library(gemm, a, b, extras, numbers):
    """Rounds the sum before the bias, and takes GELU's tanh form."""
    quick = replace(gemm, epilogue="bias+gelu_tanh")
    return reference.result(
        quick, a, b, extras, numbers, lambda a, b: reference.rounded(a @ b, gemm.out_dtype)
    )


@pytest.mark.parametrize(
    ("gemm", "compute"),
    [
        (small("bfloat16", epilogue="bias+gelu"), as_a_library),
        (small("float16", epilogue="bias+gelu"), as_a_library),
        (small("float32", compute_dtype="tf32"), cases.truncates_to_tf32),
    ],
)
def test_only_a_library_may_approximate_and_not_even_it_may_be_wrong(harness, verification_of, gemm, compute):
    verification = verification_of(gemm)
    assert not failures(verification, InNumPy(harness.device, gemm, compute, approximate=True))
    assert verification.check(InNumPy(harness.device, gemm, compute), Data.POSITIVE)
    for name, fault in cases.faults(gemm).items():
        if name not in ("truncates_to_tf32", "rounds_through_float16"):
            assert verification.check(InNumPy(harness.device, gemm, fault, approximate=True), Data.EXACT), (
                name
            )


@pytest.mark.parametrize(
    ("gemm", "value"),
    [
        (small(out_dtype="int8", epilogue="max(min(x,-1),-1)"), -1),
        (small(out_dtype="uint8", epilogue="max(x,255)"), 255),
        (small(epilogue="sqrt(sub(neg(abs(x)),1))"), np.nan),
        (small(epilogue="div(1,mul(x,0))"), np.inf),
    ],
)
def test_an_unwritten_element_is_caught_where_the_poison_would_be_right(
    harness, verification_of, gemm, value
):
    verification, right = verification_of(gemm), InNumPy(harness.device, gemm)
    assert verification.check(right, Data.EXACT) is None
    np.testing.assert_equal(abs(float(right.output.flat[-1])), abs(value))
    failure = verification.check(
        InNumPy(harness.device, gemm, unwritten=byte_width(gemm.out_dtype)), Data.EXACT
    )
    assert failure.outcome is Outcome.WRONG_RESULT


def test_a_write_beside_an_extra_is_caught(harness, verification_of):
    class Straying(InNumPy):
        def launch(self, operands):
            super().launch(operands)
            self.device.fill_bytes(operands["bias"] - 1, 1, 0)

    gemm = small(epilogue="bias")
    assert (
        verification_of(gemm).check(Straying(harness.device, gemm), Data.EXACT).outcome
        is Outcome.OUT_OF_BOUNDS
    )


def test_a_failure_names_the_element(harness, verification_of):
    gemm = small(batch=2, epilogue="swiglu")
    failure = verification_of(gemm).check(InNumPy(harness.device, gemm, unwritten=2), Data.EXACT)
    assert failure.detail.startswith(
        "1 of 1330 elements are wrong on whole numbers; C[1, 18, 34] is nan, not "
    )


@pytest.mark.parametrize("elements", [50, 700, 3000, 4500])
@pytest.mark.parametrize(
    "gemm",
    [
        small(k=20, batch=5, epilogue="row_scale+swiglu+residual"),
        small(k=20, m=150, chain=90, a_prologue="residual", epilogue="row_scale"),
    ],
    ids=str,
)
def test_the_reference_is_the_same_in_bands(harness, verification_of, monkeypatch, gemm, elements):
    monkeypatch.setattr(on_device, "BAND_ELEMENTS", elements)
    assert verification_of(gemm).check(InNumPy(harness.device, gemm), Data.SIGNED) is None


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", sums.DTYPES)
def test_the_reference_sums_each_part_of_its_factors(harness, dtype, is_transposed):
    sums.assert_exact_sums(harness, dtype, is_transposed)
