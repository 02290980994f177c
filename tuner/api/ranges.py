"""Tunes ranges of M: searches at a few M of every shape, its anchors, and then sweeps between them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tuner.api.passes import tune_list
from tuner.api.result import Result, ResultStatus
from tuner.api.run import GPU_FAILURES, Ended, Run, SearchThread, gpu_failure
from tuner.api.threads import Backend, Batch, pool_size, running, spread
from tuner.database import Database, Status, best_records
from tuner.errors import InputError
from tuner.rules.families import families_named
from tuner.search.budget import Budget
from tuner.search.spans import Planning
from tuner.search.sweep import NoWinnerError, Sweep, anchors
from tuner.search.trial_log import TrialLog
from tuner.workload import Gemm
from tuner.workload.columns import MAX_SPLIT_NORM_M

SWEEP_SHARES = 3  # of the budget, for each anchor in a sweep's range

Ranges = Sequence[range] | Mapping[Gemm, Sequence[range]]  # of M, for all workloads or for each


class _Order(NamedTuple):
    """One sweep to be done. It may be pickled."""

    number: int
    searched: list[Result]  # its anchors
    sizes: range
    seconds: float


def _parts(gemms: Sequence[Gemm], ranges: Ranges) -> list[tuple[Gemm, range]]:
    own = {gemm.any_m: ranges[gemm] if isinstance(ranges, Mapping) else ranges for gemm in gemms}
    parts = [(gemm, sizes) for gemm in own for sizes in gemm.possible_m(own[gemm])]
    if own and not parts:
        raise InputError(f"a split norm takes an M up to {MAX_SPLIT_NORM_M}, and the list has nothing else")
    return parts


def _anchored(parts: Iterable[tuple[Gemm, range]]) -> list[Gemm]:
    return list(dict.fromkeys(replace(gemm, m=m) for gemm, sizes in parts for m in anchors(sizes)))


def anchored(gemms: Sequence[Gemm], ranges: Ranges) -> list[Gemm]:
    """Returns the workloads that are searched first."""
    return _anchored(_parts(gemms, ranges))


def tune_ranges(
    run: Run, gemms: Sequence[Gemm], ranges: Ranges, database: Database, backend: Backend
) -> list[Result]:
    """Returns a result for each record that serves the ranges, and for each part of them that has none."""
    parts = _parts(gemms, ranges)
    shares = [SWEEP_SHARES * len(anchors(sizes)) * (run.measures and len(sizes) > 1) for _, sizes in parts]
    of_sweeps = set(_anchored(part for part in parts if len(part[1]) > 1))
    anchor_results = tune_list(run, _anchored(parts), database, backend, sum(shares), of_sweeps)
    searched = {result.gemm: result for result in anchor_results}
    starts = [[searched[replace(gemm, m=m)] for m in anchors(sizes)] for gemm, sizes in parts]
    results = starts.copy()

    def order(index: int, _: object) -> _Order:
        share = pool_size(backend) * shares[index] / sum(shares[index:])
        return _Order(index, starts[index], parts[index][1], share * run.budget.run_left_s)

    def lost(index: int, reason: str) -> list[Result]:
        gemm, sizes = parts[index]
        return [_unswept(run, gemm, sizes, "failed", reason)]

    def retried(index: int, _: str) -> str:
        return f"the sweep of {starts[index][-1].gemm} goes on, after its GPU failed"

    due = [index for index, own in enumerate(results) if shares[index] and all(each.schedule for each in own)]
    with running(run.budget):
        spread(Batch(due, order, _sweep_ranges, results.__setitem__, lost, retried), run, database, backend)
    return [result for own in results for result in own]


def _sweep_ranges(run: Run, orders: Iterator[_Order], thread: SearchThread) -> Iterator[Ended]:
    for number, searched, sizes, seconds in orders:
        yield Ended(number, *_swept(run, searched, sizes, thread, run.budget.part(seconds)))


def _swept(
    run: Run, searched: list[Result], sizes: range, thread: SearchThread, budget: Budget
) -> tuple[list[Result], str | None]:
    """Returns the results of one range, and the GPU's failure, if any."""
    gemm, first_m, results = searched[0].gemm, sizes.start, []
    problem, failure = "", None
    try:
        for record in _sweep_of(run, searched, sizes, thread).cover(sizes, budget):
            result = run.result_of(replace(gemm, m=record.gemm.m), record, thread.database)
            results.append(replace(result, first_m=first_m))
            first_m = record.gemm.m + 1
            if run.budget.run_left_s:
                run.time_library(record.gemm, thread)
            run.listener.swept(results[-1])
    except NoWinnerError as error:
        problem = str(error)
    except GPU_FAILURES as error:
        problem, failure = gpu_failure(error), str(error)
    if first_m in sizes:
        status: ResultStatus = "failed" if problem else "skipped"
        results.append(_unswept(run, gemm, range(first_m, sizes.stop), status, problem or budget.why_spent))
    return results, failure


def _unswept(run: Run, gemm: Gemm, sizes: range, status: ResultStatus, cause: str) -> Result:
    reason = f"these M borrow other records until the sweep is run again: {cause}"
    return replace(run.without_record(replace(gemm, m=sizes[-1]), status, reason), first_m=sizes.start)


def _sweep_of(run: Run, searched: list[Result], sizes: range, thread: SearchThread) -> Sweep:
    database, gemm, gpu = thread.database, searched[0].gemm, run.machine.gpu
    winning = {each.schedule.rule for each in searched if each.schedule}
    beaten = {family.name for family in run.settings.families} - winning

    def log_at(m: int) -> TrialLog:
        return run.open_log(replace(gemm, m=m), database, families_named(winning))

    run.restore_range(gemm, sizes, thread)
    measured = (each for each in database.records_near(gemm, gpu) if each.status is Status.MEASURED)
    records = best_records(each for each in measured if each.gemm.any_m == gemm.any_m)
    unstored = [each.schedule for each in searched if each.schedule and each.reason]
    known = [*(each.schedule for each in records), *unstored]
    planning = run.planning or Planning()
    planning.begin(log_at(gemm.m).space, run.settings.trials, run.settings.seed)
    return Sweep(log_at, records, beaten, thread.jobs, planning, run.settings.seed, known)
