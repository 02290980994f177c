"""Which M stand for a range in a report."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from random import Random

from tuner.errors import InputError
from tuner.shapes.m_ranges import m_ranges

DEFAULT_SAMPLES = 8


@dataclass(frozen=True)
class Sampling:
    m: str  # as `--m` takes it
    samples: int = DEFAULT_SAMPLES  # random M, for each family
    switches: int | None = None  # the most, for each family
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("samples", "switches"):
            if (count := getattr(self, name) or 0) < 0:
                raise InputError(f"{name} must be 0 or more, not {count}")
        m_ranges(self.m)

    @functools.cached_property
    def ranges(self) -> list[range]:
        return m_ranges(self.m)

    @property
    def parts(self) -> list[range]:
        """The ranges as they are named, before those that touch are joined."""
        return [sizes for part in self.m.split(",") for sizes in m_ranges(part)]

    @property
    def single_m(self) -> list[int]:
        """The values of M that are named alone, even where they touch others."""
        return sorted({sizes.start for sizes in self.parts if len(sizes) == 1})

    def covers(self, m: int) -> bool:
        return any(m in sizes for sizes in self.ranges)

    def sizes(
        self, edges: Iterable[int], tuned: Iterable[int], record_m: Callable[[int], object]
    ) -> dict[int, bool]:
        """Each M in ascending order, and whether it is there only as a side of a switch or a range's end.

        The record that serves, which `record_m` names, can change only after one of `edges`.
        """
        inside = [m for m in sorted(edges) if self.covers(m) and self.covers(m + 1)]
        switches = [m for m in inside if record_m(m) != record_m(m + 1)]
        sides = [m + side for m in _spread(switches, self.switches) for side in (0, 1)]
        sides += [m for sizes in self.ranges for m in (sizes[0], sizes[-1])]
        taken = {*tuned, *sides, *self.single_m}
        drawn = random_m(self.ranges, self.samples, self.seed, logarithmic=True, without=taken)
        chosen = dict.fromkeys(sides, True) | dict.fromkeys([*self.single_m, *drawn], False)
        return dict(sorted(chosen.items()))


def random_m(
    ranges: Sequence[range], count: int, seed: int, *, logarithmic: bool, without: Collection[int] = ()
) -> list[int]:
    """Distinct values of M in the order of the draw, or all there are if those are no more."""
    barred = {m for m in without if any(m in sizes for sizes in ranges)}
    if sum(map(len, ranges)) - len(barred) <= count:
        return [m for sizes in ranges for m in sizes if m not in barred]
    random, drawn = Random(seed), dict[int, None]()
    weights = [math.log(sizes.stop / sizes.start) if logarithmic else len(sizes) for sizes in ranges]
    while len(drawn) < count:
        (sizes,) = random.choices(ranges, weights)
        share = random.random()
        start, stop = sizes.start, sizes.stop
        m = int(start * (stop / start) ** share) if logarithmic else sizes[int(share * len(sizes))]
        if m in sizes and m not in barred:
            drawn[m] = None
    return list(drawn)


def _spread(values: list[int], most: int | None) -> list[int]:
    if most is None or len(values) <= most:
        return values
    return [values[(2 * index + 1) * len(values) // (2 * most)] for index in range(most)]
