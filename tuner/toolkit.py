"""Finds the files of NVIDIA's wheels, which stand in for a CUDA toolkit."""

import sys
from pathlib import Path

from tuner.errors import BuildError


def installed_file(*parts: str) -> Path | None:
    """A file that some wheel has installed, found without importing any of its modules."""
    paths = (Path(entry, *parts).absolute() for entry in sys.path)
    return next((path for path in paths if path.is_file()), None)


def cuda_file(folder: str, name: str) -> Path | None:
    return installed_file("nvidia", "cu13", folder, name)


def cuda_include_dir() -> Path:
    if (header := cuda_file("include", "cuda.h")) is None:
        raise BuildError(
            "the CUDA headers are missing; install them with: pip install 'nvidia-cuda-runtime==13.0.*'"
        )
    return header.parent
