"""Options that several commands share."""

import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tuner.cli import output
from tuner.errors import InputError, TunerError
from tuner.hardware import TARGETS
from tuner.requirements import require_compiler
from tuner.shapes import BUILT_IN_LISTS, Options, Steps, m_ranges
from tuner.shapes.formats import FORMATS
from tuner.shapes.sources import ShapeList, read_list
from tuner.workload import Gemm, flag_text, steps
from tuner.workload.columns import FORMULA_COLUMNS

Db = Annotated[Path, typer.Option("--db", metavar="PATH", help="The database of trials and records.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines: one object a shape.")]
Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SHAPES...",
        help="Tables, logs, models (a config.json, a folder or a Hub name), - for standard input, "
        f"sizes such as 4096x4096x4096, or built-in lists: {', '.join(BUILT_IN_LISTS)}.",
        show_default=False,
    ),
]
MRanges = Annotated[
    str | None,
    typer.Option(
        "--m",
        metavar="1..8192",
        help="Sizes and ranges of M, with commas between them, in place of each shape's own. "
        "A shape may then be NxK.",
    ),
]
TARGET_NAMES = ", ".join(TARGETS)

_COLUMN_FLAGS: dict[str, tuple[Any, str]] = {
    each.name: (each.type, each.metadata["help"]) for each in fields(Gemm) if each.metadata
}
_READING_FLAGS: dict[str, tuple[type, str]] = {
    "format": (str, f"{', '.join(each.name for each in FORMATS)}. Default: told from the content."),
    "tensor_parallel": (int, "The GPUs that share each layer of a model's config."),
    "fused": (bool, "Whether a model's q, k and v are one product, and its gate and up."),
    "engine": (str, "vllm: read a model as the workloads that vLLM calls, by default at every M."),
}
_SPELLINGS = {"fused": "--fused/--separate", "engine": "--for"}


def read_sources(
    sources: Sequence[str], columns: dict[str, Any], reading: Options, m: str | None
) -> ShapeList:
    options = replace(reading, m=None if m is None else m_ranges(m))
    listed = read_list(sources, columns, output.note, output.note, options=options)
    if not listed.gemms:
        raise TunerError("every row is unsupported, so no shape is left")
    return listed


def _flag(name: str, kind: type, text: str, panel: str) -> inspect.Parameter:
    flag = _SPELLINGS.get(name) or flag_text(name)
    option = typer.Option(
        flag, metavar="N" if kind in (int, int | None) else None, help=text, rich_help_panel=panel
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_column_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds a flag for each column of a shape list. The command gets those that were given as `columns`.

    A command that takes `reading` also gets the flags that say how files are read.
    """
    declared = inspect.signature(command).parameters
    own = [parameter for name, parameter in declared.items() if name not in ("columns", "reading")]
    flags = [_flag(name, *row, "For shapes that do not say") for name, row in _COLUMN_FLAGS.items()]
    if "reading" in declared:
        flags += [_flag(name, *row, "For reading files") for name, row in _READING_FLAGS.items()]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: value for name in _COLUMN_FLAGS if (value := arguments.pop(name)) is not None}
        given |= {name: with_functions(given[name]) for name in FORMULA_COLUMNS if name in given}
        if "reading" in declared:
            arguments["reading"] = Options(**{name: arguments.pop(name) for name in _READING_FLAGS})
        command(**arguments, columns=given)

    parameters = [*own, *flags]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def with_functions(text: str) -> str | Steps:
    """Loads `module:function` steps. That runs the user's code, so only the command line may name one."""
    if ":" not in text:
        return text
    return Steps(text, tuple(_function(step) if ":" in step else step for step in steps.split(text)))


def _function(step: str) -> Callable[[Any], Any]:
    source, _, name = step.rpartition(":")
    if not (source and name.isidentifier()):
        raise InputError(f"{step!r} is neither module:function nor path.py:function")
    require_compiler()
    try:
        members = _members(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    if not callable(function := members.get(name)):
        raise InputError(f"{source} has no function {name!r}")
    return function


def _members(source: str) -> dict[str, Any]:
    """Returns what a file or module defines. Imports also search the file's folder, or the current one."""
    is_file = source.endswith(".py")
    path = Path(source).expanduser()
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    return runpy.run_path(str(path)) if is_file else vars(importlib.import_module(source))
