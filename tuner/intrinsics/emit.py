"""Statements for TVM's TIRx builder.

Each function appends to the function being built. Python's `for` and `if` run while generating; `loop`
and `when` become the kernel's control flow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Value: TypeAlias = Any  # a TIR expression, or a Python number that stands for a constant


def ptx(instruction: str, *operands: Value, **options: Value) -> None:
    """Destinations come first, and must be registers."""
    T.evaluate(T.ptx[instruction](*operands, **options))


def registers(name: str, count: int, dtype: str) -> list[Value]:
    array = IRBuilder.name(name, T.alloc_local([count], dtype))
    return [array[index] for index in range(count)]


def assign(target: Value, value: Value) -> None:
    T.buffer_store(target.source, value, list(target.indices))


def register(name: str, value: Value, dtype: str = "int32") -> Value:
    """One register that starts as `value`."""
    (target,) = registers(name, 1, dtype)
    assign(target, u32(value) if dtype == "uint32" else value)
    return target


def u32(value: Value) -> Value:
    return T.uint32(value) if isinstance(value, int) else value.astype("uint32")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def loop(name: str, count: Value) -> Iterator[Value]:
    with T.serial(0, count, unroll=False) as index:
        yield IRBuilder.name(name, index)


def inline_ptx(name: str, parameters: list[str], statement: str, *arguments: Value) -> None:
    """An `asm` statement that TVM's own table of PTX cannot spell."""
    source = f"\n__forceinline__ __device__ void {name}({', '.join(parameters)}) {{\n  {statement}\n}}\n"
    T.evaluate(T.cuda.func_call(name, *arguments, source_code=source))
