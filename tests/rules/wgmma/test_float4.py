"""Float4 weights in the emulator."""

import ml_dtypes
import numpy as np
import pytest

from tests.rules.mma.calls import Data, check
from tests.support import reference
from tuner.compiler.build import build
from tuner.hardware import H100
from tuner.plan import Kernel
from tuner.rules.wgmma.decisions import Decisions
from tuner.workload import HALVES, Gemm, packing

VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def every_scale(dtype):
    """All under which no weight overflows, in the order of their bits."""
    with np.errstate(all="ignore"):
        scales = np.arange(2**16, dtype=np.uint16).view(reference.TYPES[dtype]).astype(np.float64)
        return scales[np.abs(scales) * 6 <= float(ml_dtypes.finfo(reference.TYPES[dtype]).max)]


def weights_under(emulator, dtype, scales):
    """Checks every code under each scale, and each at every place of a packed word."""
    gemm = Gemm(32, len(scales), 32, dtype, b_dtype="mxfp4", out_dtype="float32")
    codes = (np.arange(gemm.k)[:, None] * 7 + np.arange(gemm.n)) % 16
    data = Data(np.eye(gemm.k), codes, {packing.SCALES: scales[None]})
    return check(emulator, gemm, Decisions(32, 64, 64, 2, swap=1, store=1), data)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_code_is_scaled_and_rounded_once(emulator, dtype):
    scales = every_scale(dtype)
    subnormal, spread, largest = scales[:16], scales[::127], scales.max()
    weights = weights_under(emulator, dtype, np.array([*[1] * 16, *subnormal, *spread, largest, -largest]))
    assert weights[0, :16].tolist() == VALUES


def test_a_long_step_may_share_its_tiles_in_a_cluster(emulator):
    gemm = Gemm(5, 136, 768, "bfloat16", b_dtype="mxfp4", out_dtype="float32")
    decisions = Decisions(16, 64, 256, 2, swap=1, cluster_n=2)
    assert isinstance(kernel := build(gemm, decisions.schedule, H100), Kernel), kernel
    check(emulator, gemm, decisions)


def test_k_may_end_within_a_step(emulator):
    gemm = Gemm(5, 136, 2880, "bfloat16", b_dtype="mxfp4", epilogue="bias", out_dtype="float32")
    check(emulator, gemm, Decisions(16, 64, 512, 3, swap=1, cluster_k=2))
