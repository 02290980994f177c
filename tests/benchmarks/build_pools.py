"""Builds the pools that `tuner model evaluate` reads, on workloads whose (N, K) the model has never seen.

    python -m tests.benchmarks.build_pools pools.jsonl --seconds 540
    grep '^{"kind":"pool",' pools.jsonl | xz -9 > logs/h100-pools.jsonl.xz && tuner model evaluate

A pool holds the analytic estimate's top 250, 250 random schedules, and the winners of real searches of 1, 16
and the default number of trials. Its fastest and those winners are then timed together. No line is of the
kind `trial`, so none trains the model. The exit status is 1 while workloads are left.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from random import Random

from tests.benchmarks.bulk_timing import (
    Log,
    Shelf,
    is_worth_timing,
    kernel_class,
    note,
    random_schedules,
    run_on_the_card,
    time_in_turn,
)
from tests.benchmarks.varied_workloads import is_held_out, varied_workloads
from tuner.api.model import COUNTS
from tuner.database import Database, Failure
from tuner.errors import CudaError
from tuner.measure.floor import is_power_limited
from tuner.plan import Schedule
from tuner.rules.families import FAMILIES, unsupported
from tuner.search import shipped
from tuner.search.evolution import Evolution
from tuner.search.final import blame_the_card
from tuner.search.ledger import Ledger
from tuner.search.model import CostModel
from tuner.search.pools import POOL_VERSION
from tuner.search.shape import ShapeSearch
from tuner.search.space import Space

WORKLOADS, OF_EACH_SOURCE, FINALISTS = 40, 250, 8
BREEDING_ROUNDS = 4
SEARCH_MARGIN_S = 4.0  # with less time left, a search stops early or skips its heat
TURN_S, POWER_LIMITED_TURN_S = 0.05, 0.5  # for each finalist
REUSED_SHARE = (
    0.8  # the most of a pool's random schedules that come from earlier pools, and need no compiling
)


class PoolBuilder:
    def __init__(self, log, machine, jobs, budget, size=OF_EACH_SOURCE, counts=COUNTS, seed=0):
        self._log, self._machine, self._jobs, self._budget = log, machine, jobs, budget
        self._size, self._counts, self._seed = size, counts, seed
        self._shelf, self._drawn = Shelf(jobs), {}

    def build(self, gemms):
        """Returns how many workloads are left.

        A search needs every core and the card to itself, so all come first. A pool's kernels then compile
        while the card times those that are ready, and holds the final of the pool before.
        """
        spaces = [Space(gemm, self._log.gpu, list(FAMILIES.values())) for gemm in gemms]
        for space, trials in itertools.product(spaces, self._counts):
            if self._budget.run_left_s and trials not in self._winners(space.gemm):
                self._search(space, trials)
        # Every plan is made, even of a finished pool, so that a resumed run draws the same schedules.
        plans = (plan for plan in map(self._plan, spaces) if not self._is_stored(plan[0]))
        for gemm in time_in_turn(plans, self._shelf, self._jobs, self._log, self._budget, ahead=1):
            if self._budget.run_left_s:
                self._store(gemm)
        return sum(not self._is_stored(gemm) for gemm in gemms)

    def _search(self, space, trials):
        """From an empty database. One trial is the model's pick, as `--trials 0` takes it."""
        with tempfile.TemporaryDirectory() as folder, Database(Path(folder, "db"), create=True) as database:
            ledger = Ledger(database, space, self._machine.environments())
            search = ShapeSearch(space, ledger, self._jobs, self._budget, self._seed)
            record = search.predict() if trials == 1 else search.measure(trials, lambda: None)
        if self._budget.run_left_s <= SEARCH_MARGIN_S:  # it may have been cut short
            self._budget.interrupt()
        elif record is None:
            raise CudaError(f"the search of {space.gemm} found nothing: {ledger.explain_failures()}")
        else:
            fields = {"trials": trials, "schedule": record.schedule.to_json()}
            self._log.write("pool_search", space.gemm, environments=self._log.environments, **fields)

    def _plan(self, space):
        gemm, random = space.gemm, Random(f"{self._seed} {space.gemm.key}")
        evolution = Evolution(space, CostModel([], 0), random)
        top = [evolution.ranking() for _ in range(BREEDING_ROUNDS)][-1][: self._size]
        drawn = self._drawn.setdefault(kernel_class(gemm), {})
        earlier = [each for each in drawn if is_worth_timing(space, each)]
        reused = random.sample(earlier, min(len(earlier), int(REUSED_SHARE * self._size)))
        fresh = random_schedules(space, list(space.seeds()), random, self._size - len(reused))
        drawn.update(dict.fromkeys(each for each in fresh if each.rule == "wgmma"))
        return gemm, [*self._winners(gemm).values(), *reused, *top, *fresh]

    def _store(self, gemm):
        winners, finals = self._winners(gemm), self._final(gemm)
        entries = [
            {"schedule": schedule.to_json(), "time_us": time_us}
            | ({"final_us": finals[schedule]} if schedule in finals else {})
            | ({"won": won} if (won := [n for n, each in winners.items() if each == schedule]) else {})
            for schedule, time_us in self._timed(gemm).items()
        ]
        self._log.write(
            "pool", gemm, version=POOL_VERSION, environments=self._log.environments, entries=entries
        )
        note(f"{len(entries)} schedules in the pool of {gemm}")

    def _final(self, gemm):
        """The finalists' times. One that fails a check leaves the pool, and the final is held again."""
        times = self._timed(gemm)
        fastest = sorted(times, key=times.get)[:FINALISTS]
        entrants = list(dict.fromkeys([*fastest, *filter(times.__contains__, self._winners(gemm).values())]))
        if not entrants:
            raise CudaError(f"no schedule of {gemm} passed")
        kernels = [build.result() for build in [self._shelf.build(gemm, each) for each in entrants]]
        if failures := [each for each in kernels if isinstance(each, Failure)]:
            raise CudaError(f"a finalist of {gemm} no longer builds: {failures[0].detail}")
        turn_s = POWER_LIMITED_TURN_S if is_power_limited(gemm, self._log.gpu) else TURN_S
        results = self._jobs.final(gemm, kernels, turn_s * len(kernels)).result()
        blame_the_card(results, much_to_lose=True)
        finals = dict(zip(entrants, results, strict=True))
        failed = {each: result for each, result in finals.items() if isinstance(result, Failure)}
        for schedule, failure in failed.items():
            self._log.add_trial(gemm, schedule, failure)
        return self._final(gemm) if failed else finals

    def _timed(self, gemm):
        return {each: time_us for each, time_us in self._log.times_us[gemm].items() if time_us is not None}

    def _winners(self, gemm):
        searches = (row for row in self._log.rows[gemm] if row["kind"] == "pool_search")
        return {row["trials"]: Schedule.from_json(row["schedule"]) for row in searches}

    def _is_stored(self, gemm):
        return any(row["kind"] == "pool" for row in self._log.rows[gemm])


def held_out_workloads(count, seed):
    trained = shipped.load(shipped.PATH)
    return varied_workloads(count, seed, lambda gemm: is_held_out(gemm) and not trained.has_seen(gemm))


def run(arguments, machine, jobs, budget):
    gemms = held_out_workloads(arguments.workloads, arguments.seed)
    builder = PoolBuilder(
        Log(arguments.log, machine, "pool_trial"), machine, jobs, budget, seed=arguments.seed
    )
    return builder.build([gemm for gemm in gemms if not unsupported(gemm, machine.gpu, FAMILIES.values())])


if __name__ == "__main__":
    run_on_the_card(argparse.ArgumentParser(description=__doc__.splitlines()[0]), WORKLOADS, run)
