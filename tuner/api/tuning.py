"""`tuner.tune`."""

import os
from collections.abc import Iterable, Mapping

from tuner.api.defaults import DEFAULT_TRIALS
from tuner.api.machine import find_machine
from tuner.api.ranges import anchored, tune_ranges
from tuner.api.result import Result
from tuner.api.run import Listener, Run, Settings
from tuner.database import DEFAULT_PATH, Database
from tuner.errors import InputError
from tuner.jobs import LocalJobs
from tuner.rules.families import families_named
from tuner.search.constraint import Constraint
from tuner.shapes import m_ranges
from tuner.workload import Gemm


def tune(
    gemms: Iterable[Gemm],
    db: str | os.PathLike[str] = DEFAULT_PATH,
    *,
    target: str | None = None,
    trials: int = DEFAULT_TRIALS,
    budget: float | None = None,
    rules: str | Iterable[str] | None = None,
    seed: int = 0,
    m: str | int | Iterable[int] | None = None,
    fix: Mapping[str, int] | Iterable[str] | str | None = None,
) -> list[Result]:
    """Tunes each workload, stores the winners in `db`, and returns a result for each, in order.

    The options are those of `tune-gemm`. Without a GPU the results are `predicted`. A workload that cannot
    be tuned is a result too, with its reason. Ctrl-C stores what was measured, then raises as usual.

    `m`, such as `range(1, 8193)` or `"1..8192"`, takes the place of each workload's own M. There is then a
    result for each record that serves those M.

    `fix`, such as `{"stages": 4}`, holds decisions at those values. A result is then the best schedule that
    has them, and its `reason` says so if another record goes on being served.
    """
    workloads = list(gemms) if isinstance(gemms, Iterable) else [gemms]
    if strangers := [item for item in workloads if not isinstance(item, Gemm)]:
        raise InputError(f"tune takes a list of tuner.Gemm, and got {strangers[0]!r}")
    ranges = None if m is None else m_ranges(m)
    settings = Settings(families_named(rules), trials, budget, seed, Constraint.of(fix))
    run = Run(find_machine(target), settings, Listener())
    results = tune_here(run, workloads, db, ranges)
    if run.budget.interrupted:
        raise KeyboardInterrupt
    return results


def tune_here(
    run: Run, gemms: list[Gemm], db: str | os.PathLike[str], ranges: list[range] | None = None
) -> list[Result]:
    run.check_constraint(gemms if ranges is None else anchored(gemms, ranges))
    with Database(db, create=True) as database, LocalJobs(run.machine.gpu) as jobs:
        if ranges is not None:
            return tune_ranges(run, gemms, ranges, database, jobs)
        return run.tune(gemms, database, jobs)
