"""`tuner shapes`."""

import sys
from typing import Any

from tuner.cli import output
from tuner.cli.options import Sources, with_column_flags
from tuner.shapes import read_shapes, write_csv


@with_column_flags
def shapes(sources: Sources = None, *, columns: dict[str, Any]) -> None:
    """Print what is read from shape lists, as CSV."""
    write_csv(read_shapes(sources or [], columns, output.note), sys.stdout)
