"""What a search needs of the machines that work for it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol, runtime_checkable

from tuner.database import Failure
from tuner.plan import Kernel, Schedule
from tuner.workload import Gemm

MAX_CARDLESS_LANES = 8  # their searches share one interpreter


class Jobs(Protocol):
    """All for one kind of card. A candidate's failure is a result; a future raises only for other causes."""

    build_slots: int  # how many builds run at once
    card: str  # the UUID of the physical card that ran its latest job; empty before that, or without one

    def build(self, gemm: Gemm, schedule: Schedule) -> Future[Kernel | Failure]: ...

    def measure(self, gemm: Gemm, kernel: Kernel) -> Future[float | Failure]:
        """The exact gate, then a short timing, in microseconds."""

    def heat(self, gemm: Gemm, kernels: Sequence[Kernel]) -> Future[list[float] | Failure]:
        """Interleaved timings on a card that rests between turns, for kernels that `measure` has passed."""

    def final(self, gemm: Gemm, kernels: Sequence[Kernel], seconds: float) -> Future[list[float | Failure]]:
        """Every check, then an interleaved timing of about `seconds` on one card."""


@runtime_checkable
class Fleet(Protocol):
    """Lends its cards, each to one shape at a time. They share its builders.

    In a run that measures nothing it lends the builders alone, to several shapes at once.
    """

    @property
    def lanes(self) -> int:
        """How many shapes it can serve at once, at present. At least 1."""

    def take(self) -> Jobs | None:
        """None while all are taken or none has come yet. Raises a TunerError once none can be expected."""

    def release(self, jobs: Jobs) -> None: ...
