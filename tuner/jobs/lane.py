"""Builders and a card, as the jobs of one search."""

from collections.abc import Sequence
from concurrent.futures import Future

from tuner.database import Failure
from tuner.errors import CudaError
from tuner.jobs.builders import Builders
from tuner.jobs.card import Card
from tuner.plan import Kernel, Schedule
from tuner.workload import Gemm


class Lane:
    """It closes neither, since others may share the builders. Without a card it only builds."""

    def __init__(self, builders: Builders, card: Card | None, eager: bool = True) -> None:
        """With `eager`, the first build starts the measuring process and the lane's builders too."""
        self._builders, self._card, self._cold = builders, card, card if eager else None
        self.build_slots, self.card = builders.slots, ""

    def build(self, gemm: Gemm, schedule: Schedule) -> Future[Kernel | Failure]:
        if (card := self._cold) is not None:
            self._cold = None
            card.warm()
            self._builders.warm(self.build_slots)
        return self._builders.build(gemm, schedule)

    def measure(self, gemm: Gemm, kernel: Kernel) -> Future[float | Failure]:
        return self._used().measure(gemm, kernel)

    def heat(self, gemm: Gemm, kernels: Sequence[Kernel]) -> Future[list[float] | Failure]:
        return self._used().heat(gemm, kernels)

    def final(self, gemm: Gemm, kernels: Sequence[Kernel], seconds: float) -> Future[list[float | Failure]]:
        return self._used().final(gemm, kernels, seconds)

    def _used(self) -> Card:
        if self._card is None:
            raise CudaError("this run has no GPU to measure on")
        self.card = self._card.uuid
        return self._card
