"""`tuner shapes`."""

import sys
from typing import Any

import typer

from tuner.cli.options import MRanges, Sources, read_sources, with_column_flags
from tuner.shapes import Options, m_ranges, write_csv
from tuner.shapes.merging import at_each_m


@with_column_flags
def shapes(sources: Sources = None, m: MRanges = None, *, columns: dict[str, Any], reading: Options) -> None:
    """Print what is read from shape lists, as CSV."""
    listed = read_sources(sources or [], columns, reading, m)
    write_csv(listed.gemms if m is None else at_each_m(listed.gemms, m_ranges(m)), sys.stdout)
    raise typer.Exit(int(listed.left_out > 0))
