"""Collects trials that train the cost model: each wgmma kernel is compiled once and timed on many workloads.

    scripts/bench collect_trials collected.jsonl --seconds 480
    scripts/bench collect_trials collected.jsonl --kinds quantised --workloads 60
    xz -9e < collected.jsonl > logs/h200-collected-trials.jsonl.xz
    tuner model train -o tuner/search/model.ubj.xz

Half of a workload's schedules are ones that the model favours, so that its mistakes are found. The others are
random, so that it learns what is bad. The exit status is 1 while workloads are left.
"""

import argparse
from random import Random

from scripts.benchmarks.bulk_timing import (
    BuildCache,
    Log,
    is_worth_timing,
    note,
    random_schedules,
    run_on_the_gpu,
    time_in_turn,
)
from scripts.benchmarks.varied_workloads import SETS, is_held_out, varied_workloads
from tuner.rules.families import FAMILIES, unsupported
from tuner.search.evolution import Evolution
from tuner.search.model import CostModel
from tuner.search.shipped import prior_for_predicting
from tuner.search.space import Space

WORKLOADS, SCHEDULES = 300, 50
# Of a workload's schedules, those that are new although the cache has enough. Sixteen cores compile them in
# half the time that the GPU takes over the workload.
NEW_SHARE = 0.12
AHEAD = 8  # workloads: enough to hide the compiling for a new kind, whose cache is empty


def chosen(space, cache, done, count, random):
    """Enough schedules to bring those that are `done` to `count`."""
    gemm, wanted = space.gemm, count - len(done)
    evolution = Evolution(space, CostModel([], 0, prior_for_predicting(space.gpu)), random)
    for schedule in done:
        evolution.take(schedule)
    shared = [each for each in cache.shared_with(gemm) if each not in done and is_worth_timing(space, each)]
    reused = min(len(shared), wanted - round(NEW_SHARE * wanted))
    picks = evolution.adopt(shared, reused // 2)
    picks += random.sample([each for each in shared if evolution.is_open(each)], reused - len(picks))
    picks += filter(
        evolution.is_open, random_schedules(space, list(space.seeds()), random, (wanted - reused) // 2)
    )
    picks = list(dict.fromkeys(picks))
    for schedule in picks:
        evolution.take(schedule)
    return picks + evolution.propose(wanted - len(picks))


def collect(gemms, log, jobs, budget, count=SCHEDULES, seed=0):
    """Returns how many workloads are left."""
    left, cache = [gemm for gemm in gemms if len(log.times_us[gemm]) < count], BuildCache(jobs)
    spaces = (Space(gemm, log.gpu, list(FAMILIES.values())) for gemm in left)
    plans = (
        (each.gemm, chosen(each, cache, log.times_us[each.gemm], count, Random(f"{seed} {each.gemm.key}")))
        for each in spaces
    )
    finished = 0
    for finished, gemm in enumerate(time_in_turn(plans, cache, jobs, log, budget, AHEAD), 1):
        timed = sum(time_us is not None for times in log.times_us.values() for time_us in times.values())
        note(f"{finished} of {len(left)} workloads, {timed} timed pairs: {gemm}")
    return len(left) - finished


def run(arguments, machine, jobs, budget):
    gemms = varied_workloads(
        arguments.workloads, arguments.seed, lambda gemm: not is_held_out(gemm), *SETS[arguments.kinds]
    )
    runnable = [gemm for gemm in gemms if not unsupported(gemm, machine.gpu, FAMILIES.values())]
    return collect(runnable, Log(arguments.log, machine, "trial"), jobs, budget, seed=arguments.seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kinds", choices=SETS, default="dense")
    run_on_the_gpu(parser, WORKLOADS, run)
