"""A linear layer's call as a workload, and such workloads as a shape list."""

import functools
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.errors import InputError
from tuner.integrations.torch.unfused import GROUPED_MULTIPLE
from tuner.runtime.torch_tensors import dtype_name
from tuner.shapes import write_csv
from tuner.workload import CHAINED, COLUMNS, HALVES, B, Gemm, Operand, check_switch, untunable

# New columns come last, so the header of an earlier release is the start of today's.
_HEADERS = [
    f"{','.join(COLUMNS[: last + 1])}\n".encode()
    for last in range(COLUMNS.index("batch_invariant"), len(COLUMNS))
]


class Promises(NamedTuple):
    constant_b: bool
    batch_invariant: bool

    def checked(self) -> "Promises":
        for name, value in self._asdict().items():
            check_switch(name, value)
        return self


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether there is anything to multiply, in tensors that fit together."""
    others = [x] if bias is None else [x, bias]
    return (
        weight.dim() == 2
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() * weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
        and all(each.dtype == weight.dtype and each.device == weight.device for each in others)
    )


def workload_of(x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises) -> Gemm:
    """The workload of a linear layer's call. Raises InputError for a type that no workload has."""
    is_tf32 = x.dtype == torch.float32 and allows_tf32()
    return Gemm(
        math.prod(x.shape[:-1]),
        weight.shape[0],
        weight.shape[1],
        dtype_name(x.dtype),
        compute_dtype="tf32" if is_tf32 else "",
        b_layout=layout_of(weight),
        epilogue="" if bias is None else "bias",
        constant_b=promises.constant_b,
        batch_invariant=promises.batch_invariant,
    )


def grouped_workload(
    a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: object, constant_b: bool
) -> Gemm | None:
    """That of a call of `torch._grouped_mm` at M = 1, if it groups rows and only their number is symbolic."""
    if offs is None or bias is not None or (a.dim(), b.dim(), offs.dim()) != (2, 3, 1):
        return None
    sizes = experts, k, n = b.shape
    if not all(type(size) is int and size for size in sizes) or (len(offs), a.shape[1]) != (experts, k):
        return None
    has_types = {a.dtype, out_dtype or a.dtype} == {b.dtype} and offs.dtype == torch.int32
    if not has_types or dtype_name(a.dtype) not in HALVES or not a.device == b.device == offs.device:
        return None
    if n % GROUPED_MULTIPLE:  # PyTorch's result would have padded rows
        return None
    return _grouped(experts, n, k, dtype_name(a.dtype), "kn" if b.stride(2) == 1 else "nk", constant_b)


@functools.lru_cache(maxsize=1024)
def _grouped(experts: int, n: int, k: int, dtype: str, b_layout: str, constant_b: bool) -> Gemm | None:
    gemm = Gemm(1, n, k, dtype, b_layout=b_layout, experts=experts, constant_b=constant_b)
    return None if any(untunable(gemm)) else gemm


@functools.lru_cache(maxsize=4096)
def named_workload(key: str) -> Gemm:
    """The workload that a call of `tuner::matmul` names."""
    try:
        return Gemm.from_key(key.replace("'", '"')).any_m
    except (ValueError, TypeError) as error:
        raise InputError(f"workload must be the key of a Gemm, not {key!r:.200}: {error}") from error


def key_for_cpp(gemm: Gemm) -> str:
    """A workload's key with single quotes, since Inductor writes a text into C++ without escaping it."""
    return gemm.key.replace('"', "'")


def as_given(gemm: Gemm, operand: Operand) -> Operand:
    """An operand as a tensor holds it: with its padding, and packed weights as bytes."""
    if gemm.is_quantised and operand.name in (B, CHAINED):
        return operand._replace(dtype="uint8", columns=operand.columns * operand.bits // 8)
    return operand._replace(columns=operand.pitch, padding=0)


def check_operands(gemm: Gemm, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
    """Refuses A, B, the extras and the numbers of a call, unless they are those of the workload."""
    operands = [as_given(gemm, each) for each in (gemm.a, gemm.b, *gemm.read_extras)]
    if (len(tensors), len(numbers)) != (len(operands), len(gemm.numbers)):
        extras = [each.name for each in gemm.read_extras]
        raise InputError(f"{gemm} takes the extras {extras} and the numbers {list(gemm.numbers)}")
    for operand, tensor in zip(operands, tensors, strict=True):
        sizes = (operand.columns, operand.rows) if operand.is_transposed else (operand.rows, operand.columns)
        shape = (operand.batch, *sizes)
        has_columns = sizes[1] == 1 or tensor.shape[-1:] == sizes[1:]
        if tensor.numel() != math.prod(shape) or not has_columns or dtype_name(tensor.dtype) != operand.dtype:
            raise InputError(
                f"{operand.label} must be {operand.dtype} of {shape[operand.batch == 1 :]}, "
                f"and is {dtype_name(tensor.dtype)} of {tuple(tensor.shape)}"
            )


def layout_of(weight: Tensor) -> str:
    return "kn" if weight.stride(0) == 1 and weight.stride(1) != 1 and min(weight.shape) > 1 else "nk"


def shape_list(counts: Mapping[Gemm, int], path: str | os.PathLike[str] | None) -> list[Gemm]:
    """The workloads with their counts, which are also written to `path` if there is one.

    They replace only a file with our own header, so that a path given by mistake loses nothing.
    """
    gemms = [replace(gemm, count=count) for gemm, count in counts.items()]
    if path is None:
        return gemms
    file, text = Path(path), io.StringIO()
    write_csv(gemms, text)
    content = text.getvalue().encode()
    try:
        if file.is_file():
            with file.open("rb") as old:
                if old.readline(len(content)) not in (b"", *_HEADERS):
                    raise InputError(f"{file} exists and is no shape list of ours: name another file")
        file.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    return gemms
