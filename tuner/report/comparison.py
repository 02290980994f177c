"""The values that a report is made of, and its verdict on two timings."""

import math
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from tuner.database.comparison import SAFE_M, Comparison, Entry, Role, Timing  # noqa: F401
from tuner.measure.benchmark import Samples

# Two graphs of one kernel differ by up to this much, however tight each one's own samples are.
LEAST_NOISE = 0.01
SUPERSEDED = "another schedule has been stored since this report"
WHILE_TUNING = "it was timed briefly while tuning, and no report has run since"
ANOTHER_M = "no record is tuned for this M, so PyTorch keeps the call"
LOSES_NEARBY = "its record loses at another M, so PyTorch keeps the call"
NOT_ROUTED = (ANOTHER_M, LOSES_NEARBY)
PER_SEQUENCE = "the engine runs it for each sequence's last token, so prefill counts it at M = 1"
SPARE = "its layer is counted as another shape, which the engine prefers or its first GPU runs"
SPLIT = "it is half of a split norm, whose layer is counted as its whole product"
LAST_DECODE_M = 256
INTERRUPTED = "interrupted"  # the status of a shape that the report did not reach
BASELINES = (Role.CUBLASLT_DEFAULT, Role.CUBLASLT_TUNED, Role.CUTLASS)
# The further baselines of quantised weights and of experts, with their names.
RIVALS = {
    Role.DEEP_GEMM: "DeepGEMM",
    Role.VLLM_CUTLASS: "vLLM's CUTLASS",
    Role.CUBLASLT_BLOCKS: "cuBLASLt block scaling",
    Role.FLASHINFER: "FlashInfer",
    Role.MARLIN: "Marlin",
    Role.MACHETE: "Machete",
    Role.HUMMING: "Humming",
    Role.FUSED_EXPERTS: "fused_experts",
    Role.TRITON_EXPERTS: "TritonExperts",
    Role.GROUPED_MM: "torch._grouped_mm",
    Role.MATMUL_OGS: "matmul_ogs",
}


class Verdict(StrEnum):
    WIN = "win"
    TIE = "tie"
    LOSS = "loss"


class Timings(NamedTuple):
    """One contender's timings, named as in an `Entry`."""

    burst: Timing
    sustained: Timing | None = None
    isolated: Timing | None = None

    @staticmethod
    def of(bursts: Samples, sustained: Timing | None = None) -> "Timings":
        """Under sustained load, the isolated time is the sustained one plus what isolation adds in bursts."""
        isolated = Timing.of(bursts.isolated) if bursts.isolated else None
        if isolated and sustained:
            quartiles = {name: getattr(sustained, name) for name in ("median_us", "low_us", "high_us")}
            isolated = replace(sustained, **{name: each + bursts.gap_us for name, each in quartiles.items()})
        return Timings(Timing.of(bursts.back_to_back), sustained, isolated)


def with_remark(row: Comparison, remark: str) -> Comparison:
    ours = row.entries[Role.TUNER]
    return replace(row, entries={**row.entries, Role.TUNER: replace(ours, remarks=(*ours.remarks, remark))})


def calls_of(row: Comparison) -> int:
    """How often a row counts in a sum of times."""
    return 0 if {SPARE, SPLIT} & set(row.entries[Role.TUNER].remarks) else row.gemm.count


def noise(first: Timing, second: Timing) -> float:
    """How far from 1 the ratio of two timings must be to count."""
    return max(math.hypot(first.spread, second.spread), LEAST_NOISE)


def verdict(ours: Timing, theirs: Timing) -> Verdict:
    if abs(math.log(theirs.median_us / ours.median_us)) <= math.log1p(noise(ours, theirs)):
        return Verdict.TIE
    return Verdict.WIN if ours.median_us < theirs.median_us else Verdict.LOSS
