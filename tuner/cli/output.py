"""Tables and JSON on stdout, notes on stderr. It needs only the standard library."""

import json
import shutil
import sys
import textwrap
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from tuner.floor import floor_us
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.workload import Gemm, late_columns_last

INTERRUPTED = 130  # the exit status after Ctrl-C
SHAPE_HEADINGS = ("shape", "types", "B")
SPEED_HEADINGS = ("time µs", "TFLOP/s", "of floor")
_GAP = "  "
_NARROWEST_LAST_COLUMN = 20
_SHAPE_MARKS = {
    "batch": "batch={}",
    "a_layout": "{}",
    "a_prologue": "a={}",
    "b_prologue": "b={}",
    "epilogue": "{}",
    "chain": "chain={}",
    "experts": "experts={}",
    "top_k": "top={}",
    "interleaved_gate": "interleaved",
}
_TYPE_MARKS = {
    "compute_dtype": "sum={}",
    "block_scales": "blocks",
    "quantise_a": "quantise",
    "fast_math": "fast",
    "batch_invariant": "invariant",
}
_B_MARKS = {"constant_b": "const", "group_size": "group={}", "zero_points": "zeros", "b_parts": "parts={}"}
_PLACED = {"dtype", "b_dtype", "out_dtype", "b_layout", *_SHAPE_MARKS, *_TYPE_MARKS, *_B_MARKS}
_LONGEST_MARK = 36


def note(text: str) -> None:
    print(text, file=sys.stderr)


def size_text(gemm: Gemm, first_m: int | None) -> str:
    """Returns MxNxK, with the range of M that its record serves if that has several."""
    return gemm.size_text if first_m in (None, gemm.m) else f"{first_m}..{gemm.size_text}"


def shape_cells(gemm: Gemm, first_m: int | None = None) -> list[str]:
    """A word for each of `SHAPE_HEADINGS`. Further columns are marks within these, so that none moves."""
    options = gemm.options()
    others = {name: name + "={}" * (options[name] is not True) for name in options if name not in _PLACED}
    types = gemm.dtype + (f"*{gemm.b_dtype}" if "b_dtype" in options else "")
    types += "" if gemm.out_dtype == gemm.dtype else f">{gemm.out_dtype}"
    return [
        ",".join([size_text(gemm, first_m), *_marks(options, _SHAPE_MARKS | others)]),
        ",".join([types, *_marks(options, _TYPE_MARKS)]),
        ",".join([gemm.b_layout, *_marks(options, _B_MARKS)]),
    ]


def _marks(options: dict[str, Any], forms: dict[str, str]) -> list[str]:
    return [form.format(_shortened(str(options[name]))) for name, form in forms.items() if name in options]


def _shortened(text: str) -> str:
    """Shortens a long formula. The checksum tells apart those that start alike."""
    if len(text) <= _LONGEST_MARK:
        return text
    return f"{text[: _LONGEST_MARK - 7]}...{zlib.crc32(text.encode()) & 0xFFFF:04x}"


def speed_cells(gemm: Gemm, gpu: Gpu, time_us: float | None) -> list[str]:
    if time_us is None:
        return ["-"] * len(SPEED_HEADINGS)
    return [f"{time_us:.2f}", f"{gemm.flops / time_us / 1e6:.1f}", f"{floor_us(gemm, gpu) / time_us:.0%}"]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table. Only the last column wraps, and only on a terminal, so no figure is cut short."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    indent = sum(widths[:-1]) + len(_GAP) * len(widths[:-1])
    if sys.stdout.isatty():
        widths[-1] = min(widths[-1], max(shutil.get_terminal_size().columns - indent, _NARROWEST_LAST_COLUMN))

    def laid_out(cells: Sequence[str]) -> str:
        *fixed, last = (
            cell.rjust(width) if heading in SPEED_HEADINGS else cell.ljust(width)
            for heading, cell, width in zip(headings, cells, widths, strict=True)
        )
        return _GAP.join([*fixed, f"\n{' ' * indent}".join(textwrap.wrap(last, widths[-1]))]).rstrip()

    print(laid_out(headings), "─" * (indent + widths[-1]), *map(laid_out, lines[1:]), sep="\n")


def print_json(gemm: Gemm, schedule: Schedule | None, **fields: object) -> None:
    described = None if schedule is None else schedule.to_json()
    print(json.dumps(late_columns_last({**gemm.columns(), **fields, "schedule": described})), flush=True)
