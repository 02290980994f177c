"""Count the distinct shapes of lists."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tuner.errors import InputError
from tuner.shapes.limits import MAX_SHAPES
from tuner.workload import Gemm
from tuner.workload.columns import MAX_COUNT
from tuner.workload.gemm import resized

_TOO_MANY = f"more distinct shapes than the limit of {MAX_SHAPES:,}"


class LimitError(InputError):
    """An error that ends the reading, since every further row would repeat it."""


class Merger:
    """Adds up repeated shapes. Lists have few kinds, so a shape is its sizes and its kind's number."""

    def __init__(self) -> None:
        self._kinds: dict[Gemm, int] = {}
        self._counts: dict[tuple[int, int, int, int, int], int] = {}
        self._most_m: dict[tuple[int, int, int, int, int], int] = {}
        self._first_m: dict[tuple[int, int, int, int, int], int] = {}
        self._spare_calls = Counter[tuple[int, int, int, int, int]]()

    def kind_of(self, gemm: Gemm) -> int:
        return self._kinds.setdefault(replace(gemm, m=1, n=1, k=1, batch=1), len(self._kinds))

    def add(
        self, kind: int, m: int, n: int, k: int, batch: int, count: int, most_m: int | None = None
    ) -> None:
        key = kind, m, n, k, batch
        if most_m is None:
            self._most_m.pop(key, None)
        elif key not in self._counts:
            self._most_m[key] = most_m
        self._counts[key] = total = self._counts.get(key, 0) + count
        if total > MAX_COUNT:
            raise LimitError(f"the counts of this shape add up to more than {MAX_COUNT}")

    def extend_down(self, kind: int, m: int, n: int, k: int, batch: int, first_m: int) -> None:
        """Makes an added shape stand for every M from `first_m` to its own."""
        key = kind, m, n, k, batch
        self._first_m[key] = min(first_m, self._first_m.get(key, m))

    def set_aside(self, kind: int, m: int, n: int, k: int, batch: int, count: int) -> None:
        """Makes so many of an added shape's calls spare."""
        self._spare_calls[kind, m, n, k, batch] += count

    def check_limit(self) -> None:
        if len(self._counts) > MAX_SHAPES:
            raise LimitError(f"there are {_TOO_MANY}")

    def gemms(self) -> list[Gemm]:
        kinds = list(self._kinds)
        return [resized(kinds[key[0]], *key[1:], count) for key, count in self._counts.items()]

    def most_m(self) -> dict[Gemm, int]:
        """That of each shape whose rows all have one."""
        return self._by_shape(self._most_m)

    def first_m(self) -> dict[Gemm, int]:
        return self._by_shape(self._first_m)

    def spare_calls(self) -> dict[Gemm, int]:
        return self._by_shape(self._spare_calls)

    def _by_shape(self, numbers: Mapping[tuple[int, int, int, int, int], int]) -> dict[Gemm, int]:
        kinds = list(self._kinds)
        return {resized(kinds[key[0]], *key[1:], 1): number for key, number in numbers.items()}


def at_each_m(ranges: Mapping[Gemm, Sequence[range]]) -> list[Gemm]:
    if sum(len(sizes) for own in ranges.values() for sizes in own) > MAX_SHAPES:
        raise InputError(f"--m makes {_TOO_MANY}")
    pairs = ((gemm, m) for gemm, own in ranges.items() for sizes in own for m in sizes)
    return [resized(gemm, m, gemm.n, gemm.k, gemm.batch, gemm.count) for gemm, m in pairs]
