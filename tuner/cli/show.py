"""`tuner show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tuner.cli import output
from tuner.cli.options import TARGET_NAMES, Db, with_column_flags
from tuner.database import DEFAULT_PATH
from tuner.runtime.spans import Span
from tuner.shapes import parse_size, read_shapes
from tuner.workload.gemm import MAX_SIZE


@with_column_flags
def show(
    size: Annotated[str, typer.Argument(metavar="MxNxK", show_default=False)],
    db: Db = Path(DEFAULT_PATH),
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{TARGET_NAMES}. Default: the GPU present, else any.")
    ] = None,
    cuda: Annotated[bool, typer.Option("--cuda", help="Print its CUDA source.")] = False,
    tir: Annotated[bool, typer.Option("--tir", help="Print its tiled program.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Print its MetaSchedule trace.")] = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Print the record that serves a shape, or its code."""
    from tuner.api import stored
    from tuner.api.machine import find_machine

    parse_size(size)  # a list is no size
    (gemm,), machine = read_shapes([size], columns, output.note), find_machine(target)
    span, outcomes = stored.best_record(db, gemm, machine, target)
    if (record := span.record).gemm != gemm:
        output.note(f"{gemm} has no record of its own. This one serves it.")
    stale = stored.is_stale(record, machine)
    forms: dict[Any, bool] = {"cuda": cuda, "tir": tir, "trace": trace}
    if any(forms.values()):
        if stale:
            output.note("The record is stale, so this code may differ from its binary's.")
        for form in filter(forms.get, forms):
            print(stored.code_of(record, form))
        return
    lines = {
        "shape": record.gemm,
        "card": record.gpu.name,
        "status": f"{record.status}{', stale' if stale else ''}",
        **dict(
            zip(
                output.SPEED_HEADINGS,
                output.speed_cells(record.gemm, record.gpu, record.time_us),
                strict=True,
            )
        ),
        "schedule": record.schedule,
        "binary": f"{len(record.kernel.cubin)} bytes of {record.gpu.arch}, by {record.environment.toolchain}",
        "needs": "; ".join(guard.needs for guard in record.kernel.plan.guards),
        "trials": ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "none",
        "serves": _served_text(span),
    }
    for label, value in lines.items():
        print(f"{label:<10}{value}")


def _served_text(span: Span) -> str:
    first, last = span.first_m, span.last_m
    sizes = str(first) if first == last else f"{first} and up" if last == MAX_SIZE else f"{first}..{last}"
    return f"M = {sizes}, {'tuned' if span.is_tuned else 'borrowed'}"
