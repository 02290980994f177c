"""What a race finds, as plain values."""

from dataclasses import dataclass, field
from typing import Any

WRONG = "its result is wrong"  # starts such a contender's cause


@dataclass(frozen=True)
class Result:
    absent: dict[str, str]  # the cause for each contender that was not timed
    # One call's times in µs, by condition (burst, isolated or sustained) and contender.
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)  # the GPU, the floor and each contender's error
    fault: str = ""  # why the race as a whole failed, if it did


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
