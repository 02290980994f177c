"""The command `tune-gemm`, which is also `tuner tune`, and `tuner shapes`, which shows what it would tune."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from tuner.api.defaults import DEFAULT_TRIALS
from tuner.api.result import Result
from tuner.cli import output
from tuner.cli.options import TARGET_NAMES, Db, Json, MRanges, Sources, read_sources, with_column_flags
from tuner.database import DEFAULT_PATH
from tuner.hardware import Gpu
from tuner.rules.families import describe, families_named
from tuner.search.constraint import Constraint
from tuner.shapes import Options, m_ranges, write_csv
from tuner.shapes.formats.huggingface import vllm
from tuner.shapes.merging import at_each_m


@with_column_flags
def tune(
    sources: Sources = None,
    db: Db = Path(DEFAULT_PATH),
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{TARGET_NAMES}. Default: the GPU present, else h100.")
    ] = None,
    trials: Annotated[
        int,
        typer.Option(metavar="N", help="The most candidates measured for a shape, earlier runs included."),
    ] = DEFAULT_TRIALS,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Wall time for the whole run.")
    ] = None,
    rules: Annotated[
        str | None, typer.Option(metavar="mma|wgmma", help="One rule family. Default: both.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the search.")] = 0,
    as_json: Json = False,
    m: MRanges = None,
    fix: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Hold a decision at a value, as in stages=4. Repeatable."),
    ] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="0,1|all", help="This machine's GPUs to use. Default: the first.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler whose workers build and measure.")
    ] = None,
    *,
    columns: dict[str, Any],
    reading: Options,
) -> None:
    """Tune each shape, and store the winners."""
    if m is None and reading.engine:
        m = f"1..{vllm.MAX_TOKENS}"  # one sweep costs less than a search at each graph size
    ranges, constraint = None if m is None else m_ranges(m), Constraint.of(fix)
    listed = read_sources(sources or [], columns, reading, m)
    own = listed.ranges(ranges) if ranges or listed.first_m else None
    # XGBoost and the CUDA bindings take a second to import, which no other command needs.
    from tuner.api.run import Settings
    from tuner.api.threads import pool_size
    from tuner.api.tuning import open_run, tune_with
    from tuner.cli.progress import ProgressBar

    settings, bar = Settings(families_named(rules), trials, budget, seed, constraint), ProgressBar(trials)
    with open_run(settings, bar, target, devices, cluster) as (run, backend):
        gpu, gpus = run.machine.gpu, pool_size(backend)
        if run.measures:
            output.note(f"Measuring on {f'{gpus} × ' * (gpus > 1)}{gpu.name}.")
        else:
            cause = run.machine.absence or "--trials is 0"
            output.note(f"Not measuring: {cause}. Predicting for {gpu.name}.")
        with bar:
            results = tune_with(run, backend, run.needed(own or listed.gemms), db, own)
    _print_results(results, gpu, as_json)
    _print_summary(results, db)
    if run.budget.interrupted:
        output.note("Interrupted. What was measured is kept, and the same command goes on from there.")
        raise typer.Exit(output.INTERRUPTED)
    raise typer.Exit(int(listed.left_out > 0 or any(result.schedule is None for result in results)))


@with_column_flags
def shapes(sources: Sources = None, m: MRanges = None, *, columns: dict[str, Any], reading: Options) -> None:
    """Print what is read from shape lists, as CSV."""
    if m is None and reading.engine:
        m = vllm.CALLED_M
    listed = read_sources(sources or [], columns, reading, m)
    ranges = None if m is None else m_ranges(m)
    write_csv(at_each_m(listed.ranges(ranges)) if ranges or listed.first_m else listed.gemms, sys.stdout)
    raise typer.Exit(int(listed.left_out > 0))


def _print_results(results: list[Result], gpu: Gpu, as_json: bool) -> None:
    if not as_json:
        headings = [*output.SHAPE_HEADINGS, "status", *output.SPEED_HEADINGS, "schedule"]
        output.print_table(headings, (_row(each, gpu) for each in results))
        return
    for each in results:
        fields = {"status": each.status, "time_us": each.time_us, "gpu": each.gpu, "reason": each.reason}
        swept = {} if each.first_m is None else {"first_m": each.first_m}
        output.print_json(each.gemm, each.schedule, **fields, **swept)


def _row(result: Result, gpu: Gpu) -> list[str]:
    gemm, reason = result.gemm, result.reason
    last = reason if result.schedule is None else describe(result.schedule) + (reason and f" ({reason})")
    speed = output.speed_cells(gemm, gpu, result.time_us)
    return [*output.shape_cells(gemm, result.first_m), result.status, *speed, last]


def _print_summary(results: list[Result], db: Path) -> None:
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    output.note(f"{tally}. The database is {db}.")
    if counts["predicted"]:
        output.note(
            "A predicted kernel is compiled, but was never run, checked or timed. "
            "Run this on the GPU to measure it."
        )
