"""Packages an exported model for C++."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.errors import InputError


def package(
    program: torch.export.ExportedProgram,
    path: str | os.PathLike[str],
    *,
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """Runs `torch._inductor.aoti_compile_and_package`, and links the kernels that the program uses into it.

    The package then needs neither Python, tuner nor the database. Export the model after `apply`.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise InputError(f"program must be the result of torch.export.export, not {type(program).__name__}")
    if not (name := os.fspath(path)).endswith(".pt2"):
        raise InputError(f"the name of a package must end in .pt2, unlike {name}")
    if not (folder := Path(name).parent).is_dir():  # PyTorch finds out only after compiling
        raise InputError(f"cannot write {name}: there is no folder {folder}")
    from tuner.integrations.torch.packaging import compile_and_package  # Inductor takes seconds to import

    return compile_and_package(program, name, inductor_configs or {})
