"""Delimited tables with named columns in any order."""

from tuner.shapes.formats.table.reader import read_table
from tuner.shapes.rows import Format

FORMAT = Format("csv", "a table", lambda head: True, read_table)
