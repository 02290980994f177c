"""Says what to install, where tuner was installed without its dependencies, for serving alone."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.errors import TunerError


class MissingPackageError(TunerError, ModuleNotFoundError):
    """A package is not installed. The message gives the command that installs it."""


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    try:
        yield
    except MissingPackageError:
        raise
    except ModuleNotFoundError as error:
        if not (missing := _missing()):
            raise
        raise MissingPackageError(
            f"{error.name} is not installed, and only serving works without it; "
            f"install the rest of tuner with: pip install {shlex.join(missing)}"
        ) from error


def _missing() -> list[str]:
    from importlib import metadata  # it is slow to import, and serving never needs it

    def is_installed(name: str) -> bool:
        return any(metadata.distributions(name=name))

    needs = (metadata.requires("tuner") or []) if is_installed("tuner") else []
    return [need for need in needs if ";" not in need and not is_installed(re.split(r"[^\w.-]", need)[0])]
