"""A database of each released format. The files are never regenerated."""

import lzma
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


def released(number, path):
    """Unpacks one to `path`."""
    path.write_bytes(lzma.decompress((DATA / f"format-{number}.sqlite.xz").read_bytes()))
    return path
