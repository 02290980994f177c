import pytest

from tuner.errors import InputError
from tuner.workload import Gemm


def test_the_key_leaves_out_defaults_and_count():
    assert Gemm(1, 2, 3, "fp16", out_dtype="half", count=7).key == '{"k":3,"m":1,"n":2}'
    assert Gemm(1, 2, 3, "int8", b_layout="NK").key == '{"b_layout":"nk","dtype":"int8","k":3,"m":1,"n":2}'


def test_every_column_but_count_changes_the_key():
    changes = {"m": 9, "n": 9, "k": 9, "dtype": "bfloat16", "b_dtype": "int8", "group_size": 128}
    changes |= {"compute_dtype": "float16", "a_layout": "km", "b_layout": "nk", "batch": 2}
    changes |= {"out_dtype": "float32", "epilogue": "bias+relu"}
    gemms = [Gemm(**{"m": 1, "n": 2, "k": 3, column: value}) for column, value in changes.items()]
    assert set(changes) == set(gemms[0].columns()) - {"count"}
    assert len({gemm.key for gemm in [Gemm(1, 2, 3), *gemms]}) == len(changes) + 1
    assert [Gemm.from_key(gemm.key) for gemm in gemms] == gemms


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m": 0}, "m must be from 1"),
        ({"n": 2**31}, "n must be from 1"),
        ({"k": 1.5}, "k must be a whole number"),
        ({"m": True}, "m must be a whole number"),
        ({"dtype": "float17"}, "unknown dtype 'float17'"),
        ({"b_layout": "tn"}, "b_layout must be one of kn, nk"),
        ({"epilogue": "bias+"}, "an epilogue step must be one of"),
    ],
)
def test_bad_values_are_named(change, message):
    with pytest.raises(InputError, match=message):
        Gemm(**{"m": 1, "n": 1, "k": 1, **change})
