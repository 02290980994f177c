"""A module or package for each format, whose reader turns a `Document` into `Row`s."""

from collections.abc import Iterator

from tuner.shapes.document import Document
from tuner.shapes.formats.table import read_table
from tuner.shapes.rows import BadRow, Notify, Row


def read_rows(document: Document, notify: Notify) -> Iterator[Row | BadRow]:
    """The one place that picks a reader. A fault of the whole document raises `InputError`."""
    return read_table(document, notify)
