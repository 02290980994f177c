"""Turns comparisons into figures, files, plots and a page. None of it needs a GPU."""
