"""`tuner report`."""

import importlib.util
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli import output
from tuner.cli.options import TARGET_NAMES, Db, Json, MRanges, Sources, read_sources, with_column_flags
from tuner.database import DEFAULT_PATH, Database
from tuner.errors import InputError
from tuner.measure.floor import is_power_limited
from tuner.report.comparison import INTERRUPTED, Comparison, Entry, Role
from tuner.report.engine import EngineCalls
from tuner.report.sizes import DEFAULT_SAMPLES, Sampling
from tuner.requirements import install_command
from tuner.shapes import Options
from tuner.shapes.sources import ShapeList
from tuner.workload import Gemm
from tuner.workload.split_norm import with_halves_if

if TYPE_CHECKING:
    from tuner.api.machine import Machine
    from tuner.api.reporting import Reporter
    from tuner.report.rivals.entries import Rivals

_EXTRA_MODULES = ("jinja2", "pynvml")
_MOST_UNLISTED = 0.999  # one of several files may hold no shape at all


def _file(name: str, text: str) -> Any:
    return typer.Option(name, metavar="FILE", help=text, show_default=False)


def _count(text: str) -> Any:
    return typer.Option(metavar="N", help=f"With --m: {text}", show_default=False)


@with_column_flags
def report(
    sources: Sources = None,
    db: Db = Path(DEFAULT_PATH),
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV: one row a shape.")] = False,
    as_json: Json = False,
    html: Annotated[Path | None, _file("--html", "Also write one self-contained page.")] = None,
    fail_below: Annotated[
        float | None, typer.Option(metavar="RATIO", help="Exit with 1 unless every speed-up reaches this.")
    ] = None,
    cutlass_csv: Annotated[Path | None, _file("--cutlass-csv", "Use this cutlass_profiler output.")] = None,
    stored: Annotated[
        bool, typer.Option("--stored", help="Show the stored results; measure nothing.")
    ] = False,
    from_json: Annotated[
        Path | None, _file("--from-json", "Show what --json printed; use no database.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{TARGET_NAMES}: whose stored results to show.")
    ] = None,
    no_cutlass: Annotated[bool, typer.Option("--no-cutlass", help="Neither build nor time CUTLASS.")] = False,
    no_rivals: Annotated[
        bool, typer.Option("--no-rivals", help="Time no rivals of quantised weights or experts.")
    ] = False,
    rivals_from: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Import the rivals from this site-packages.")
    ] = None,
    m: MRanges = None,
    samples: Annotated[int | None, _count(f"how many random M to time. Default: {DEFAULT_SAMPLES}.")] = None,
    switches: Annotated[int | None, _count("the most switches to time, evenly spread. Default: all.")] = None,
    seed: Annotated[int | None, _count("the seed of the random M. Default: 0.")] = None,
    *,
    columns: dict[str, Any],
    reading: Options,
) -> None:
    """Time what is served beside CUTLASS, cuBLASLt and vLLM. With no SHAPES, every shape in the database."""
    _check_options(as_csv and as_json, html, fail_below)
    if no_cutlass and (cutlass_csv or from_json):
        raise InputError(
            "--no-cutlass is for measuring, so it goes with neither --cutlass-csv nor --from-json"
        )
    if rivals_from and (no_rivals or stored or from_json):
        raise InputError("--rivals-from goes with neither --no-rivals, --stored nor --from-json")
    from tuner.report.present.files import read_report
    from tuner.report.rivals.entries import Rivals

    rivals = None if no_rivals else Rivals(db, rivals_from)
    sampling = _sampling(m, samples=samples, switches=switches, seed=seed)
    listed = read_sources(sources, columns, reading, m) if sources and from_json is None else None
    if from_json is None:
        comparisons, interrupted = _compare(
            listed, sampling, db, target, cutlass_csv, stored, no_cutlass, rivals
        )
        unlisted_share = min(listed.unlisted_share, _MOST_UNLISTED) if listed else 0.0
    elif sources or cutlass_csv or stored or target or sampling:
        others = "SHAPES, --m, --cutlass-csv, --stored or --target"
        raise InputError(f"--from-json shows its file as it is, so it takes no {others}")
    else:
        (comparisons, unlisted_share), interrupted = read_report(from_json), False
    _present(comparisons, unlisted_share, as_csv, as_json, html)
    fails = _fails(comparisons, fail_below) or bool(listed and listed.left_out)
    raise typer.Exit(output.INTERRUPTED if interrupted else int(fails))


def _sampling(m: str | None, **options: int | None) -> Sampling | None:
    given = {name: value for name, value in options.items() if value is not None}
    if m is None and given:
        raise InputError(f"--{next(iter(given))} goes with --m, such as --m 1..8192")
    return None if m is None else Sampling(m, **given)


def _check_options(two_formats: bool, html: Path | None, fail_below: float | None) -> None:
    """Refuses bad options before any measuring, which would otherwise be in vain."""
    if missing := [name for name in _EXTRA_MODULES if importlib.util.find_spec(name) is None]:
        raise InputError(f"the report needs {', '.join(missing)}; run: {install_command('report')}")
    if two_formats:
        raise InputError("--csv and --json both print to stdout; choose one")
    if fail_below is not None and not 0 < fail_below < float("inf"):
        raise InputError(f"--fail-below must be a positive ratio, not {fail_below}")
    if html is not None:
        from tuner.report.present.page import PAGE

        PAGE.check(html)


def _compare(
    listed: ShapeList | None,
    sampling: Sampling | None,
    db: Path,
    target: str | None,
    cutlass_csv: Path | None,
    stored: bool,
    no_cutlass: bool,
    rivals: "Rivals | None",
) -> tuple[list[Comparison], bool]:
    """The comparisons, and whether Ctrl-C cut them short."""
    from tuner.api import reporting
    from tuner.api.machine import find_machine
    from tuner.report.profiler_csv import read_profiler_csv
    from tuner.report.routing import Routing

    profiled = None if cutlass_csv is None else read_profiler_csv(cutlass_csv)
    machine = find_machine(target)
    if not stored:
        machine.check_usable("To show the results of earlier reports, add --stored")
    with Database(db) as database:
        records = database.records()
        gpu = reporting.gpu_to_recall(records, machine, target)
        gemms = reporting.tuned_workloads(records, gpu, any_m=sampling is not None)
        if listed:
            tuned = {each.any_m for each in gemms}
            gemms = with_halves_if(lambda half: half.any_m in tuned, listed.gemms)
        if not gemms:
            raise InputError(f"{db} has no record for {gpu.name}; run tune-gemm first")
        reporter = reporting.Reporter(
            database, records, gpu, profiled, output.note, any_m=sampling is not None
        )
        engine = EngineCalls(listed)
        samplings = {each: engine.sampling_of(each, sampling) for each in gemms} if sampling else {}
        if not (stored or machine.absence):
            rows = _rows(reporter, samplings, machine) if sampling else dict.fromkeys(gemms, False)
            comparisons, interrupted = _measure(reporter, rows, machine, no_cutlass, rivals)
            return engine.remarked(Routing(db, gpu).remarked(comparisons)), interrupted
        if sampling:
            gemms = [gemm for each in samplings.items() for gemm in reporter.stored_sizes_of(*each)]
        output.note(
            f"Not measuring: {machine.absence or '--stored'}. These are stored results for {gpu.name}."
        )
        return engine.remarked(Routing(db, gpu).remarked([reporter.recall(gemm) for gemm in gemms])), False


def _rows(reporter: "Reporter", samplings: dict[Gemm, Sampling], machine: "Machine") -> dict[Gemm, bool]:
    rows = {gemm: brief for each in samplings.items() for gemm, brief in reporter.sizes_of(*each).items()}
    if brief := sum(rows.values()):
        sustained = sum(is_power_limited(gemm, machine.gpu) for gemm in rows if not rows[gemm])
        output.note(
            f"{len(rows)} rows: {brief} at switches and the ranges' ends, in bursts only, and "
            f"{len(rows) - brief} at random or named M, {sustained} of them with sustained times. "
            "--switches and --samples set how many."
        )
    return rows


def _measure(
    reporter: "Reporter",
    rows: dict[Gemm, bool],
    machine: "Machine",
    no_cutlass: bool,
    rivals: "Rivals | None",
) -> tuple[list[Comparison], bool]:
    from tuner.cli.progress import counting

    gemms, bursts_only = list(rows), {gemm for gemm in rows if rows[gemm]}
    if not no_cutlass:
        with counting("building CUTLASS") as progressed:
            reporter.build_cutlass(gemms, progressed)
    output.note(f"Measuring on {machine.gpu.name}.")
    comparisons: list[Comparison] = []
    started = time.monotonic()
    try:
        for comparison in reporter.measure(gemms, machine, bursts_only, rivals):
            comparisons.append(comparison)
            seconds, started = time.monotonic() - started, time.monotonic()
            output.note(
                f"[{len(comparisons)}/{len(gemms)}] {comparison.gemm}: {comparison.status} ({seconds:.1f} s)"
            )
    except KeyboardInterrupt:
        output.note(f"Interrupted. Only {len(comparisons)} of the {len(gemms)} shapes were timed.")
        entries = {Role.TUNER: Entry(absent="the report was interrupted before it")}
        rest = [Comparison(gemm, machine.gpu, INTERRUPTED, entries) for gemm in gemms[len(comparisons) :]]
        return comparisons + rest, True
    finally:
        if rivals:
            rivals.close()
    return comparisons, False


def _present(
    comparisons: list[Comparison], unlisted_share: float, as_csv: bool, as_json: bool, html: Path | None
) -> None:
    from tuner.cli.report_table import print_report
    from tuner.report.present.figures import summarize
    from tuner.report.present.files import write_csv, write_json
    from tuner.report.present.page import PAGE, render_page

    summary = summarize(comparisons, unlisted_share)
    if as_csv:
        write_csv(comparisons, sys.stdout)
    elif as_json:
        write_json(comparisons, sys.stdout, summary)
    else:
        print_report(comparisons, summary)
    if html is not None:
        PAGE.write(html, render_page(comparisons, summary).encode())


def _fails(comparisons: list[Comparison], fail_below: float | None) -> bool:
    if fail_below is None:
        return any(comparison.status in ("missing", "failed") for comparison in comparisons)
    from tuner.report.threshold import shortfalls

    found = shortfalls(comparisons, fail_below)
    for shortfall in found:
        output.note(f"--fail-below {fail_below:g}: {shortfall}")
    return bool(found)
