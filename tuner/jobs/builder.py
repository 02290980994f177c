"""What runs inside a build process."""

import os
import sys
from typing import Any


class Builder:
    def __init__(self) -> None:
        # TVM imports PyTorch wherever it is installed, which costs each process seconds and half a gigabyte.
        blocked: Any = None
        sys.modules.setdefault("torch", blocked)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        os.nice(5)  # the search and the measuring process must not wait for a core
        from tuner.compiler.build import build

        self.build = build
