"""What the reader of any format hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Row:
    """One shape. `values` holds, under our column names, only what the file says about it."""

    line: int
    values: dict[str, Any]


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be read. It is a value, so that reading goes on and one error can list several."""

    line: int
    cause: str
