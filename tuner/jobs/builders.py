"""A pool of build processes on this machine."""

import os
import queue
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

from tuner.cache import clear_leftovers
from tuner.compiler.twins import compiled_part, from_twin
from tuner.database import Failure, Outcome
from tuner.hardware import Gpu
from tuner.measure.worker import Worker, WorkerDiedError, WorkerTimeoutError
from tuner.plan import Kernel, Schedule
from tuner.rules.families import family_of
from tuner.workload import Gemm

BUILD_TIMEOUT_S = 120.0
MAX_SLOTS_PER_CARD = 32  # each takes about 300 MB, and one card cannot keep up with more
REMEMBERED_BUILDS = 256  # the latest; which is several searches' worth


def slots_for(cards: int) -> int:
    """How many build processes this machine runs for so many cards."""
    return min(len(os.sched_getaffinity(0)), MAX_SLOTS_PER_CARD * cards)


class Builders:
    """Processes start when they are first needed. A candidate that kills one fails alone."""

    def __init__(self, gpu: Gpu, slots: int | None = None) -> None:
        self.slots = slots or slots_for(1)
        self._gpu = gpu
        self._workers = [Worker("tuner.jobs.builder:Builder") for _ in range(self.slots)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.slots)
        self._twin_threads = ThreadPoolExecutor(2 * self.slots)  # which mostly wait, and so hold no slot
        self._latest: dict[tuple[Gemm, Schedule], Future[Kernel | Failure]] = {}  # by `compiled_part`
        self._lock = threading.Lock()

    def build(self, gemm: Gemm, schedule: Schedule) -> Future[Kernel | Failure]:
        """A twin of a recent schedule takes that one's binary."""
        key = gemm, compiled_part(schedule)
        with self._lock:
            if key in self._latest and not _has_failed(self._latest[key]):
                return self._twin_threads.submit(self._build_after, self._latest[key], gemm, schedule)
            self._latest[key] = future = self._threads.submit(self._build, gemm, schedule)
            if len(self._latest) > REMEMBERED_BUILDS:
                del self._latest[next(iter(self._latest))]
        return future

    def close(self) -> None:
        """Ends the builds in progress. Those that wait fail at once: cancelling them would wake no `wait`."""
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown()
        self._twin_threads.shutdown()
        for worker in self._workers:
            worker.replace()
        clear_leftovers()

    def _build_after(
        self, twin: Future[Kernel | Failure], gemm: Gemm, schedule: Schedule
    ) -> Kernel | Failure:
        """Only a success is shared, since a failure may lie in the decisions that differ."""
        with suppress(CancelledError):
            kernel = twin.result()
            if isinstance(kernel, Kernel) and not any(
                family_of(schedule).violations(gemm, schedule, self._gpu)
            ):
                return from_twin(gemm, schedule, self._gpu, kernel)
        return self._build(gemm, schedule)

    def _build(self, gemm: Gemm, schedule: Schedule) -> Kernel | Failure:
        worker = self._idle.get()
        try:
            return worker.call("build", gemm, schedule, self._gpu, timeout_s=BUILD_TIMEOUT_S)
        except (WorkerDiedError, WorkerTimeoutError) as error:
            return Failure(Outcome.ABORTED, str(error))
        finally:
            self._idle.put(worker)


def _has_failed(build: Future[Kernel | Failure]) -> bool:
    if not build.done():
        return False
    return build.cancelled() or build.exception() is not None or isinstance(build.result(), Failure)
