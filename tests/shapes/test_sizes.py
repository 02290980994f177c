import pytest

from tuner.errors import InputError
from tuner.shapes import parse_size
from tuner.shapes.sizes import parse_whole


@pytest.mark.parametrize("text", ["1x20x300", "1X20X300", "1×20×300", " 1 x 20 x 300 "])
def test_a_size_is_m_then_n_then_k(text):
    assert parse_size(text) == (1, 20, 300)


@pytest.mark.parametrize(
    "text", ["", "4x4", "4x4x4x4", "0x4x4", "4x-4x4", "4.5x4x4", f"4x4x{2**31}", "4²x4x4"]
)
def test_a_bad_size_is_quoted_in_the_error(text):
    with pytest.raises(InputError) as error:
        parse_size(text)
    assert text in str(error.value)


@pytest.mark.parametrize(
    "text",
    ["4096", "+4096", "4096.0", "4096.000", "4,096", "4,096.00", "4 096", "4\xa0096", "4'096", "4.096e+03"],
)
def test_spellings_of_a_number(text):
    assert parse_whole("m", text) == 4096


@pytest.mark.parametrize(
    "text",
    ["4.096", "4.000", "4.5", "40,96", "4,0", "1.05E+06", "1.55e1", "4k", "0x10", "nan", "2**12", "9" * 5000],
)
def test_a_doubtful_number_is_refused(text):
    with pytest.raises(InputError, match=r"^m "):
        parse_whole("m", text)


def test_a_comma_may_be_decimal_where_it_is_not_the_delimiter():
    assert parse_whole("m", "4096,00", decimal_comma=True) == 4096
    assert parse_whole("m", "512,000") == 512_000
    with pytest.raises(InputError, match="ambiguous"):
        parse_whole("m", "512,000", decimal_comma=True)
