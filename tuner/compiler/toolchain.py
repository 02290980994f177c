"""Names the tools that turn a schedule into a cubin, without importing TVM."""

import functools
from importlib import metadata

from tuner.compiler import nvrtc
from tuner.requirements import naming_missing_packages


@functools.cache
@naming_missing_packages()
def toolchain() -> str:
    return f"tvm {metadata.version('apache-tvm')}, nvrtc {nvrtc.version()}"
