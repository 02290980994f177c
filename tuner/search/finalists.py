"""Which trials go to the final."""

from collections import Counter
from collections.abc import Mapping

from tuner.database import Failure
from tuner.jobs import Jobs
from tuner.plan import Kernel, Schedule
from tuner.search.budget import Budget
from tuner.search.ledger import Ledger
from tuner.search.power import handicapped, within

FINALISTS, BRIEF_FINALISTS = 8, 2
MARGIN = 1.15  # over the fastest trial; a short timing is not wrong by more
HEAT_S, HEAT_CALLS = 2.0, 1400  # about what a heat and its final take: so long, and so many calls more
HEAT_RUNNERS = 14
HEAT_CALLS_US = 10_000  # one call of each runner. Long calls get fewer runners, down to half
HEAT_RUNNERS_OF_A_TILING = 2
POWER_LIMITED_FINALISTS = 3
POWER_LIMITED_MARGIN = 1.02


def finalists(ledger: Ledger, jobs: Jobs, built: Mapping[Schedule, Kernel], budget: Budget) -> list[Schedule]:
    """The fastest, and each family's fastest."""
    times = ledger.ranked_us()
    ranked, close = list(times), within(times, MARGIN)
    if close and ledger.space.is_power_limited:
        has_time = budget.shape_left_s > HEAT_S + HEAT_CALLS * times[close[0]] / 1e6
        close = _through_a_heat(ledger, jobs, built, close) if has_time else close[:POWER_LIMITED_FINALISTS]
    family_leaders = {schedule.rule: schedule for schedule in (*reversed(ranked), *reversed(close))}
    return list(dict.fromkeys([*close[:FINALISTS], *family_leaders.values()]))


def brief_finalists(ledger: Ledger) -> list[Schedule]:
    """At the power limit, so short a race swings by more than a runner-up lags, so none enters."""
    times = ledger.ranked_us()
    family_leaders = {each.rule: each for each in reversed(times)}
    close = [] if ledger.space.is_power_limited else within(times, POWER_LIMITED_MARGIN)
    return list(dict.fromkeys([*close[:BRIEF_FINALISTS], *family_leaders.values()]))


def build_missing(
    ledger: Ledger, jobs: Jobs, built: Mapping[Schedule, Kernel], schedules: list[Schedule]
) -> dict[Schedule, Kernel | Failure]:
    """Each one's kernel. Those that an earlier run measured are not in `built`, and build side by side."""
    builds = {each: jobs.build(ledger.gemm, each) for each in schedules if each not in built}
    return {each: built[each] if each in built else builds[each].result() for each in schedules}


def heat_times(
    ledger: Ledger, jobs: Jobs, built: Mapping[Schedule, Kernel], close: list[Schedule], count: int
) -> dict[Schedule, float]:
    """Near the power limit, short and sustained timings both swing by 2%, and rested ones by a tenth of that.

    There are none if the heat fails, or has one runner.
    """
    runners = _first_of_each_tiling(ledger, close, HEAT_RUNNERS_OF_A_TILING)[:count]
    results = build_missing(ledger, jobs, built, runners)
    kernels = {each: kernel for each, kernel in results.items() if isinstance(kernel, Kernel)}
    rested = jobs.heat(ledger.gemm, list(kernels.values())).result() if len(kernels) > 1 else None
    if rested is None or isinstance(rested, Failure):  # the final finds whose fault it was
        return {}
    return dict(zip(kernels, rested, strict=True))


def _through_a_heat(
    ledger: Ledger, jobs: Jobs, built: Mapping[Schedule, Kernel], close: list[Schedule]
) -> list[Schedule]:
    affordable = int(HEAT_CALLS_US / ledger.times_us()[close[0]])
    count = min(max(affordable, HEAT_RUNNERS // 2), HEAT_RUNNERS)
    if not (times := heat_times(ledger, jobs, built, close, count)):
        return _first_of_each_tiling(ledger, close, HEAT_RUNNERS_OF_A_TILING)[:POWER_LIMITED_FINALISTS]
    leading = within(handicapped(ledger.space, times), POWER_LIMITED_MARGIN)
    return _first_of_each_tiling(ledger, leading, 1)[:POWER_LIMITED_FINALISTS]


def _first_of_each_tiling(ledger: Ledger, schedules: list[Schedule], count: int) -> list[Schedule]:
    seen: Counter[tuple[object, ...]] = Counter()
    kept = []
    for schedule in schedules:
        shape = ledger.space.footprint(schedule)
        tiling = (schedule.rule, shape.tile_m, shape.tile_n, shape.cluster_m, shape.cluster_n)
        seen[key := (*tiling, shape.cluster_k, shape.split_k, shape.stream_k)] += 1
        if seen[key] <= count:
            kept.append(schedule)
    return kept
