"""All of a race that needs a GPU, through PyTorch's graphs and events."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tuner.measure.rotation import L2_MULTIPLE
from tuner.runtime.devices import gpu_at

SHORT_TURNS_S = 0.3  # in all
LONG_TURN_S = 0.4
_COPIED_BYTES = 1 << 30


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def replay_us(graphs: Sequence[Any], clear: Callable[[], object], replays: int = 1) -> list[float]:
    """One replay's time in each turn, from its later half.

    A replay before the first turn only fills the stream, so that no time includes the host's.
    """
    graphs[0].replay()
    spans, settling = [], replays // 2
    for graph in graphs:
        clear()
        for _ in range(settling):
            graph.replay()
        start = _mark()
        for _ in range(replays - settling):
            graph.replay()
        spans.append((start, _mark()))
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) / (replays - settling) for start, end in spans]


class Cuda:
    device = "cuda"

    def __init__(self) -> None:
        self.gpu = gpu_at(0)
        self._clear = torch.zeros(L2_MULTIPLE * self.gpu.l2_bytes // 4, device=self.device).sum
        self._first: Any = None  # graph of a row, which keeps alive the memory pool that its graphs share
        source, target = torch.ones(2, _COPIED_BYTES // 4, device=self.device)
        copy, _ = self.captured(lambda: torch.neg(source, out=target))  # a graph's own copies can be slower
        self.copy_gb_per_s = 2e-3 * _COPIED_BYTES / min(self.turns_us([copy] * 8))

    def captured(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        """A graph and its result, which holds until another graph is replayed."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._first and self._first.pool()):
            result = function()
        self._first = self._first or graph
        return graph, result

    def turns_us(self, graphs: Sequence[Any], replays: int = 1) -> list[float]:
        return replay_us(graphs, self._clear, replays)

    def synchronise(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        """Ends a row, and leaves the memory to the process that measures the next workload."""
        self._first = None
        gc.collect()  # or graphs and kernels could be unloaded during a later capture
        torch.cuda.empty_cache()
