"""Plans the spans of a sweep: where each ends, and which candidates are timed there.

A kernel's time rises in steps, with its rows of tiles and its waves, and no kernel gets faster with more
rows. So the one that is best at a step's start stays the best to its end, and that step is a span.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tuner.compiler.launch_variants import compiled_part
from tuner.floor import floor_us
from tuner.plan import Schedule, ceil_div
from tuner.rules.families import family_of
from tuner.rules.wgmma.space import FOLDED_M
from tuner.runtime.binding import padded_pitch
from tuner.search.estimate import ESTIMATE_MARGIN, estimate
from tuner.search.evolution import Evolution
from tuner.search.features import features_of
from tuner.search.model import SCORE_PER_LOG_TIME, CostModel
from tuner.search.power import OF_A_TILING, first_of_each, penalised, within
from tuner.search.space import Space
from tuner.search.stopping import LEAST_GAIN, WIDE_MARGIN
from tuner.workload.columns import MAX_SIZE

# A span's M grows by at least this share. Tiles that fit tighter add spans, and gain little.
LEAST_GROWTH, MOST_GROWTH = 0.035, 0.25
GROWTH_PER_US = 1 / 10_000  # of the floor, since a span takes as long as hundreds of calls
SLOPE_GROWTHS = 4  # how far M may grow past a step, as long as the time of a row does not
TRUSTED_GROWTHS = 8  # how far a span reaches on the model's word alone
WIDEST_RATIO = 8  # of a span's last M to its first, which gives a single row a kernel of the smallest tile
STRIDES = 64  # of one step, about, where its rows of tiles are many
MEMORY_RATIO = 2  # in M, within which the seeds' footprints are kept
RESIZED = 8  # of the latest span's best schedules
SHORTLISTED_SEEDS, SHORTLISTED_WINNERS = 100, 6
RANKED_AGAIN = 24  # at the span's last M
# As shares of a search's trials: those of every span, and those that it adds when M doubles.
NARROW_SHARE, WIDE_SHARE = 1 / 64, 3 / 16
LEAST_PICKS = 3
PROVEN_MARGIN = 1.08  # over the best prediction, within which an earlier winner is timed again
# Over so wide a range of M the best schedules change: seeds are listed again, and candidates are bred.
WIDE_RATIO = 1.15


class SpanPlan(NamedTuple):
    last_m: int
    candidates: list[Schedule]


class Lessons(NamedTuple):
    """What the timings so far have taught."""

    model: CostModel
    winners: Sequence[Schedule]
    failed: Collection[Schedule]  # by `compiled_part`


class Planning:
    """Plans one sweep after another, in the process that asks."""

    def begin(self, space: Space, trials: int, seed: int) -> None:
        self._planner = Planner(space, trials, seed)

    def plan(self, first: int, limit: int, lessons: Lessons) -> SpanPlan:
        return self._planner.plan(first, limit, lessons)


class Planner:
    """Plans the spans of the workload of `space`. It reads no database, so another thread may call it."""

    def __init__(self, space: Space, trials: int, seed: int) -> None:
        self._space, self._trials, self._seed = space, trials, seed
        self._memory = space.at(1)  # of the seeds, most of which come up again at the next M
        self._listed_m, self._recurring = 0, dict[Schedule, None]()
        self._latest, self._row_us = list[Schedule](), 0.0  # the best of the latest span
        # Where M is the length of A's rows, the kernels for an odd M would slow all the others down.
        self._grain = padded_pitch(1) if space.gemm.a_layout == "km" else 1

    def plan(self, first: int, limit: int, lessons: Lessons) -> SpanPlan:
        """Returns the span from `first`, which ends at `limit` or sooner."""
        reach = int((1 + _growth(self._space.at(first))) * first)
        space = self._space.at(min(ceil_div(reach, self._grain) * self._grain, limit))
        predicted = self._ranked(space, lessons)
        end = min(_span_end(space, predicted), WIDEST_RATIO * first)
        if any(each.folds_norm for each in predicted):  # its time rises within a tile
            end = min([end, *(m for m in FOLDED_M if m >= first)])
        last = min(max(end // self._grain * self._grain, space.gemm.m), limit)
        close = first_of_each(predicted, space.tiling, OF_A_TILING)[:RANKED_AGAIN]
        self._latest, self._row_us = first_of_each(close, space.tiling, 1), _row_us(space, predicted)
        self._recurring |= dict.fromkeys(close if space.is_power_limited else ())
        proven = [each for each in predicted if each in lessons.winners]
        close = list(predicted) if last + 1 >= WIDE_RATIO * first else [*close, *proven]
        return SpanPlan(last, self._candidates(space.at(last), first, close, lessons))

    def _ranked(self, space: Space, lessons: Lessons) -> dict[Schedule, float]:
        """Returns the predicted times of the most promising schedules.

        Listing the seeds takes as long as timing a span. The best tiles of compute-bound shapes recur, or
        grow by a size, so there earlier ones serve for a while, unless a row's time would jump.
        """
        m, is_aligned = space.gemm.m, not space.gemm.m % self._grain
        if not self._memory.gemm.m <= m < MEMORY_RATIO * self._memory.gemm.m:
            self._memory = space.at(m)
        rough = self._memory.roughly_at(m) if is_aligned else space
        if self._recurring and is_aligned and m < WIDE_RATIO * self._listed_m:
            grown = (each for parent in self._latest[:RESIZED] for each in rough.resized(parent))
            shortlist = _shortlist(space, rough, [*self._recurring, *grown], lessons)
            predicted = _predicted(space, shortlist, lessons.model)
            if predicted and _row_us(space, predicted) <= ESTIMATE_MARGIN * self._row_us:
                return predicted
        self._listed_m = m
        return _predicted(space, _shortlist(space, rough, rough.seeds(), lessons), lessons.model)

    def _candidates(
        self, space: Space, first: int, close: list[Schedule], lessons: Lessons
    ) -> list[Schedule]:
        """Returns the model's picks, the more the wider the span, and what earlier winners suggest."""
        ratio = min((space.gemm.m + 1) / first, 2)
        share = NARROW_SHARE + WIDE_SHARE * math.log2(ratio)
        count = max(math.ceil(share * self._trials), min(LEAST_PICKS, self._trials))
        ranked = _predicted(space, filter(space.is_legal, close), lessons.model)
        picks = first_of_each(ranked, space.tiling, 1)
        winners = [each for each in ranked if each in lessons.winners]
        donors = [each for each in winners if space.tiling(each) != space.tiling(picks[0])]
        proven = [each for each in winners[:1] if each in within(ranked, PROVEN_MARGIN)]
        proven += [_blended(space, picks[0], each) for each in donors[:1]]
        if ratio < WIDE_RATIO or not picks:
            return list(dict.fromkeys([*picks[:count], *proven]))
        evolution = Evolution(space, lessons.model.copy(), space.random(self._seed), seeds=list(ranked))
        leading = [*picks[: count // 3], *proven]
        return [
            *evolution.adopt([*leading, *(twin for each in leading for twin in space.refolded(each))], count),
            *evolution.propose(count - count // 3),
        ]


def _shortlist(space: Space, rough: Space, seeds: Iterable[Schedule], lessons: Lessons) -> list[Schedule]:
    """Returns the legal seeds and earlier winners that the estimates in `rough` give a chance."""

    def best(schedules: Iterable[Schedule]) -> Iterator[Schedule]:
        ranked = penalised(
            rough, {each: rough.estimate_us(each) for each in filter(rough.is_legal, schedules)}
        )
        return (each for each in ranked if compiled_part(each) not in lessons.failed)

    winners = filter(None, map(space.borrowed, best(lessons.winners)))
    return [
        *islice(filter(space.is_legal, best(seeds)), SHORTLISTED_SEEDS),
        *islice(winners, SHORTLISTED_WINNERS),
    ]


def _blended(space: Space, schedule: Schedule, winner: Schedule) -> Schedule:
    """Returns the schedule with each of a winner's decisions that harms neither its tiling nor its estimate.

    This carries along what a search has found, such as a cache hint, where the model has not learnt it.
    """
    tiling, most_us = space.tiling(schedule), space.estimate_us(schedule)
    for name, value in winner.decisions if winner.rule == schedule.rule else ():
        changed = schedule.but(**{name: value})
        if (
            space.is_legal(changed)
            and space.tiling(changed) == tiling
            and space.estimate_us(changed) <= most_us
        ):
            schedule = changed
    return schedule


def _row_us(space: Space, ranked: Iterable[Schedule]) -> float:
    """Returns the estimate of the first schedule, for one row."""
    return next(map(space.estimate_us, ranked), 0.0) / space.gemm.m


def _span_end(space: Space, predicted: dict[Schedule, float]) -> int:
    """Returns the end of the best schedule's step. In a tie the longer one wins, which saves a span.

    The model may be wrong, so a long step of a compute-bound shape is cut where a close rival's ends.
    """

    def ends(margin: float) -> list[int]:
        return [step_end(space, each) for each in first_of_each(within(predicted, margin), space.tiling, 1)]

    end, trusted = max(ends(1 + LEAST_GAIN), default=0), (1 + TRUSTED_GROWTHS * _growth(space)) * space.gemm.m
    if end <= trusted or not space.is_power_limited:
        return end
    rivals = ends(WIDE_MARGIN)
    return max((each for each in rivals if each <= trusted), default=min(rivals))


def _growth(space: Space) -> float:
    """Returns the share by which a span's M grows at least. Long calls get fewer spans."""
    return min(max(GROWTH_PER_US * floor_us(space.gemm, space.gpu), LEAST_GROWTH), MOST_GROWTH)


def _predicted(space: Space, schedules: Iterable[Schedule], model: CostModel) -> dict[Schedule, float]:
    """Returns the model's times with their power penalties, the best first."""
    features = [features_of(space.gemm, each, space.gpu, space.footprint(each)) for each in schedules]
    scores = zip(features, model.copy().scores(features), strict=True)
    return penalised(space, {each.schedule: math.exp(-score / SCORE_PER_LOG_TIME) for each, score in scores})


def step_end(space: Space, schedule: Schedule) -> int:
    """Returns the last M before the estimate of the time jumps. It is the end of a row of tiles."""
    gemm, gpu, shape = space.gemm, space.gpu, space.footprint(schedule)
    if gemm.experts:  # each fills its tiles at another M, so the time has no steps
        return min(int((1 + MOST_GROWTH) * gemm.m), MAX_SIZE)
    height = shape.tile_m * shape.cluster_m
    stride = height * ceil_div(gemm.m, STRIDES * height)
    slope_end = (1 + SLOPE_GROWTHS * _growth(space)) * gemm.m

    def time_us(m: int) -> float:
        return estimate(replace(gemm, m=m), shape, gpu).time_us

    last = min(ceil_div(gemm.m, height) * height, MAX_SIZE)
    step_us, row_us = time_us(last), time_us(gemm.m) / gemm.m
    while (further := last + stride) <= MAX_SIZE:
        is_flat = time_us(further) <= ESTIMATE_MARGIN * step_us
        is_slope = further <= slope_end and time_us(further) / (last + 1) <= ESTIMATE_MARGIN * row_us
        violations = family_of(schedule).violations(replace(gemm, m=further), schedule, gpu)
        if not (is_flat or is_slope) or any(violations):
            break
        last = further
    return last
