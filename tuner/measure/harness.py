"""Runs the kernels of `harness.cu`."""

import struct
from contextlib import ExitStack
from pathlib import Path

from tuner.compiler.nvrtc import compile_cuda
from tuner.hardware import Gpu
from tuner.measure.data import Integers, Normal, Tolerance
from tuner.measure.driver import Device
from tuner.plan import ceil_div
from tuner.workload import Gemm

SOURCE = Path(__file__).with_name("harness.cu")
ENTRIES = ("fill_integers", "fill_normal", "reference", "compare", "count_other_bytes", "checksum")
_TYPES = ("float16", "bfloat16", "float32", "int8", "int32")  # in the order of `Type`
_THREADS = 256
_REFERENCE_SIDE = 64
_TALLY = struct.Struct("QQ")


class Harness:
    def __init__(self, device: Device, gpu: Gpu) -> None:
        self.device, self.gpu = device, gpu
        self._functions = device.load(
            compile_cuda(SOURCE.read_text(encoding="utf-8"), gpu.arch).cubin, ENTRIES
        )
        self._tally = device.allocate(_TALLY.size, ExitStack())  # for the life of the process

    def fill(self, address: int, count: int, dtype: str, source: Integers | Normal, seed: int) -> None:
        target = address, count, _TYPES.index(dtype), seed
        if isinstance(source, Integers):
            self._sweep("fill_integers", *target, source.low, source.high, float(source.density))
        else:
            self._sweep("fill_normal", *target, float(source.scale), int(source.positive))

    def reference(self, gemm: Gemm, a: int, b: int, expected: int) -> None:
        blocks = ceil_div(gemm.m, _REFERENCE_SIDE) * ceil_div(gemm.n, _REFERENCE_SIDE)
        b_strides = (gemm.n, 1) if gemm.b_layout == "kn" else (1, gemm.k)
        arguments = a, b, expected, _TYPES.index(gemm.dtype), gemm.m, gemm.n, gemm.k, *b_strides
        self.device.launch(self._functions["reference"], blocks, _THREADS, *arguments)

    def compare(self, gemm: Gemm, result: int, expected: int, tolerance: Tolerance) -> tuple[int, int]:
        """How many elements miss, and the index of the first."""
        bounds = float(tolerance.relative), float(tolerance.absolute)
        count, dtype = gemm.m * gemm.n, _TYPES.index(gemm.out_dtype)
        misses, complement = self._tallied("compare", result, expected, count, dtype, *bounds)
        return misses, 2**64 - 1 - complement

    def count_other_bytes(self, address: int, count: int, value: int) -> int:
        return self._tallied("count_other_bytes", address, count, value)[0]

    def checksum(self, address: int, byte_count: int) -> int:
        return self._tallied("checksum", address, byte_count // 8)[0]

    def _sweep(self, entry: str, *arguments: int | float) -> None:
        self.device.launch(self._functions[entry], 8 * self.gpu.multiprocessors, _THREADS, *arguments)

    def _tallied(self, entry: str, *arguments: int | float) -> tuple[int, ...]:
        self.device.fill_bytes(self._tally, _TALLY.size, 0)
        self._sweep(entry, self._tally, *arguments)
        return _TALLY.unpack(self.device.read(self._tally, _TALLY.size))
