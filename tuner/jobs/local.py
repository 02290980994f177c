"""Jobs on this machine: a build process for each core, and one process that measures."""

import os
import queue
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from tuner.cache import clear_leftovers
from tuner.database import Failure, Outcome
from tuner.hardware import Gpu
from tuner.measure.referee import Referee
from tuner.measure.worker import Worker, WorkerDiedError, WorkerTimeoutError
from tuner.plan import Kernel, Schedule
from tuner.workload import Gemm

BUILD_TIMEOUT_S = 120.0
MAX_BUILD_SLOTS = 32  # each takes about 300 MB, and one card cannot keep up with more


class LocalJobs:
    """Processes start when they are first needed, and end with the `with` block."""

    def __init__(self, gpu: Gpu, device: int = 0) -> None:
        self.build_slots = min(len(os.sched_getaffinity(0)), MAX_BUILD_SLOTS)
        self._gpu, self.card = gpu, ""
        builders = [Worker("tuner.jobs.builder:Builder") for _ in range(self.build_slots)]
        bench = Worker("tuner.measure.bench:Bench", device)
        self._workers = [*builders, bench]
        self._idle_builders: queue.LifoQueue[Worker] = queue.LifoQueue()
        for builder in builders:
            self._idle_builders.put(builder)
        self._referee = Referee(bench, gpu)
        self._building = ThreadPoolExecutor(self.build_slots)
        self._measuring = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.interrupt()
        for threads in (self._building, self._measuring):
            threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.replace()
        clear_leftovers()

    def build(self, gemm: Gemm, schedule: Schedule) -> Future[Kernel | Failure]:
        return self._building.submit(self._build, gemm, schedule)

    def measure(self, gemm: Gemm, kernel: Kernel) -> Future[float | Failure]:
        return self._measuring.submit(self._referee.measure, gemm, kernel)

    def heat(self, gemm: Gemm, kernels: Sequence[Kernel]) -> Future[list[float] | Failure]:
        return self._measuring.submit(self._referee.heat, gemm, kernels)

    def final(self, gemm: Gemm, kernels: Sequence[Kernel], seconds: float) -> Future[list[float | Failure]]:
        return self._measuring.submit(self._referee.final, gemm, kernels, seconds)

    def _build(self, gemm: Gemm, schedule: Schedule) -> Kernel | Failure:
        builder = self._idle_builders.get()
        try:
            return builder.call("build", gemm, schedule, self._gpu, timeout_s=BUILD_TIMEOUT_S)
        except (WorkerDiedError, WorkerTimeoutError) as error:
            return Failure(Outcome.ABORTED, str(error))
        finally:
            self._idle_builders.put(builder)
