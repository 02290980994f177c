"""From databases to a bundle."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tuner
from tuner.errors import InputError
from tuner.integrations.export.contents import gather
from tuner.integrations.export.folder import staged_folder
from tuner.integrations.export.library import build_library
from tuner.runtime.bundle import write_bundle
from tuner.runtime.sources import Served

DEFAULT_NAME = "tuner_gemm"


class Exported(NamedTuple):
    served: Served
    predicted_left_out: int


def export(
    sources: Sequence[str | os.PathLike[str]],
    folder: Path,
    *,
    name: str = DEFAULT_NAME,
    allow_predicted: bool = False,
) -> Exported:
    """`sources` are databases or bundles. `name` is that of the library and the header, and their prefix."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(
            f"the name must be up to 64 letters, digits or _, and start with a letter, not {name!r}"
        )
    served, left_out = gather(sources, allow_predicted)
    with staged_folder(folder) as staging:
        build_library(staging, name, served)
        write_bundle(staging, [*served.records, *served.safe], served.slower, f"tuner {tuner.__version__}")
    return Exported(served, left_out)
