"""Anything that the gate can check and the stopwatch can time."""

from contextlib import ExitStack
from typing import NamedTuple, Protocol

from tuner.errors import CudaError
from tuner.hardware import Gpu
from tuner.measure.driver import Device
from tuner.plan import Kernel
from tuner.runtime.launcher import LoadedKernel
from tuner.runtime.native.encoding import Variables
from tuner.workload import Gemm


class Operands(NamedTuple):
    """The addresses of dense matrices, and of the workspace."""

    a: int
    b: int
    c: int
    workspace: int


class Contender(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def launch(self, operands: Operands) -> None:
        """Puts one product in the device's stream, or raises CudaError."""


class KernelContender:
    """One of our kernels, through the launcher that also serves it."""

    def __init__(self, kernel: Kernel, gemm: Gemm, gpu: Gpu, device: Device, owner: ExitStack) -> None:
        self._gemm, self._gpu, self._stream = gemm, gpu, device.stream
        self._loaded = LoadedKernel(kernel, device.ordinal)
        owner.callback(self._loaded.unload)
        self.workspace_bytes = self._loaded.workspace_bytes(self._variables(Operands(0, 0, 0, 0)))

    def launch(self, operands: Operands) -> None:
        if (guard := self._loaded.launch(self._variables(operands), self._stream)) is not None:
            raise CudaError(f"the kernel needs {guard.needs}")

    def _variables(self, operands: Operands) -> Variables:
        gemm, (a, b, c, workspace) = self._gemm, operands
        sizes = gemm.m, gemm.n, gemm.k
        return Variables(
            workspace, self._gpu.multiprocessors, *sizes, a, gemm.k, b, gemm.b_row_length, c, gemm.n
        )
