import pytest

from tuner.errors import InputError
from tuner.shapes import m_ranges, read_shapes
from tuner.workload import Gemm


@pytest.mark.parametrize(
    ("given", "ends"),
    [
        ("1..8192", [(1, 8192)]),
        ("0..5", [(1, 5)]),
        (" 2048, 1 ,16 .. 20,21,18", [(1, 1), (16, 21), (2048, 2048)]),
        (range(2**31), [(1, 2**31 - 1)]),
        (range(8, 25, 8), [(8, 8), (16, 16), (24, 24)]),
        ([3, 1, 2, 2], [(1, 3)]),
        (7, [(7, 7)]),
    ],
)
def test_ranges_are_sorted_and_joined(given, ends):
    assert [(each.start, each[-1]) for each in m_ranges(given)] == ends


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *((text, "such as 1..8192") for text in ("", "1-8", "1...8", "1..", "4k", "-1", "1,024", "1,,2")),
        ("9..3", "ends before it starts"),
        ("0", "from 1 to"),
        ("1..2147483648", "from 1 to"),
        ([], "holds no size"),
        (range(0), "holds no size"),
        ([1.5], "whole number"),
        (True, "whole number"),
    ],
)
def test_anything_else_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        m_ranges(given)


def test_shapes_that_differ_only_in_m_become_one():
    (gemm,) = read_shapes(["64x32", "5x64x32", "9x64x32"], {}, print, any_m=True)
    assert (gemm, gemm.count) == (Gemm(1, 64, 32), 3)
