"""Delimited tables with named columns in any order."""

from tuner.shapes.formats.table.reader import read_table

__all__ = ["read_table"]
