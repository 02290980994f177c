"""What a report found for one workload, as plain values that can be stored and drawn again."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from tuner.database.checks import check_positive, check_text
from tuner.hardware import ARCHITECTURES, Gpu
from tuner.workload import Gemm

SAFE_M = 0  # a safe record has no M of its own
_OPTIONAL = "stand_in", "isolated", "isolated_name", "allowance_us"  # of an entry, in JSON


class Role(StrEnum):
    TUNER = "tuner"  # what `tuner.load` serves
    TUNER_PDL_ON = "tuner_pdl_on"  # the same binary with dependent launch, where it is served without
    TUNER_PDL_OFF = "tuner_pdl_off"  # and the other way round
    CUBLASLT_DEFAULT = "cublaslt_default"
    CUBLASLT_TUNED = "cublaslt_tuned"
    CUTLASS = "cutlass"
    CONTROL = "control"  # cuBLASLt's default once more, which must tie with itself
    TUNER_PLAIN = "tuner_plain"  # ours without the prologue and the epilogue, which shows what they cost
    TUNER_ORDINARY = "tuner_ordinary"  # ours without batch invariance, likewise
    # These are timed in another process than those above, and are compared only with each other.
    TUNER_BESIDE_RIVALS = "tuner_beside_rivals"
    DEEP_GEMM = "deep_gemm"
    VLLM_CUTLASS = "vllm_cutlass"
    CUBLASLT_BLOCKS = "cublaslt_blocks"
    FLASHINFER = "flashinfer"
    MARLIN = "marlin"
    MACHETE = "machete"
    HUMMING = "humming"
    FUSED_EXPERTS = "fused_experts"
    TRITON_EXPERTS = "triton_experts"
    GROUPED_MM = "grouped_mm"
    MATMUL_OGS = "matmul_ogs"


@dataclass(frozen=True)
class Timing:
    """One call's time: the median of the samples, and their quartiles."""

    median_us: float
    low_us: float
    high_us: float
    samples: int
    clock_mhz: int | None = None  # the multiprocessors', while it ran
    power_w: int | None = None

    @staticmethod
    def of(samples_us: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples_us, method="inclusive")
        return Timing(median, low, high, len(samples_us))

    @staticmethod
    def single(time_us: float) -> "Timing":
        return Timing(time_us, time_us, time_us, samples=1)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        return (self.high_us - self.low_us) / self.median_us


@dataclass(frozen=True)
class Entry:
    """One contender. It has either a burst timing or a reason for its absence."""

    name: str = ""  # of the schedule, kernel or algorithm
    burst: Timing | None = None
    sustained: Timing | None = None  # for compute-bound workloads only
    absent: str = ""
    tried: int = 0  # the candidates that it is the best of
    another_run: bool = False  # timed elsewhere, so it has no spread and was not interleaved
    remarks: tuple[str, ...] = ()  # candidates that failed verification, another accumulator, ...
    stand_in: str = ""  # how what a library ran differs from the workload, if it does
    # Between two ordinary kernels, for short workloads only. The two timings above are back to back.
    isolated: Timing | None = None
    isolated_name: str = ""  # if another of a library's candidates is its best there
    allowance_us: float = 0.0  # for the separate kernels that would complete a stand-in, if any could

    @property
    def timing(self) -> Timing | None:
        """The one that verdicts and means use."""
        return self.isolated or self.sustained or self.burst


@dataclass(frozen=True)
class Comparison:
    gemm: Gemm
    gpu: Gpu
    status: str  # of our record: measured, predicted, missing, or failed if it did not pass verification here
    entries: Mapping[Role, Entry]  # always has TUNER; any other may be left out
    conditions: Mapping[str, str] = field(default_factory=dict)  # date, driver, libraries, power limit, ...
    search: tuple[tuple[int, float], ...] = ()  # (trial number, time in µs) whenever the best improved
    record_m: int | None = None  # in a report over M, that of the record which served; 0 for the safe one
    binary: str = ""  # a checksum of our kernel, if known
    span_start: "Comparison | None" = None  # the same record at the first M of its span, where it is weakest

    @property
    def back_to_back(self) -> "Comparison":
        """The comparison without its isolated times."""
        entries = {
            role: replace(each, isolated=None, isolated_name="") for role, each in self.entries.items()
        }
        return replace(self, entries=entries)

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": {**json.loads(self.gemm.key), "count": self.gemm.count},
            "gpu": asdict(self.gpu),
            "status": self.status,
            "entries": {str(role): _entry_json(entry) for role, entry in self.entries.items()},
            "conditions": dict(self.conditions),
            "search": [list(point) for point in self.search],
            **({} if self.record_m is None else {"record_m": self.record_m}),
            **({"binary": self.binary} if self.binary else {}),
            **({"span_start": self.span_start.to_json()} if self.span_start else {}),
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Comparison":
        comparison = Comparison(
            gemm=Gemm(**data["workload"]),
            gpu=Gpu(**data["gpu"]),
            status=data["status"],
            entries={Role(role): _entry(entry) for role, entry in data["entries"].items()},
            conditions=data["conditions"],
            search=tuple((number, time_us) for number, time_us in data["search"]),
            record_m=data.get("record_m"),
            binary=data.get("binary", ""),
            span_start=Comparison.from_json(data["span_start"]) if "span_start" in data else None,
        )
        return _checked(comparison)


def _entry_json(entry: Entry) -> dict[str, Any]:
    return {name: value for name, value in asdict(entry).items() if value or name not in _OPTIONAL}


def _entry(data: Mapping[str, Any]) -> Entry:
    timings = {name: data[name] and Timing(**data[name]) for name in ("burst", "sustained")}
    if "isolated" in data:
        timings["isolated"] = Timing(**data["isolated"])
    return Entry(**{**data, **timings, "remarks": tuple(data["remarks"])})


def _checked(comparison: Comparison) -> Comparison:
    """Refuses here, where its row or line is known, what would break the arithmetic or the layout later."""
    gpu = comparison.gpu
    if Role.TUNER not in comparison.entries:
        raise ValueError("it has no entry for tuner")
    if gpu.arch not in ARCHITECTURES:
        raise ValueError(f"its architecture {gpu.arch!r} is unknown")
    check_positive("a GPU's figure", gpu.multiprocessors, gpu.clock_mhz, gpu.memory_gb_per_s)
    check_text(gpu.name, comparison.status, comparison.binary, *comparison.conditions.values())
    if comparison.record_m is not None and comparison.record_m != SAFE_M:
        Gemm(comparison.record_m, 1, 1)
    for trial, time_us in comparison.search:
        check_positive("a point of the search", trial + 1, time_us)
    for entry in comparison.entries.values():
        _check_entry(entry)
    return comparison


def _check_entry(entry: Entry) -> None:
    check_text(entry.name, entry.absent, entry.stand_in, entry.isolated_name, *entry.remarks)
    check_positive("an allowance", entry.allowance_us or 1)
    for timing in (entry.burst, entry.sustained, entry.isolated):
        if timing is not None:
            check_positive("a time", timing.median_us, timing.low_us, timing.high_us)
            check_positive("a reading", timing.samples, timing.clock_mhz or 1, timing.power_w or 1)
