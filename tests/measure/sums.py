"""The reference's `multiply` against NumPy, on any device."""

from contextlib import ExitStack

import numpy as np

from tests.support import reference
from tuner.measure import reference as on_device
from tuner.measure.program import dense
from tuner.plan import ceil_div

DTYPES = "bfloat16", "float16", "float32", "float8_e4m3fn", "int8"
# Each size ends inside a tile, a warp's part of it, and an instruction.
PRODUCTS, M, N, K, FIRST_ROW = 2, 104, 171, 37, 3


def _factor(device, owner, dtype, shape, is_transposed, is_exact):
    """A matrix of whole numbers on the device, and each of its parts."""
    random = np.random.default_rng(shape)
    low = random.integers(-6, 7, (PRODUCTS, *shape))
    high = low + (not is_exact) * random.integers(0, 4, low.shape)
    stored = np.stack([each.mT if is_transposed else each for each in (low, high)])
    content = stored.astype(reference.TYPES[dtype]).tobytes()
    device.write(address := device.allocate(len(content), owner), content)
    matrix = dense(address, dtype, *stored.shape[-2:], is_transposed)
    middle = (low + high) / 2
    parts = middle, middle**2, abs(middle), (high - low) / 2
    return matrix if is_exact else matrix._replace(high=address + len(content) // 2), parts


def assert_exact_sums(harness, dtype, is_transposed):
    device, rows = harness.device, M - FIRST_ROW
    band = on_device._Band(0, PRODUCTS, FIRST_ROW, rows, N)
    blocks = PRODUCTS * ceil_div(rows, on_device._TILE_ROWS) * ceil_div(N, on_device._TILE_COLUMNS)
    for is_a_exact, slack in ((False, (3, 2)), (True, (2, 3))):
        with ExitStack() as owner:
            a, a_parts = _factor(device, owner, dtype, (M, K), is_transposed, is_a_exact)
            b, b_parts = _factor(device, owner, dtype, (K, N), is_transposed, not is_a_exact)
            sums = device.allocate(8 * PRODUCTS * rows * N, owner)
            for of_a, of_b in ((0, 0), (1, 1), slack):
                harness.run("multiply", blocks, (a, b, of_a, of_b, band, K, sums, 0))
                found = np.frombuffer(device.read(sums, 8 * PRODUCTS * rows * N)).reshape(PRODUCTS, rows, N)
                np.testing.assert_array_equal(found, a_parts[of_a][:, FIRST_ROW:] @ b_parts[of_b])
