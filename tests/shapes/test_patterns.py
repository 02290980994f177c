"""Regular expressions must mean the same on every Python that we support."""

import re
from pathlib import Path

import tuner

_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\(\?>|\(|\)(?:[*+?]|\{[\d,]+\})\+|\)")


def unsafe_groups(line):
    """Before Python 3.11.5, a possessive group keeps what its failed last round took, unless it is atomic."""
    opened = []
    for part in _PARTS.findall(line):
        if part.startswith("("):
            opened.append(part)
        elif part.startswith(")") and opened and opened.pop() == "(" and part != ")":
            yield line.strip()


def test_the_check_tells_the_two_kinds_apart():
    assert list(unsafe_groups(r'(?:[^")]*+"(a|b)")*+'))
    assert not list(unsafe_groups(r'(?>[^"(]*+"(?:a|b)")*+'))


def test_every_possessive_group_is_atomic():
    lines = (
        line for path in Path(tuner.__file__).parent.rglob("*.py") for line in path.read_text().split("\n")
    )
    assert [found for line in lines for found in unsafe_groups(line)] == []
