"""The legal schedules of one workload, and the moves between them."""

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random

from tuner.hardware import Gpu
from tuner.measure.floor import is_power_limited
from tuner.plan import Schedule, ceil_div
from tuner.plan.schedule import FOLD_NORM
from tuner.rules.composition import SECOND_PREFIX
from tuner.rules.experts import decisions as layer
from tuner.rules.families import family_of
from tuner.rules.family import Family, Footprint, Knobs
from tuner.rules.layer_products import products_of
from tuner.search.constraint import FREE, Constraint
from tuner.search.estimate import estimate
from tuner.workload import Gemm

_SECOND_CHANGE_ODDS = 0.4
_ADJACENT_ODDS = 0.7
_ENOUGH_SEEDS = 24  # of a family, under a constraint
_COMPLETED_SEEDS = 4
_PAIRED_SEEDS = 300  # of each product of an expert layer
MOST_ENUMERATED = 3_000  # combinations, legal or not, which take under a second to rank
_STAGES = "stages", f"{SECOND_PREFIX}stages"
_STAGE_DEPTHS = ("tile_k", "k_steps")
_TILE_SIDES = {"tile_m", "tile_n", "warp_m", "warp_n"}
_TILING = ("tile_m", "tile_n", "warps_m", "warps_n", "warp_m", "warp_n")
_DIVIDING = (*_TILING, "split_k", "cluster_k", "ping_pong")
_ROOMY_SIZE = 256  # from this M and N on, every tile is among the choices
_MOST_STEPS = 24
_EQUALS_FOLLOWED = 4  # of the changes that lead to the same new reasons
_NUMBER = re.compile(r"\d+")


class Space:
    def __init__(
        self, gemm: Gemm, gpu: Gpu, families: Sequence[Family], constraint: Constraint = FREE
    ) -> None:
        self.gemm, self.gpu, self.constraint = gemm, gpu, constraint
        self.is_power_limited = is_power_limited(gemm, gpu)
        self._fixed, able = constraint.as_dict(), constraint.families_among(families)
        self.families = {family.name: family for family in able if not any(family.refusals(gemm, gpu))}
        self._knobs = {
            name: {knob: choices for knob, choices in self._free_knobs(family).items() if len(choices) > 1}
            for name, family in self.families.items()
        }
        self._neighbours: dict[Schedule, list[Schedule]] = {}
        self._footprints: dict[Schedule, Footprint] = {}
        self._legal: dict[Schedule, bool] = {}

    def at(self, m: int) -> "Space":
        return Space(replace(self.gemm, m=m), self.gpu, list(self.families.values()), self.constraint)

    def roughly_at(self, m: int) -> "Space":
        """Returns the space at a nearby M, which shares what is known of footprints and legality."""
        other = self.at(m)
        other._footprints, other._legal = self._footprints, self._legal
        return other

    def random(self, seed: int) -> Random:
        """Returns the workload's own generator, so that its search does not depend on a list's order."""
        return Random(f"{seed} {self.gemm.key}")

    def footprint(self, schedule: Schedule) -> Footprint:
        if schedule not in self._footprints:
            self._footprints[schedule] = family_of(schedule).footprint(self.gemm, schedule, self.gpu)
        return self._footprints[schedule]

    def estimate_us(self, schedule: Schedule) -> float:
        return estimate(self.gemm, self.footprint(schedule), self.gpu).time_us

    def tiling(self, schedule: Schedule) -> tuple[object, ...]:
        """Returns a key that is equal for schedules whose blocks and clusters divide the work alike."""
        return schedule.rule, schedule.folds_norm, *_division(self.footprint(schedule))

    def keeps(self, schedule: Schedule) -> bool:
        """Whether a schedule is of a family that is searched, and has the fixed decisions."""
        return schedule.rule in self.families and self.constraint.holds_for(schedule)

    def is_legal(self, schedule: Schedule) -> bool:
        if schedule not in self._legal:
            self._legal[schedule] = self.keeps(schedule) and not any(self._violations(schedule))
        return self._legal[schedule]

    def seeds(self) -> Iterator[Schedule]:
        for family in self.families.values():
            if self.gemm.is_expert_layer:
                fixed = self._fixed.get(layer.SORT_KERNELS)
                for sort in layer.seed_sorts(self.gemm, family) if fixed is None else (fixed,):
                    yield from filter(self.is_legal, self._paired_seeds(family, sort))
                continue
            seeds = family.seeds(self.gemm, self.gpu)
            yield from self._constrained(seeds) if self.constraint else filter(self.is_legal, seeds)

    def _paired_seeds(self, family: Family, sort: int) -> list[Schedule]:
        """Returns the leading seeds of each of a layer's products, each with the other product's best."""
        if not (sort or family.takes_unsorted_pairs):
            return []
        firsts, seconds = (
            sorted(dict.fromkeys(space.seeds()), key=space.estimate_us)[:_PAIRED_SEEDS]
            for link, constraint in zip(
                products_of(self.gemm, sort > 0), self.constraint.on_links(), strict=True
            )
            for space in [Space(link, self.gpu, [family], constraint)]
        )
        pairs = *itertools.product(firsts, seconds[:1]), *itertools.product(firsts[:1], seconds[1:])
        return [layer.joined(*pair, sort) for pair in pairs]

    def whole(self, seeds: Sequence[Schedule]) -> list[Schedule]:
        """Returns every legal schedule, or none if there are too many. Seeds give the unsearched values."""
        if sum(math.prod(map(len, knobs.values())) for knobs in self._knobs.values()) > MOST_ENUMERATED:
            return []
        combinations = (
            base.but(**dict(zip(self._knobs[rule], values, strict=True)))
            for rule, base in {seed.rule: seed for seed in seeds}.items()
            for values in itertools.product(*self._knobs[rule].values())
        )
        return list(filter(self.is_legal, combinations))

    def conformed(self, schedule: Schedule) -> Schedule | None:
        """Returns the schedule with the fixed decisions, if that is legal or fewer stages make it so."""
        return self._repaired(schedule.but(**self._fixed)) if schedule.rule in self.families else None

    def borrowed(self, schedule: Schedule) -> Schedule | None:
        """Brings another workload's schedule within the choices searched here, if it is then legal.

        Otherwise a value that was fixed or needed there, such as evict-last, would spread to every winner.
        """
        if schedule.rule not in self.families:
            return None
        knobs, decisions = self.families[schedule.rule].knobs(self.gemm, self.gpu), schedule.as_dict()
        if not knobs.keys() <= decisions.keys():  # a single product's is of no use to an expert layer
            return None
        within = {name: min(max(decisions[name], min(own)), max(own)) for name, own in knobs.items() if own}
        return self.conformed(schedule.but(**within))

    def completions(self, schedule: Schedule, steps: int = _MOST_STEPS) -> Iterator[Schedule]:
        """Yields the schedule with the fixed decisions, and with whatever other changes those call for."""
        family, gemm = self.families[schedule.rule], self.gemm
        roomy = replace(gemm, m=max(gemm.m, _ROOMY_SIZE), n=max(gemm.n, _ROOMY_SIZE))
        own, wider = self._free_knobs(family), family.knobs(roomy, self.gpu)
        free = {name: tuple(dict.fromkeys((*choices, *wider.get(name, ())))) for name, choices in own.items()}
        return _completions(schedule.but(**self._fixed), free, self._violations, steps)

    def _free_knobs(self, family: Family) -> Knobs:
        knobs = family.knobs(self.gemm, self.gpu)
        return {name: choices for name, choices in knobs.items() if name not in self._fixed}

    def _constrained(self, seeds: Iterator[Schedule]) -> Iterator[Schedule]:
        """Yields seeds that have the fixed decisions. Few of a family's own may, so others are completed."""
        starts, found = [], set()
        for seed in seeds:
            starts.append(seed)
            if (conformed := self.conformed(seed)) is not None and conformed not in found:
                found.add(conformed)
                yield conformed
        if len(found) < _ENOUGH_SEEDS:
            for start in spread(starts, _COMPLETED_SEEDS):
                yield from itertools.islice(self.completions(start), _ENOUGH_SEEDS)

    def _violations(self, schedule: Schedule) -> Iterator[str]:
        return self.families[schedule.rule].violations(self.gemm, schedule, self.gpu)

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """Returns the results of the nearest legal change of each decision, in each direction."""
        if schedule not in self._neighbours:
            self._neighbours[schedule] = list(self._changed_in_one_decision(schedule))
        return self._neighbours[schedule]

    def neighbours_in_tile(self, schedule: Schedule) -> Iterator[Schedule]:
        """Yields the neighbours that divide the work as the schedule does."""
        return self._changed_in_one_decision(schedule, kept=_DIVIDING)

    def resized(self, schedule: Schedule) -> Iterator[Schedule]:
        """Yields the neighbours whose tile has the next height or width."""
        return self._changed_in_one_decision(schedule, kept=schedule.as_dict().keys() - _TILE_SIDES)

    def refolded(self, schedule: Schedule) -> Iterator[Schedule]:
        """Yields the schedule with its norm in the other place, where that is a choice."""
        return self._changed_in_one_decision(schedule, kept=schedule.as_dict().keys() - {FOLD_NORM})

    def _changed_in_one_decision(self, schedule: Schedule, kept: Collection[str] = ()) -> Iterator[Schedule]:
        decisions = schedule.as_dict()
        for name, choices in self._knobs[schedule.rule].items():
            own_name = name.removeprefix(SECOND_PREFIX)
            for values in () if own_name in kept else _either_side(choices, decisions[name]):
                changed = (self._repaired(schedule.but(**{name: value})) for value in values)
                if (neighbour := next(filter(None, changed), schedule)) != schedule:
                    yield neighbour
                    if own_name in _STAGE_DEPTHS:
                        yield from self._with_more_stages(neighbour, schedule, name)

    def _with_more_stages(self, neighbour: Schedule, schedule: Schedule, depth: str) -> Iterator[Schedule]:
        """Yields a neighbour with more stages, if its shallower ones would keep less in flight."""
        before, after = schedule.as_dict(), neighbour.as_dict()
        name = SECOND_PREFIX * depth.startswith(SECOND_PREFIX) + "stages"
        most = before[name] * before[depth] // after[depth]
        stages = max((n for n in self._knobs[schedule.rule].get(name, ()) if n <= most), default=0)
        if stages > before[name] and (longer := self._repaired(neighbour.but(**{name: stages}))):
            yield from {longer} - {neighbour}

    def mutate(self, schedule: Schedule, random: Random) -> Schedule | None:
        knobs, decisions = self._knobs[schedule.rule], schedule.as_dict()
        while knobs:
            name = random.choice(list(knobs))
            adjacent = [side[0] for side in _either_side(knobs[name], decisions[name]) if side]
            decisions[name] = random.choice(adjacent if random.random() < _ADJACENT_ODDS else knobs[name])
            if random.random() > _SECOND_CHANGE_ODDS:
                break
        return self._repaired(Schedule.of(schedule.rule, decisions))

    def cross(self, first: Schedule, second: Schedule, random: Random) -> Schedule | None:
        """Takes each decision from either parent. They must be of one family.

        Only a difference draws a number, so a new decision leaves alone the searches that do not vary it.
        An expert layer takes a whole product from each parent, since their times add up.
        """
        if self.gemm.is_expert_layer:
            links = layer.split(first)[0], layer.split(second)[1]
            return self._repaired(layer.joined(*links, layer.sort_kernels(first)))
        pairs = zip(first.decisions, second.decisions, strict=True)
        chosen = (one if one == other else random.choice((one, other)) for one, other in pairs)
        return self._repaired(Schedule(first.rule, tuple(chosen)))

    def _repaired(self, schedule: Schedule) -> Schedule | None:
        """Returns the schedule if it is legal, or else with fewer stages, which cures most violations."""
        if self.is_legal(schedule):
            return schedule
        decisions, knobs = schedule.as_dict(), self._knobs[schedule.rule]
        for name in filter(decisions.__contains__, _STAGES):
            shorter = [
                schedule.but(**{name: fewer}) for fewer in knobs.get(name, ()) if fewer < decisions[name]
            ]
            if shorter and self.is_legal(shorter[0]):
                return next(filter(self.is_legal, reversed(shorter)))
        return None


def _division(shape: Footprint) -> tuple[object, ...]:
    clusters = shape.cluster_m, shape.cluster_n, shape.cluster_k
    own = shape.tile_m, shape.tile_n, clusters, shape.split_k, shape.stream_k
    return own if shape.second is None else (*own, *_division(shape.second), shape.sort_kernels > 0)


def spread(schedules: Sequence[Schedule], count: int) -> Sequence[Schedule]:
    """Returns at most `count` schedules, evenly spaced from the first."""
    return schedules[:: max(ceil_div(len(schedules), count), 1)]


def _completions(
    start: Schedule, free: Knobs, violations: Callable[[Schedule], Iterable[str]], steps: int
) -> Iterator[Schedule]:
    """Changes free decisions, guided by the violations, and yields the legal schedules, the nearest first.

    A change is followed up if it gives reasons not met before, or the same with a smaller figure, such as
    fewer bytes needed. Counting the reasons would not do, since one can hide others.
    """
    least_figures: dict[frozenset[str], list[int]] = {}
    waiting, changed = deque[Schedule](), [start]
    for _ in range(steps):
        improved: dict[frozenset[str], list[Schedule]] = {}
        known = set(least_figures)
        for schedule in changed:
            if not (reasons := list(violations(schedule))):
                yield schedule
                continue
            kind = frozenset(_NUMBER.sub("", reason) for reason in reasons)
            figures = [int(each) for each in _NUMBER.findall(" ".join(reasons))]
            if any(fewer < kind for fewer in known):
                continue
            if kind not in least_figures or figures < least_figures[kind]:
                least_figures[kind], improved[kind] = figures, [schedule]
            elif kind not in known and figures == least_figures[kind]:
                improved[kind].append(schedule)
        for kind, equals in improved.items():  # progress on known reasons is likelier to end well
            (waiting.extendleft if kind in known else waiting.extend)(spread(equals, _EQUALS_FOLLOWED))
        if not waiting:
            return
        parent = waiting.popleft()
        changed = [parent.but(**{name: value}) for name, choices in free.items() for value in choices]


def _either_side(choices: tuple[int, ...], value: int) -> tuple[list[int], list[int]]:
    """Returns the choices below and above the value, the nearest first."""
    return [each for each in reversed(choices) if each < value], [each for each in choices if each > value]
