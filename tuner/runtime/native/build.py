"""Builds the launcher: into the wheel, or into the cache on first use in a checkout."""

import os
import platform
import shlex
import subprocess
from pathlib import Path

from tuner.cache import cache_path, staged
from tuner.errors import BuildError
from tuner.toolkit import cuda_include_dir

SOURCE = Path(__file__).with_name("launcher.cc")
_SOURCES = (SOURCE, SOURCE.with_name("shortcut.cc"))
PACKAGED = Path(__file__).with_name("liblauncher.so")
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden")


def compile_launcher(output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *_FLAGS, f"-I{cuda_include_dir()}", *map(str, _SOURCES), "-o", str(output), "-ldl"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise BuildError(
            f"the launcher needs a C++ compiler, and {compiler[0]} is missing: install g++ or set CXX"
        ) from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"the launcher did not compile:\n{error.stderr[-2000:]}") from error


def launcher_path() -> Path:
    if PACKAGED.exists():
        return PACKAGED
    path = cache_path("launcher", ".so", *map(Path.read_bytes, _SOURCES), platform.machine(), *_FLAGS)
    if not path.exists():
        try:
            with staged(path) as staging:
                compile_launcher(staging)
        except OSError as error:
            raise BuildError(
                f"cannot build the launcher: {error}; set TUNER_CACHE to a writable folder"
            ) from error
    return path
