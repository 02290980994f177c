"""The one stopwatch: CUDA graphs of back-to-back calls, over random operands that rotate past the L2."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tuner.measure.contender import Contender, Operands
from tuner.measure.data import Data, distribution
from tuner.measure.harness import Harness
from tuner.measure.rotation import Rotation
from tuner.workload import Gemm, byte_width

VERSION = 1  # raised whenever the gate or the stopwatch changes what a trial means

GRAPH_US = 1000.0  # long enough that the few microseconds between replays do not count
QUICK_REPLAYS = 3
QUICK_US = 20_000.0
MIN_ROUNDS = 8
_ROUNDS_AT_ONCE = 4


class _Graph(NamedTuple):
    replay: Callable[[], None]
    calls: int
    expected_us: float


class Stopwatch:
    def __init__(self, harness: Harness, gemm: Gemm, owner: ExitStack) -> None:
        self._device = device = harness.device
        rotation = Rotation(gemm, harness.gpu)
        starts = [device.allocate(rotation.sets * stride, owner) for stride in rotation.strides]
        for seed, (start, stride) in enumerate(zip(starts[:2], rotation.strides, strict=False)):
            count = rotation.sets * stride // byte_width(gemm.dtype)
            harness.fill(start, count, gemm.dtype, distribution(gemm, Data.SIGNED), -1 - seed)
        self._sets = [
            [start + index * stride for start, stride in zip(starts, rotation.strides, strict=True)]
            for index in range(rotation.sets)
        ]
        self._flush: Callable[[], None] | None = None
        if rotation.flush_bytes:
            scratch = device.allocate(rotation.flush_bytes, owner)
            self._flush = functools.partial(device.fill_bytes, scratch, rotation.flush_bytes, 0)

    def quick_us(self, contender: Contender) -> float:
        """One call's time, well enough to rank a candidate."""
        with ExitStack() as owner:
            graph = self._graph(contender, owner)
            replays = QUICK_REPLAYS if QUICK_REPLAYS * graph.expected_us < QUICK_US else 1
            _, *samples = self._device.time_us([graph.replay] * (1 + replays), self._flush)
        return statistics.median(samples) / graph.calls

    def race(self, contenders: Sequence[Contender], seconds: float) -> list[list[float]]:
        """Samples of one call's time for each contender, interleaved under continuous load.

        The order changes every round. The first quarter of the rounds lets the clocks settle, and is dropped.
        """
        with ExitStack() as owner:
            graphs = [self._graph(contender, owner) for contender in contenders]
            samples: list[list[float]] = [[] for _ in graphs]
            shuffler, spent_us = random.Random(0), 0.0
            while spent_us < seconds * 1e6 or len(samples[0]) < MIN_ROUNDS:
                order = [
                    i
                    for _ in range(_ROUNDS_AT_ONCE)
                    for i in shuffler.sample(range(len(graphs)), len(graphs))
                ]
                # The first replay finds the stream idle, so its time includes the host's.
                _, *times = self._device.time_us([graphs[i].replay for i in (order[-1], *order)], self._flush)
                for index, time_us in zip(order, times, strict=True):
                    samples[index].append(time_us / graphs[index].calls)
                spent_us += sum(times)
        return [each[len(each) // 4 :] for each in samples]

    def _graph(self, contender: Contender, owner: ExitStack) -> _Graph:
        workspace = (
            self._device.allocate(contender.workspace_bytes, owner) if contender.workspace_bytes else 0
        )
        launches = [
            functools.partial(contender.launch, Operands(a, b, c, workspace)) for a, b, c in self._sets
        ]
        lap_us = len(launches) * min(self._device.time_us(launches[:2]))
        laps = 1 if self._flush else math.ceil(GRAPH_US / lap_us)

        def work() -> None:
            for launch in launches * laps:
                launch()

        return _Graph(self._device.capture(work, owner), laps * len(launches), laps * lap_us)
