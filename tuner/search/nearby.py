"""The winners of the tuned shapes that lie nearest to a workload."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from tuner.plan import Schedule
from tuner.rules.families import FAMILIES, family_of
from tuner.search.space import Space
from tuner.workload import Gemm

NEAREST = 8
# Distances are in doublings of M, N, K and the batch, added up.
OTHER_KIND = 1.0  # for any other difference, such as in types or epilogue
FARTHEST = 4.0


class _Place(NamedTuple):
    sizes: tuple[float, ...]
    kind: frozenset[tuple[str, object]]

    def distance(self, other: "_Place") -> float:
        apart = sum(abs(first - second) for first, second in zip(self.sizes, other.sizes, strict=True))
        return apart + OTHER_KIND * (self.kind != other.kind)


class Winners:
    """Of one card. Threads may share it."""

    def __init__(self, known: Iterable[tuple[Gemm, Schedule]] = ()) -> None:
        self._known: dict[tuple[Gemm, str], tuple[_Place, Schedule]] = {}
        for gemm, schedule in known:
            self.add(gemm, schedule)

    def add(self, gemm: Gemm, schedule: Schedule) -> None:
        if schedule.rule in FAMILIES:
            self._known[gemm, schedule.rule] = _place(gemm), schedule

    def near(self, space: Space) -> list[Schedule]:
        """Each made to fit the space, the nearest first."""
        here = _place(space.gemm)
        others = (
            (here.distance(place), schedule)
            for (gemm, rule), (place, schedule) in self._known.copy().items()
            if rule in space.families and gemm != space.gemm
        )
        nearest = [schedule for far, schedule in heapq.nsmallest(NEAREST, others) if far <= FARTHEST]
        fitted = (space.conformed(family_of(each).completed(each)) for each in nearest)
        return list(dict.fromkeys(filter(None, fitted)))


def _place(gemm: Gemm) -> _Place:
    kind = frozenset(option for option in gemm.options().items() if option[0] != "batch")
    return _Place(tuple(map(math.log2, (gemm.m, gemm.n, gemm.k, gemm.batch))), kind)
