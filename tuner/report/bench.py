"""What runs inside a report's measuring process: the tuner's bench, which here also runs the libraries."""

import statistics
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tuner.measure.bench import Bench
from tuner.measure.contender import Contender
from tuner.measure.floor import is_power_limited
from tuner.report.baselines import cublaslt, cutlass
from tuner.report.baselines.candidate import BaselineUnavailableError, Candidate
from tuner.report.comparison import Timing
from tuner.report.pick import CUBLASLT, Pick
from tuner.report.sensors import Sensors
from tuner.workload import Gemm

BURST_S = 0.3
RESTED_BURST_S = 0.6
SUSTAINED_ROUNDS = 4
SUSTAINED_TURN_S = 0.22


class ReportBench(Bench):
    def __init__(self, ordinal: int, cutlass_build: "cutlass.CutlassBuild | None") -> None:
        super().__init__(ordinal)
        self._cutlass_build, self._sensors = cutlass_build, Sensors(self._harness.device)
        self._offered: dict[tuple[str, str], dict[str, Candidate]] = {}
        self._offered_for: Gemm | None = None
        self.conditions()  # loads cuBLASLt, for which a candidate's time limit is too short

    def conditions(self) -> dict[str, str]:
        try:
            return self._sensors.conditions() | {CUBLASLT: cublaslt.version()}
        except BaselineUnavailableError:
            return self._sensors.conditions()

    def names(self, library: str, variants_of: str = "") -> dict[str, bool]:
        """Each candidate's name, and whether it splits K."""
        return {
            name: candidate.splits_k for name, candidate in self._candidates(library, variants_of).items()
        }

    def timings(self, kernels: list[Any]) -> list[tuple[Timing, Timing | None]]:
        """Each one's burst timing, and its sustained one where the power limit matters."""
        limited = is_power_limited(self._workload, self._gpu)
        with ExitStack() as owner:
            contenders = [self._load(kernel, owner) for kernel in kernels]
            samples = self._stopwatch.burst(contenders, RESTED_BURST_S if limited else BURST_S, rest=limited)
            bursts = map(Timing.of, samples)
            sustained = self._sustained(contenders) if limited else [None] * len(kernels)
            return list(zip(bursts, sustained, strict=True))

    def _sustained(self, contenders: list[Contender]) -> list[Timing | None]:
        readings: dict[int, list[tuple[int | None, int | None]]] = defaultdict(list)
        samples = self._stopwatch.sustained(
            contenders,
            SUSTAINED_ROUNDS,
            SUSTAINED_TURN_S,
            lambda index: readings[index].append(self._sensors.read()),
        )
        timings: list[Timing | None] = []
        for index, each in enumerate(samples):
            clock_mhz, power_w = (_typical(values) for values in zip(*readings[index], strict=True))
            timings.append(replace(Timing.of(each), clock_mhz=clock_mhz, power_w=power_w))
        return timings

    def _load(self, kernel: Any, owner: ExitStack) -> Contender:
        if not isinstance(kernel, Pick):
            return super()._load(kernel, owner)
        return self._candidates(kernel.library, kernel.name if kernel.variant else "")[kernel.label]

    def _candidates(self, library: str, variants_of: str) -> dict[str, Candidate]:
        gemm, stream = self._workload, self._harness.device.stream
        if gemm != self._offered_for:
            self._offered, self._offered_for = {}, gemm
        if (library, variants_of) not in self._offered:
            if variants_of:
                found = self._candidates(library, "")[variants_of].variants()
            elif library == CUBLASLT:
                found = cublaslt.candidates(gemm, stream)
            else:
                assert self._cutlass_build is not None, "CUTLASS is asked for only once it is built"
                found = cutlass.candidates(self._cutlass_build, gemm, self._gpu, stream)
            self._offered[library, variants_of] = {candidate.name: candidate for candidate in found}
        return self._offered[library, variants_of]


def _typical(values: tuple[int | None, ...]) -> int | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None
