"""Finds NVIDIA's libraries and headers, which come in wheels of their own or with the system."""

import ctypes
import sys
from pathlib import Path


def wheel_file(folder: str, name: str) -> Path | None:
    paths = (Path(entry, "nvidia", "cu13", folder, name).absolute() for entry in sys.path)
    return next((path for path in paths if path.is_file()), None)


def load_library(name: str) -> ctypes.CDLL:
    """The wheel's, or else the system's. Raises OSError if there is neither."""
    return ctypes.CDLL(str(wheel_file("lib", name) or name))
