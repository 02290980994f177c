"""Checks any schedule of any workload in the emulator, on data that shows a fault."""

import numpy as np

from tests.rules.mma import calls
from tests.support import reference
from tuner.compiler.build import source_of
from tuner.hardware import H100
from tuner.workload import CHAINED, HALVES, is_integer, packing, scaling
from tuner.workload.gemm import operations_of

_INEXACT = {"div", "sqrt", "rsqrt", "pow", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid"}
_TOLERANCE = 2**-7  # one place of a bfloat16


def is_exact(gemm):
    return not operations_of(gemm) & _INEXACT


def data_for(gemm):
    """Exact sums, large enough to need rounding and small enough that few results saturate."""
    data = calls.whole_numbers(gemm)
    is_one_sum = is_exact(gemm) and not (gemm.chain or gemm.is_quantised)
    if gemm.quantise_a:
        data.a = _quantised_exactly(data.a, scaling.BLOCK if gemm.block_scales else gemm.k)
    elif gemm.symmetric:  # both factors grow, and the diagonal adds up squares
        data.a *= 3
    elif is_one_sum and gemm.dtype in HALVES and gemm.compute_dtype == "float32":
        data.a *= 37
    elif is_one_sum and gemm.compute_dtype == "tf32":
        data.a *= 1367
    for name in {packing.SCALES, CHAINED} & set(data.extras):
        data.extras[name] = data.extras[name] / 64
    for name in {scaling.A_SCALES, scaling.B_SCALES} & set(data.extras):
        data.extras[name] = (data.extras[name] + 4) / 8
    if is_integer(gemm.dtype) and gemm.out_dtype == "float16":
        data.extras |= {
            each.name: data.extras[each.name] / 8 for each in gemm.extras if not is_integer(each.dtype)
        }
    if gemm.required_numbers:  # epsilon is under a root
        data.numbers = {name: abs(number) for name, number in data.numbers.items()}
    if is_integer(gemm.out_dtype) and gemm.out_dtype != "int32":
        data.numbers = {name: number / 8192 for name, number in data.numbers.items()}
    return data


def _quantised_exactly(a, block):
    """Each block's largest is 448 times a power of two, and its neighbours have other powers."""
    rows, columns = np.indices(a.shape)
    return np.where(columns % block == rows % block, 7, a) * 2.0 ** -((rows + columns // block) % 3)


def check_source(emulator, gemm, source, **placement):
    """Raises `KernelFault` or `AssertionError` unless the kernel gives the reference's result."""
    data, tolerance = data_for(gemm), 0 if is_exact(gemm) else _TOLERANCE
    found = calls.run(emulator, gemm, source, data, **placement).astype(np.float64)
    expected = reference.result(gemm, data.a, data.b, data.extras, data.numbers).astype(np.float64)
    assert np.isfinite(expected).mean() > 0.99, "poison would pass for a result"
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    for name, expected in reference.next_outputs(gemm, found, data.extras).items():
        rtol = 1e-6 * (expected.dtype == np.float32)
        np.testing.assert_allclose(data.written[name].astype(np.float64), expected.astype(np.float64), rtol)


def check_schedule(emulator, gemm, schedule, gpu=H100):
    placement = {} if schedule.as_dict().get("any_pitch", 1) else {"padding": 0}
    check_source(emulator, gemm, source_of(gemm, schedule, gpu), **placement)
