"""Verification's real kernels on the CPU, and a contender in NumPy that works on any device."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from tests.support import reference
from tuner.hardware import H100
from tuner.measure import harness
from tuner.measure.data import numbers
from tuner.workload import CHAINED, A, B, C


class HostDevice:
    def __init__(self, folder):
        (folder / "harness.cc").write_text(harness.source(), encoding="utf-8")
        # GCC 12's vectoriser drops a pair of roundings from double to float.
        flags = [
            "-std=c++17",
            "-O2",
            "-fno-tree-vectorize",
            "-shared",
            "-fPIC",
            "-ffp-contract=off",
            "-fcf-protection=none",
        ]
        shim = Path(__file__).with_name("host.h")
        subprocess.run(
            ["g++", *flags, "-include", shim, "harness.cc", "-o", "harness.so"], cwd=folder, check=True
        )
        self.library, self.blocks = ctypes.CDLL(str(folder / "harness.so")), {}

    def allocate(self, byte_count, owner):
        block = np.full(byte_count, 0xAB, np.uint8)
        self.blocks[block.ctypes.data] = block
        owner.callback(self.blocks.pop, block.ctypes.data)
        return block.ctypes.data

    def fill_bytes(self, address, byte_count, value):
        ctypes.memset(address, value, byte_count)

    def copy(self, target, source, byte_count):
        ctypes.memmove(target, source, byte_count)

    def read(self, address, byte_count):
        return ctypes.string_at(address, byte_count)

    def write(self, address, content):
        ctypes.memmove(address, content, len(content))

    def synchronize(self):
        pass

    def launch(self, entry, blocks, threads, *arguments):
        values = [
            (ctypes.c_double if isinstance(each, float) else ctypes.c_int64)(each) for each in arguments
        ]
        if entry == "multiply":
            self.library.run_blocks(self.library.multiply, blocks, *values)
        else:
            getattr(self.library, entry)(*values)


class HostHarness(harness.Harness):
    def __init__(self, folder):
        super().__init__(HostDevice(folder), H100)

    def _load(self):
        return {entry: entry for entry in harness.ENTRIES}


def read(device, address, dtype, *shape):
    kind = reference.TYPES[dtype]
    return np.frombuffer(device.read(address, int(np.prod(shape)) * kind.itemsize), kind).reshape(shape)


def logical_inputs(device, gemm, operands):
    """A, B and the extras, as tests/support/reference.py takes them."""

    def logical(operand):
        address, is_weight = operands[operand.name], operand.name in (B, CHAINED)
        if is_weight and gemm.is_quantised:
            rows = read(
                device,
                address,
                "uint8",
                operand.batch,
                operand.rows,
                operand.bytes // operand.batch // operand.rows,
            )
            values = np.stack([reference.unpacked(each, gemm.b_dtype) for each in rows])
        elif operand.is_timed_by_columns:
            values = read(device, address, operand.dtype, 1, operand.columns, operand.rows).mT
        else:
            values = read(device, address, operand.dtype, operand.batch, operand.rows, operand.pitch)
            values = values.mT if operand.is_transposed and (is_weight or operand.name == A) else values
        return (values if operand.batch > 1 or operand.is_per_expert else values[0]).astype(np.float64)

    return logical(gemm.a), logical(gemm.b), {each.name: logical(each) for each in gemm.read_extras}


class InNumPy:
    """Runs `compute(gemm, a, b, extras, numbers)` on the host. Leaves out the last `unwritten` bytes."""

    workspace_bytes = 0
    next_outputs = staticmethod(reference.next_outputs)

    def __init__(self, device, gemm, compute=reference.result, approximate=False, unwritten=0):
        self.device, self.gemm, self.compute = device, gemm, compute
        self.approximate, self.unwritten = approximate, unwritten

    def launch(self, operands):
        self.inputs = logical_inputs(self.device, self.gemm, operands)
        self.output = self.compute(self.gemm, *self.inputs, numbers(self.gemm))
        content = self.output.tobytes()
        assert len(content) == self.gemm.c.bytes
        self.device.write(operands[C], content[: len(content) - self.unwritten])
        for name, values in self.next_outputs(self.gemm, self.output, self.inputs[2]).items():
            self.device.write(operands[name], values.tobytes())
