"""Jobs on this machine: a build process for each core, and one process that measures on each card."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Self

from tuner.database import Failure
from tuner.hardware import Gpu
from tuner.jobs.builders import Builders
from tuner.jobs.card import Card
from tuner.plan import Kernel, Schedule
from tuner.workload import Gemm


class LocalJobs:
    """Processes start when they are first needed, and end with the `with` block."""

    def __init__(self, gpu: Gpu, device: int = 0, note: Callable[[str], None] | None = None) -> None:
        self._builders, self._card = Builders(gpu), Card(gpu, device, note)
        self.build_slots, self.card = self._builders.slots, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._builders):
            self._card.close()

    def build(self, gemm: Gemm, schedule: Schedule) -> Future[Kernel | Failure]:
        return self._builders.build(gemm, schedule)

    def measure(self, gemm: Gemm, kernel: Kernel) -> Future[float | Failure]:
        return self._used().measure(gemm, kernel)

    def heat(self, gemm: Gemm, kernels: Sequence[Kernel]) -> Future[list[float] | Failure]:
        return self._used().heat(gemm, kernels)

    def final(self, gemm: Gemm, kernels: Sequence[Kernel], seconds: float) -> Future[list[float | Failure]]:
        return self._used().final(gemm, kernels, seconds)

    def _used(self) -> Card:
        self.card = self._card.uuid
        return self._card
