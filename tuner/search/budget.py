"""Shares a run's wall time between its shapes."""

import math
import time
from collections.abc import Callable


class Budget:
    def __init__(self, seconds: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._end = math.inf if seconds is None else clock() + seconds
        self._shape_end = self._end
        self.interrupted = False

    def start_shape(self, shapes_left: float) -> None:
        """An equal share of what is left, so that time which one shape does not use goes to the rest."""
        self._shape_end = self._clock() + self.run_left_s / shapes_left

    def interrupt(self) -> None:
        self.interrupted = True

    @property
    def run_left_s(self) -> float:
        return self._left_s(self._end)

    @property
    def shape_left_s(self) -> float:
        return self._left_s(self._shape_end)

    def _left_s(self, end: float) -> float:
        return 0.0 if self.interrupted else max(end - self._clock(), 0.0)
