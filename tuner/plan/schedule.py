"""A schedule: the named decisions of one rule."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FOLD_NORM = "fold_norm"  # the decision by which a product normalises A itself, with no first kernel


@functools.lru_cache(maxsize=4096)
def _pair(name: str, value: int) -> tuple[str, int]:
    """A shared (name, value) pair, which spares a search most of its objects and their collection."""
    return name, int(value)


@dataclass(frozen=True, order=True)
class Schedule:
    rule: str
    decisions: tuple[tuple[str, int], ...]  # sorted by name

    @staticmethod
    def of(rule: str, decisions: Mapping[str, int]) -> "Schedule":
        return Schedule(rule, tuple(map(_pair, names := sorted(decisions), map(decisions.get, names))))

    def as_dict(self) -> dict[str, int]:
        return dict(self.decisions)

    def but(self, **changes: int) -> "Schedule":
        return Schedule.of(self.rule, self.as_dict() | changes)

    @property
    def folds_norm(self) -> bool:
        return (FOLD_NORM, 1) in self.decisions

    def to_json(self) -> dict[str, Any]:
        return {"rule": self.rule, **self.as_dict()}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Schedule":
        return Schedule.of(data["rule"], {name: value for name, value in data.items() if name != "rule"})

    @property
    def key(self) -> str:
        return json.dumps(self.to_json(), separators=(",", ":"))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The cached hash, since a search looks schedules up a million times."""
        return hash((self.rule, self.decisions))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without the hash, which differs from process to process."""
        return Schedule, (self.rule, self.decisions)

    def __str__(self) -> str:
        return " ".join((self.rule, *(f"{name}={value}" for name, value in self.decisions)))
