"""The configuration of a model that is named by its folder, or by its name on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuner.errors import InputError
from tuner.requirements import MissingPackageError, install_command

CONFIG = "config.json"
_MODELOPT = "hf_quant_config.json"
_QUANTISATION_FILES = (_MODELOPT, "quantize_config.json", "quant_config.json")  # then GPTQ's and AWQ's

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.([a-z]+|bz2)", re.IGNORECASE)


def is_hub_name(source: str) -> bool:
    """Whether it is `owner/model`. A mistyped path is not, so that it is never sent anywhere."""
    path = Path(source)
    return bool(_NAME.fullmatch(source)) and not (path.parent.exists() or _FILE_SUFFIX.fullmatch(path.suffix))


def fetch_config(name: str) -> str:
    """Downloads that one file into the Hub's cache, and returns its path."""
    with needing_transformers():
        from huggingface_hub import hf_hub_download
    try:
        return hf_hub_download(name, CONFIG)
    except Exception as error:  # the errors of its HTTP client come through too
        cause = " ".join(str(error).split())
        raise InputError(f"{name!r} is not a file, and the Hub gave no {CONFIG} for it: {cause}") from error


def quantisation_file(source: str) -> str | None:
    """The file beside a configuration in which its quantiser has written its settings, if there is one."""
    with suppress(Exception):  # a configuration may come from the Hub's cache, with no network
        if is_hub_name(source):
            from huggingface_hub import file_exists

            return _MODELOPT if file_exists(source, _MODELOPT) else None
        if (path := Path(source)).name == CONFIG:
            return next((name for name in _QUANTISATION_FILES if path.with_name(name).is_file()), None)
    return None


@contextmanager
def needing_transformers() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        command = install_command("transformers")
        raise MissingPackageError(
            f"reading a model needs transformers 5 ({error}); run: {command}"
        ) from error
