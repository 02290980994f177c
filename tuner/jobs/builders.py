"""A pool of build processes on this machine."""

import os
import queue
from concurrent.futures import Future, ThreadPoolExecutor

from tuner.cache import clear_leftovers
from tuner.database import Failure, Outcome
from tuner.hardware import Gpu
from tuner.measure.worker import Worker, WorkerDiedError, WorkerTimeoutError
from tuner.plan import Kernel, Schedule
from tuner.workload import Gemm

BUILD_TIMEOUT_S = 120.0
MAX_SLOTS_PER_CARD = 32  # each takes about 300 MB, and one card cannot keep up with more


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

    def build(self, gemm: Gemm, schedule: Schedule) -> Future[Kernel | Failure]:
        return self._threads.submit(self._build, gemm, schedule)

    def close(self) -> None:
        """Ends the builds in progress. Those that wait fail at once: cancelling them would wake no `wait`."""
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown()
        for worker in self._workers:
            worker.replace()
        clear_leftovers()

    def _build(self, gemm: Gemm, schedule: Schedule) -> Kernel | Failure:
        worker = self._idle.get()
        try:
            return worker.call("build", gemm, schedule, self._gpu, timeout_s=BUILD_TIMEOUT_S)
        except (WorkerDiedError, WorkerTimeoutError) as error:
            return Failure(Outcome.ABORTED, str(error))
        finally:
            self._idle.put(worker)
