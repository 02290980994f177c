"""RMSNorm ahead of the product, and B in separate parts: through every check, and as users call them."""

from dataclasses import replace

import pytest

import tuner
from tests.gpu.test_kernels import failures
from tests.support.kinds import (
    FOLDED_NORMS,
    NORMS_AND_PARTS,
    QUANTISERS,
    SPLIT_NORMS,
    mma_schedules,
    wgmma_schedules,
)
from tuner.search.safe import SAFE_SCHEDULE
from tuner.workload import Gemm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("gemm", NORMS_AND_PARTS + QUANTISERS, ids=str)
def test_both_families(jobs, gpu, gemm):
    schedules = [SAFE_SCHEDULE, *mma_schedules(gemm, gpu), *wgmma_schedules(gemm, gpu)]
    assert failures(jobs, {gemm: schedules}) == []


@pytest.mark.parametrize("m", [1, 2, 16, 2200])
def test_a_folded_norm(jobs, gpu, m):
    if not gpu.has("wgmma"):
        pytest.skip("needs Hopper")
    assert failures(jobs, {replace(gemm, m=m): [schedule] for gemm, schedule in FOLDED_NORMS}) == []


@pytest.mark.parametrize("m", [1, 23, 64])
def test_a_split_norm(jobs, gpu, m):
    if not gpu.has("wgmma"):
        pytest.skip("needs Hopper")
    assert failures(jobs, {replace(gemm, m=m): [schedule] for gemm, schedule in SPLIT_NORMS}) == []


@pytest.mark.parametrize("fix", [{}, {"fold_norm": 1}], ids=["any", "folded"])
def test_a_call_with_lists_and_odd_strides(tmp_path, gpu, fix):
    torch = pytest.importorskip("torch")
    if fix and not gpu.has("wgmma"):
        pytest.skip("needs Hopper")
    sizes, prologue = (256, 64, 128), "rms_norm+col_scale(float16)"
    with_bias = Gemm(16, 448, 512, b_layout="nk", b_parts=sizes, epilogue="bias")
    with_norm = Gemm(16, 448, 512, b_layout="nk", b_parts=sizes, a_prologue=prologue)
    with_sum = Gemm(16, 256, 512, b_layout="nk", a_prologue=f"residual+{prologue}")
    tuner.tune([with_bias], db=tmp_path / "db", trials=4)
    tuner.tune([with_norm, with_sum], db=tmp_path / "db", trials=4, fix=fix)
    kernels = tuner.load(tmp_path / "db")
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(*shape, device="cuda").half()

    def check(found, expected):
        torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=2e-3 * expected.std().item())

    weights = [random(size, 512 + 8 * index)[:, :512] for index, size in enumerate(sizes)]
    biases, whole = [random(size) for size in sizes], torch.cat(weights).double()
    for rows in (1, 16, 300):
        x = random(rows, 512)
        check(kernels.linear(x, weights, biases), x.double() @ whole.T + torch.cat(biases))

    def normalised(x, scale):
        operands = {"a_col_scale": scale, "a_eps": 1e-6}
        return kernels.matmul(x, [each.T for each in weights], a_prologue=prologue, operands=operands)

    x, scale = (random(16, 513) * 10_000)[:, 1:], random(1024)[::2]  # the squares overflow float16
    x[3] = 0
    expected = torch.nn.functional.rms_norm(x.double(), [512], scale.double(), 1e-6) @ whole.T
    check(normalised(x, scale), expected)
    assert torch.equal(normalised(x, scale), normalised(x.contiguous(), scale.contiguous()))

    def summed(x, term, scale):
        operands = {"a_residual": term, "a_col_scale": scale, "a_eps": 1e-6}
        return kernels.matmul(x, weights[0].T, a_prologue=with_sum.a_prologue, operands=operands)

    for term in (random(512, 16).T * 10_000, random(16, 520)[:, 8:], random(512).expand(16, 512)):
        expected = torch.nn.functional.rms_norm(x.double() + term, [512], scale.double(), 1e-6)
        check(found := summed(x, term, scale), expected @ whole[:256].T)
        assert torch.equal(found, summed(x.contiguous(), term.contiguous(), scale.contiguous()))
