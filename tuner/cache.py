"""The on-disk cache of build products, keyed by content."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_path(kind: str, suffix: str, *contents: str | bytes) -> Path:
    """Where the product of `contents` is kept. They must cover everything that changes it."""
    digest = hashlib.sha256()
    for content in contents:
        digest.update(hashlib.sha256(content.encode() if isinstance(content, str) else content).digest())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TUNER_CACHE") or home / "tuner") / kind / (digest.hexdigest()[:32] + suffix)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` at once if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".staging-") as folder:
        staging = Path(folder, path.name)
        yield staging
        staging.replace(path)
