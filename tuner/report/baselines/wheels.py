"""Loads NVIDIA's libraries, which come in wheels of their own or with the system."""

import ctypes

from tuner.toolkit import cuda_file


def load_library(name: str) -> ctypes.CDLL:
    """The wheel's, or else the system's. Raises OSError if there is neither."""
    return ctypes.CDLL(str(cuda_file("lib", name) or name))
