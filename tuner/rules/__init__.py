"""Decisions, their legality, and the tiled programs that they yield."""
