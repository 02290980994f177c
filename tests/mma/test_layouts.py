"""Fragment layouts and swizzles are one-to-one, and ldmatrix meets no bank conflict."""

import itertools

import pytest

from tuner.intrinsics.mma import LANES, MMAS, a_row_start, accumulator_element, b_ldmatrix, b_row_start
from tuner.rules.mma.swizzle import Swizzle
from tuner.workload import byte_width

ROW_BYTES = [16, 32, 64, 128, 256, 512, 1024]


def held(element, slots):
    return sorted(element(lane, slot) for lane in range(LANES) for slot in range(slots))


def matrix(rows, columns):
    return list(itertools.product(range(rows), range(columns)))


@pytest.mark.parametrize("mma", MMAS.values(), ids=list(MMAS))
def test_a_warp_holds_each_element_of_each_fragment_once(mma):
    assert held(mma.a_element, 4 * mma.register_slots) == matrix(16, mma.k)
    assert held(mma.b_element, 2 * mma.register_slots) == matrix(mma.k, 8)
    assert held(accumulator_element, 4) == matrix(16, 8)


def row_starts(mma, operand):
    """Each lane's (row, byte), the rows and bytes that they cover, and whether the rows come in pairs."""
    if operand == "a":
        starts, pairs = [a_row_start(mma, lane) for lane in range(LANES)], False
    else:
        ldmatrix = b_ldmatrix(mma, operand)
        starts, pairs = [b_row_start(mma, ldmatrix, lane) for lane in range(LANES)], ldmatrix.splits_bytes
    width = byte_width(mma.operand)
    extent = (mma.k, 16 * width) if operand == "kn" else (16, mma.k * width)
    return [(row, column * width) for row, column in starts], extent, pairs


@pytest.mark.parametrize("operand", ["a", "kn", "nk"])
@pytest.mark.parametrize("mma", MMAS.values(), ids=list(MMAS))
def test_ldmatrix_reads_its_whole_tile_without_a_bank_conflict(mma, operand):
    starts, (rows, tile_bytes), rows_in_pairs = row_starts(mma, operand)
    assert sorted(starts) == list(itertools.product(range(rows), range(0, tile_bytes, 16)))
    for row_bytes in (size for size in ROW_BYTES if size >= tile_bytes):
        swizzle = Swizzle(row_bytes, rows_in_pairs)
        for top, left, first_lane in itertools.product(
            (0, rows), range(0, row_bytes, tile_bytes), (0, 8, 16, 24)
        ):
            offsets = (swizzle.offset(top + row, left + byte) for row, byte in starts[first_lane:][:8])
            assert sorted(offset % 128 for offset in offsets) == list(range(0, 128, 16))


@pytest.mark.parametrize("rows_in_pairs", [False, True])
@pytest.mark.parametrize("row_bytes", ROW_BYTES)
def test_a_swizzle_permutes_whole_chunks_and_repeats(row_bytes, rows_in_pairs):
    swizzle = Swizzle(row_bytes, rows_in_pairs)
    offsets = {place: swizzle.offset(*place) for place in matrix(32, row_bytes)}
    assert sorted(offsets.values()) == list(range(32 * row_bytes))
    for (row, byte), offset in offsets.items():
        odd_rows, odd_bytes = row % swizzle.row_period, byte % swizzle.line_bytes
        assert offset == offsets[row, byte - byte % 16] + byte % 16
        assert offset == offsets[odd_rows, odd_bytes] + (row - odd_rows) * row_bytes + byte - odd_bytes
