"""A kernel that NumPy runs in the host's memory, knowing only what a launch tells a real one."""

import ctypes
from dataclasses import replace

import numpy as np

import tuner
from tests.support import reference
from tuner.database import Environment, Record, Status
from tuner.hardware import H100
from tuner.plan import Kernel, Plan, Schedule, evaluate, variable_names
from tuner.runtime.catalogue import Catalogue
from tuner.workload import CHAINED, A, B, C, Gemm


def record_of(gemm, guards=()):
    kernel = Kernel(gemm.key.encode(), Plan((), tuple(guards)))
    return Record(gemm, H100, Schedule.of("mma", {}), Environment("", 1, 1, ""), Status.MEASURED, kernel, 1.0)


def serving(*gemms):
    return tuner.Kernels(Catalogue(map(record_of, gemms), "my.db", allow_predicted=False))


def _array(address, dtype, shape, strides):
    dtype = reference.TYPES[dtype]
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])


class HostKernel:
    needs_workspace = False
    ran = None  # the workload of the last record that ran

    def __init__(self, kernel, device):
        self.gemm, self.guards = Gemm.from_key(kernel.cubin.decode()), kernel.plan.guards

    def launch(self, call, stream):
        gemm = replace(self.gemm, m=call["m"])
        if refusal := next((guard for guard in self.guards if not evaluate(guard.condition, call)), None):
            return refusal
        assert [call[name] for name in ("n", "k", "batch")] == [gemm.n, gemm.k, gemm.batch]
        arrays = {each.name: _operand(gemm, call, each) for each in gemm.operands}
        a, b, out = map(arrays.pop, (A, B, C))
        numbers = {name: np.int32(call[f"{name}.bits"]).view(np.float32) for name in gemm.numbers}
        result = reference.result(gemm, a, b, arrays, numbers)
        written = slice(max(arrays["group_ends"].max(), 0)) if "group_ends" in arrays else ...
        out[written] = result[written]
        for name, values in reference.next_outputs(gemm, result, arrays).items():
            arrays[name][...] = values
        HostKernel.ran = self.gemm
        return None


def _operand(gemm, call, operand):
    """A, B and a chained matrix are logical, and the others are as they are stored."""
    address, *names = variable_names(operand.name)
    row, column, batch = (call[name] for name in names)
    shape, strides = (operand.batch, operand.rows, operand.columns), (batch, row, column)
    if gemm.is_quantised and operand.name in (B, CHAINED):
        batch, row, columns = (each * operand.bits // 8 for each in (batch, row, operand.columns))
        rows = _array(call[address], "uint8", (*shape[:2], columns), (batch, row, 1))
        array = np.stack([reference.unpacked(each, gemm.b_dtype) for each in rows])
    else:
        array = _array(call[address], operand.dtype, shape, strides)
        array = array.swapaxes(1, 2) if operand.is_transposed and operand.name in (A, B, CHAINED) else array
    return array if operand.batch > 1 or operand.is_per_expert else array[0]
