"""Statements for TVM's TIRx builder.

Each function appends to the function being built. Python's `for` and `if` run while generating; `loop`
and `when` become the kernel's control flow.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

from tuner.intrinsics import Value as Value
from tuner.intrinsics.inline import Effect, asm_call

T = builder  # code that imports TVM only when it emits takes this from here too


def ptx(instruction: str, *operands: Value, **options: Value) -> None:
    """Emits an instruction of TVM's table. Destinations come first, and must be registers."""
    T.evaluate(_looked_up(instruction)(*operands, **options))


@functools.cache
def _looked_up(instruction: str) -> Any:
    """Finds an instruction. It is cached, since TVM searches its table for each word of the name."""
    return T.ptx[instruction]


def registers(name: str, count: int, dtype: str) -> list[Value]:
    array = IRBuilder.name(name, T.alloc_local([count], dtype, layout=None))
    return [array[index] for index in range(count)]


def assign(target: Value, value: Value) -> None:
    T.buffer_store(target.source, value, list(target.indices))


def register(name: str, value: Value, dtype: str = "int32") -> Value:
    """Declares one register that starts as `value`."""
    (target,) = registers(name, 1, dtype)
    assign(target, u32(value) if dtype == "uint32" else value)
    return target


def u32(value: Value) -> Value:
    return T.uint32(value) if isinstance(value, int) else value.astype("uint32")


def kept(value: Value) -> Value:
    """Returns an unsigned word that stays in a register, and is not worked out again in a loop."""
    (target,) = registers("kept", 1, "uint32")
    asm("mov.b32 %0, %1;", "=r r", target, u32(value))
    return target


def quotient(dividend: Value, reciprocal: Value, bits: int) -> Value:
    """Divides by multiplying with a reciprocal that has so many bits of fraction."""
    product = dividend.astype("uint64") * reciprocal.astype("uint64")
    return register("quotient", (product >> T.uint64(bits)).astype("int32"))


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def loop(name: str, count: Value) -> Iterator[Value]:
    with T.serial(0, count, unroll=False) as index:
        yield IRBuilder.name(name, index)


def asm(text: str, constraints: str, *operands: Value, condition: Value = None) -> None:
    """Emits inline PTX that clobbers memory. With a `condition`, the text may use it as the predicate `p`."""
    label = f"asm_{text.removeprefix('@p ').split(' ')[0]}"
    if condition is not None:
        text = f"{{ .reg .pred p; setp.ne.b32 p, %{len(operands)}, 0; {text} }}"
        constraints, operands = f"{constraints} r", (*operands, condition)
    T.evaluate(asm_call(label, text, constraints, *operands, effect=Effect.MEMORY))
