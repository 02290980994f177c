"""`tuner.tune`."""

import os
from collections.abc import Iterable

from tuner.api.defaults import DEFAULT_TRIALS
from tuner.api.machine import find_machine
from tuner.api.result import Result
from tuner.api.run import Listener, Run, Settings
from tuner.database import DEFAULT_PATH, Database
from tuner.errors import InputError
from tuner.jobs import LocalJobs
from tuner.rules.families import families_named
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
) -> list[Result]:
    """Tunes each workload, stores the winners in `db`, and returns a result for each, in order.

    The options are those of `tune-gemm`. Without a GPU the results are `predicted`. A workload that cannot
    be tuned is a result too, with its reason. Ctrl-C stores what was measured, then raises as usual.
    """
    workloads = list(gemms) if isinstance(gemms, Iterable) else [gemms]
    if strangers := [item for item in workloads if not isinstance(item, Gemm)]:
        raise InputError(f"tune takes a list of tuner.Gemm, and got {strangers[0]!r}")
    run = Run(find_machine(target), Settings(families_named(rules), trials, budget, seed), Listener())
    results = tune_here(run, workloads, db)
    if run.budget.interrupted:
        raise KeyboardInterrupt
    return results


def tune_here(run: Run, gemms: list[Gemm], db: str | os.PathLike[str]) -> list[Result]:
    with Database(db, create=True) as database, LocalJobs(run.machine.gpu) as jobs:
        return run.tune(gemms, database, jobs)
