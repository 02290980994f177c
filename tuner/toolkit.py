"""Finds the files of NVIDIA's wheels, which stand in for a CUDA toolkit."""

import sys
from pathlib import Path

from tuner.errors import BuildError


def cuda_include_dir() -> Path:
    for entry in sys.path:
        folder = Path(entry, "nvidia", "cu13", "include")
        if (folder / "cuda.h").is_file():
            return folder
    raise BuildError(
        "the CUDA headers are missing; install them with: pip install 'nvidia-cuda-runtime==13.0.*'"
    )
