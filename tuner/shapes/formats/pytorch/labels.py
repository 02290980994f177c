"""Mends a trace's labels. PyTorch does not escape their quotes, and one such spoils the whole file's JSON.

Labels are the names of `record_function` and of Python's frames, where compiled code has its source text.
"""

import re
from collections.abc import Iterable, Iterator

_LONGEST = 2**14
_EVENT = '"ph":'
_VALID = r'(?>[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"\s*+[,}]'
_BROKEN = re.compile(
    rf'({_EVENT} "X",\s++"cat": "(?:python_function|(?:gpu_)?user_annotation)",\s++"name": ")(?!{_VALID})'
    rf'(?:(?!{_EVENT}).){{1,{_LONGEST}}}?(?=",\s++"pid": )',
    re.DOTALL,
)


def without_broken_labels(blocks: Iterable[str]) -> Iterator[str]:
    """The text, with an empty name for each label that is no JSON string."""
    held = ""
    for block in blocks:
        text = held + block
        start = text.rfind(_EVENT, max(len(text) - _LONGEST, 0))  # of an event that may go on
        end = start if start >= 0 else max(len(text) - len(_EVENT), 0)
        yield _BROKEN.sub(r"\1", text[:end])
        held = text[end:]
    yield _BROKEN.sub(r"\1", held)
