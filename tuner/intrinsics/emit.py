"""Statements for TVM's TIRx builder.

Each function appends to the function being built. Python's `for` and `if` run while generating; `loop`
and `when` become the kernel's control flow.
"""

import functools
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Value: TypeAlias = Any  # a TIR expression, or a Python number that stands for a constant

_C_TYPES = {"h": "uint16_t", "r": "uint32_t", "l": "uint64_t", "f": "float"}  # of an input, by its constraint


def ptx(instruction: str, *operands: Value, **options: Value) -> None:
    """Destinations come first, and must be registers."""
    T.evaluate(_looked_up(instruction)(*operands, **options))


@functools.cache
def _looked_up(instruction: str) -> Any:
    """Cached, since TVM searches its table for each word of the name."""
    return T.ptx[instruction]


def registers(name: str, count: int, dtype: str) -> list[Value]:
    array = IRBuilder.name(name, T.alloc_local([count], dtype, layout=None))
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


def asm(text: str, constraints: str, *operands: Value, condition: Value = None) -> None:
    """PTX that TVM's own table cannot spell. `constraints` has a word for each operand, outputs first.

    With a `condition`, the text may use it as the predicate `p`.
    """
    label, words = re.sub(r"\W+", "_", text.removeprefix("@p ").split(" ")[0]), constraints.split()
    if condition is not None:
        text = f"{{ .reg .pred p; setp.ne.b32 p, %{len(words)}, 0; {text} }}"
        words, operands = [*words, "r"], (*operands, condition)
    name = f"asm_{label}_{zlib.crc32(f'{text}{words}'.encode()):08x}"
    outputs = sum(word[0] in "+=" for word in words)
    template = "template <class Output> " if outputs else ""
    parameters = ", ".join(f"{_C_TYPES.get(word, 'Output&')} v{at}" for at, word in enumerate(words))
    bound = [f'"{word}"(v{at})' for at, word in enumerate(words)]
    statement = (
        f'asm volatile("{text}" : {", ".join(bound[:outputs])} : {", ".join(bound[outputs:])} : "memory");'
    )
    source = f"\n{template}__forceinline__ __device__ void {name}({parameters}) {{\n  {statement}\n}}\n"
    T.evaluate(T.cuda.func_call(name, *operands, source_code=source))
