"""Calls with block scales and with converted weights. NumPy stands in for the kernels."""

from dataclasses import replace

import pytest
import torch

import tuner
from tests.runtime.host_kernel import HostKernel, serving
from tests.support import reference
from tests.support.checkpoints import CONFIGS, quantised, varied
from tuner import Gemm
from tuner.hardware import A100
from tuner.runtime import server
from tuner.runtime.schemes import scheme_of

M, N, K, E4M3 = 5, 200, 384, torch.float8_e4m3fn
BLOCKS = Gemm(M, N, K, "e4m3", b_layout="nk", out_dtype="bfloat16", block_scales=True)
ROWS = replace(BLOCKS, block_scales=False, epilogue="row_scale+col_scale")
QUANTISING = replace(BLOCKS, dtype="bfloat16", quantise_a=True)
BY_TOKEN = replace(QUANTISING, block_scales=False, epilogue="col_scale")
pytestmark = pytest.mark.usefixtures("on_the_host")


def factors(m=M, n=N, k=K):
    """Small whole numbers and powers of two, so that every sum is exact."""
    a, weight = (torch.randint(-2, 3, (rows, k)).to(E4M3) for rows in (m, n))
    return a, weight, *(2.0 ** torch.randint(-2, 3, (rows, -(-k // 128))) for rows in (m, -(-n // 128)))


def spread(values, scales, rows):
    by_row = scales.double().repeat_interleave(rows, 0)[: len(values)]
    return values.double() * by_row.repeat_interleave(128, 1)


def exact(a, weight, a_scales, weight_scales):
    return spread(a, a_scales, 1) @ spread(weight, weight_scales, 128).T


def as_quantised(x, block):
    values, scales = map(torch.tensor, reference.quantised(x.float().numpy(), block))
    return values.double() * scales.double().repeat_interleave(block or x.shape[1], 1)


def assert_rounded(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(("m", "n", "k"), [(M, N, K), (1, N, K), (77, 256, 256), (M, 64, K), (M, N, 128)])
def test_block_scales_are_told_by_their_shapes_and_have_any_strides(m, n, k):
    a, weight, a_scales, scales = given = factors(m, n, k)
    kernels = serving(*(replace(each, n=n, k=k) for each in (BLOCKS, ROWS)))
    by_column = torch.zeros(k // 128, m + 3)[:, :m].T.copy_(a_scales)
    for scale_a, scale_b in (
        (a_scales, scales.T),
        (by_column, scales.T),
        (a_scales.half(), scales.bfloat16().T),
    ):
        assert_rounded(kernels.scaled_mm(a, weight.T, scale_a, scale_b), exact(*given))
        assert HostKernel.ran.block_scales


def test_leading_dimensions_are_rows_and_a_bias_follows():
    (a, weight, a_scales, scales), bias = (given := factors(6)), torch.randn(N).bfloat16()
    kernels = serving(replace(BLOCKS, epilogue="bias"))
    found = kernels.scaled_mm(a.view(2, 3, K), weight.T, a_scales.view(2, 3, -1), scales.T, bias)
    assert_rounded(found, (exact(*given) + bias).view(2, 3, N))


@pytest.mark.parametrize("m", [1, M])
@pytest.mark.parametrize("gemm", [BLOCKS, ROWS])
def test_one_block_means_the_same_either_way_so_either_record_serves(m, gemm):
    a, weight, a_scales, scales = given = factors(m, 64, 128)
    assert_rounded(
        serving(replace(gemm, n=64, k=128)).scaled_mm(a, weight.T, a_scales, scales.T), exact(*given)
    )


def test_no_other_record_stands_in_for_one_with_block_scales_or_the_reverse():
    a, weight, a_scales, scales = factors()
    with pytest.raises(tuner.MissingRecordError, match="--block-scales --db"):
        serving(ROWS, QUANTISING, replace(ROWS, epilogue="")).scaled_mm(a, weight.T, a_scales, scales.T)
    kernels = serving(BLOCKS, QUANTISING)
    for call in (
        lambda: kernels.scaled_mm(a, weight.T, torch.ones(M, 1), torch.ones(1, N)),
        lambda: kernels.scaled_mm(a.bfloat16(), weight.T, None, torch.ones(1, N)),
        lambda: kernels.matmul(a, weight.T, out_dtype="bfloat16"),
    ):
        with pytest.raises(tuner.MissingRecordError) as caught:
            call()
        assert "block" not in str(caught.value)


def test_without_scale_a_the_activations_are_quantised():
    (_, weight, _, scales), x, kernels = (
        factors(),
        torch.randn(M, K).bfloat16(),
        serving(QUANTISING, BY_TOKEN),
    )
    found = kernels.scaled_mm(x, weight.T, None, scales.T)
    assert_rounded(found, as_quantised(x, 128) @ spread(weight, scales, 128).T)
    for scale in (torch.rand(N), torch.rand(N, 1).T, torch.tensor(0.5), 0.5):
        found = kernels.scaled_mm(x, weight.T, None, scale)
        assert_rounded(found, as_quantised(x, None) @ weight.double().T * scale)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "gptq-one-group", "fp8", "fp8-block", "mxfp4"])
def test_converted_weights_call_the_workload_of_their_scheme(name):
    tensors, weight = quantised(varied(N, K), CONFIGS[name])
    weights, gemm = tuner.convert_weights(tensors, CONFIGS[name]), Gemm(M, N, K, "bfloat16", b_layout="nk")
    gemm = replace(gemm, **scheme_of(CONFIGS[name]).columns("bfloat16"))
    steps = {"bias+relu": torch.relu, "bias": lambda y: y}
    kernels = serving(gemm, *(replace(gemm, epilogue=f"{gemm.epilogue}+{each}".strip("+")) for each in steps))
    x, bias = torch.randn(7, K).bfloat16(), torch.randn(N).bfloat16()
    if gemm.quantise_a:
        expected = as_quantised(x, 128 if gemm.block_scales else None) @ weight.T
    else:
        expected = x.double() @ weight.bfloat16().double().T
    assert_rounded(kernels.linear(x[None], weights), expected[None])
    assert_rounded(kernels.linear(x, weights, bias, activation="relu"), (expected + bias).relu())
    assert_rounded(kernels.matmul(x, weights, epilogue="bias", operands={"bias": bias}), expected + bias)
    assert_rounded(kernels.addmm(bias, x, weights), expected + bias)
    assert kernels.explain("linear", x, weights).gemm == gemm
    assert kernels.linear(x[:0], weights).shape == (0, N)


@pytest.mark.parametrize(("m", "n", "k"), [(0, N, K), (M, 0, K), (M, N, 0)])
def test_empty_calls_need_no_record(m, n, k):
    (a, weight, a_scales, scales), bias = factors(m, n, k), torch.randn(n).bfloat16()
    for x, scale_a in ((a, a_scales), (a.bfloat16(), None)):
        assert torch.equal(serving().scaled_mm(x, weight.T, scale_a, scales.T, bias), bias.expand(m, n))


def test_mistakes_are_named(monkeypatch):
    a, weight, a_scales, scales = factors()
    square = factors(n=K)
    x, kernels = a.bfloat16(), serving(BLOCKS, QUANTISING)
    by_channel, by_block, ordered = (
        tuner.convert_weights(quantised(varied(N, K), CONFIGS[name]).tensors, CONFIGS[name])
        for name in ("fp8", "fp8-block", "gptq-act-order")
    )
    short = replace(by_block, scales=by_block.scales[:1])
    for cause, call in {
        "scale_b is 2x3, .* 3x2 for blocks": lambda: kernels.scaled_mm(a, weight.T, a_scales, scales),
        "with a scale_a of 5x3": lambda: kernels.scaled_mm(a, weight.T, a_scales.T, scales.T),
        "may lack a transpose": lambda: kernels.scaled_mm(square[0], square[1].T, *square[2:]),
        "block scales are read as float32": lambda: kernels.scaled_mm(a, weight.T, a_scales.int(), scales.T),
        "a scale_a of None": lambda: kernels.scaled_mm(x, weight.T, a_scales, scales.T),
        "without scale_a": lambda: kernels.scaled_mm(a, weight.T, None, scales.T),
        "b must have 2 dimensions": lambda: kernels.scaled_mm(x[None], weight.T[None], None, 1),
        "weight.scales must be 2x3, and is 1x3": lambda: kernels.linear(x, short),
        "have their own scales": lambda: kernels.scaled_mm(x, by_channel, None, 1),
        "col_scale2": lambda: kernels.matmul(x, by_channel, epilogue="col_scale", operands={"col_scale": 1}),
        "take no a_prologue": lambda: kernels.matmul(x, ordered, a_prologue="relu"),
        "the weights' K": lambda: kernels.linear(x.repeat(1, 2), ordered),
        "b_layout nk": lambda: kernels.scaled_mm(a, weight.T.contiguous(), a_scales, scales.T),
    }.items():
        with pytest.raises(tuner.TunerError, match=cause):
            call()
    monkeypatch.setattr(server, "gpu_at", lambda device: A100)
    with pytest.raises(tuner.MissingRecordError, match="has no float8 tensor cores"):
        kernels.linear(x, by_channel)
