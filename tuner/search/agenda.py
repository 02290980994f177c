"""Which shapes of a list get a whole search, in what order, and with how much of the time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tuner.hardware import Gpu
from tuner.measure.floor import floor_us
from tuner.search.brief import BRIEF_TRIALS
from tuner.workload import Gemm

LONG_LIST = 64  # shapes; a shorter list takes minutes even with a whole search for each
CROWD = 6  # more M than this of one (N, K), in a long list, share one whole search
LEAST_SEARCH_S = 4.0  # a shorter one would spend most of its time on ranking and on its final
LEAST_DISTANCE = 0.01  # from the floor, as a share of the time
OFFER_REACH = 2.0  # the factor in M within which a whole search's winner is tried


class Standing(NamedTuple):
    """A shape after its first search."""

    time_us: float | None
    measured: int
    is_over: bool  # a whole search has nothing left to try

    @property
    def is_begun(self) -> bool:
        """Whether it has had some of a whole search. The winners that it was offered add a few trials too."""
        return self.measured > (BRIEF_TRIALS if self.is_over else 2 * BRIEF_TRIALS)


def groups_of(gemms: Iterable[Gemm]) -> list[list[Gemm]]:
    """Those that differ only in M."""
    groups = defaultdict(list)
    for gemm in gemms:
        groups[gemm.any_m].append(gemm)
    return list(groups.values())


def most_needed_first(gemms: Sequence[Gemm], gpu: Gpu) -> list[Gemm]:
    """By least total time. Each group's heaviest goes ahead, since its record serves the other M too."""
    ranked = sorted(gemms, key=lambda gemm: gemm.count * floor_us(gemm, gpu), reverse=True)
    return list(dict.fromkeys([*(group[0] for group in groups_of(ranked)), *ranked]))


def expected_saving_us(gemm: Gemm, time_us: float, gpu: Gpu) -> float:
    return gemm.count * max(time_us - floor_us(gemm, gpu), LEAST_DISTANCE * time_us)


class Agenda:
    """With `thorough`, every shape gets a whole search. Otherwise those in `singled_out` still do."""

    def __init__(
        self, standings: Mapping[Gemm, Standing], gpu: Gpu, thorough: bool, singled_out: Collection[Gemm]
    ) -> None:
        self._standings = standings
        savings = {
            g: expected_saving_us(g, each.time_us, gpu) for g, each in standings.items() if each.time_us
        }
        self._savings = dict.fromkeys(standings, max(savings.values(), default=1.0)) | savings
        self.offers: dict[Gemm, Gemm] = {}  # for each shape, the one whose winner it tries
        spared: set[Gemm] = set()
        for group in groups_of(standings):
            served = [gemm for gemm in group if gemm in savings]
            if served and not thorough and len(standings) > LONG_LIST and len(group) > CROWD:
                leader = max(served, key=self._claim)
                others = [gemm for gemm in served if gemm != leader and gemm not in singled_out]
                spared.update(others)
                self._offer_within(group, {gemm for gemm in others if not standings[gemm].is_begun})
        whole = (gemm for gemm in standings if gemm not in spared)
        self.searches = sorted(
            whole, key=lambda gemm: (gemm not in savings, self._savings[gemm]), reverse=True
        )
        self._shares, waiting_us = {}, 0.0
        for gemm in reversed(self.searches):
            self._shares[gemm] = self._savings[gemm] / (waiting_us + self._savings[gemm])
            waiting_us += 0.0 if standings[gemm].is_over else self._savings[gemm]

    def seconds_for(self, gemm: Gemm, left_s: float) -> float:
        """Its share, among the searches that have not started, of the cards' time that is left."""
        return max(self._shares[gemm] * left_s, LEAST_SEARCH_S)

    def _offer_within(self, group: Sequence[Gemm], takers: Collection[Gemm]) -> None:
        """From the nearest with a whole search, so that a later run makes the same offers, whoever leads."""
        givers = [gemm for gemm in group if gemm not in takers]
        for taker in filter(takers.__contains__, group):
            factors = {(max(each.m / taker.m, taker.m / each.m), each.m): each for each in givers}
            if (nearest := min(factors))[0] <= OFFER_REACH:
                self.offers[taker] = factors[nearest]

    def _claim(self, gemm: Gemm) -> tuple[int, float]:
        """A search that an earlier run began keeps the lead, though it has left less to save."""
        standing = self._standings[gemm]
        return standing.measured if standing.is_begun else 0, self._savings[gemm]
