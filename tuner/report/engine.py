"""How an engine calls a model's shapes, where the list's counts do not tell."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.report.comparison import LAST_DECODE_M, PER_SEQUENCE, SPARE, SPLIT, Comparison, with_remark
from tuner.report.sizes import Sampling
from tuner.shapes.sources import ShapeList
from tuner.workload import Gemm


class EngineCalls:
    """Like the routing, this belongs to one report, so no database stores it."""

    def __init__(self, listed: ShapeList | None) -> None:
        self._most_m = listed.most_m if listed else {}
        self._spare_calls = listed.spare_calls if listed else {}

    def sampling_of(self, family: Gemm, sampling: Sampling) -> Sampling:
        """A head has a row of A for each sequence, and so only one behind a prompt."""
        if (most := self._most_m.get(family)) is None:
            return sampling
        parts = [f"{sizes[0]}..{min(sizes[-1], most)}" for sizes in sampling.parts if sizes[0] <= most]
        return replace(sampling, m=",".join(parts + ["1"] * (sampling.ranges[-1][-1] > LAST_DECODE_M)))

    def remarked(self, comparisons: Sequence[Comparison]) -> list[Comparison]:
        return list(map(self._remarked, comparisons))

    def _remarked(self, row: Comparison) -> Comparison:
        if row.gemm.any_m in self._most_m:
            return with_remark(row, PER_SEQUENCE)
        if row.gemm.splits_norm:
            return with_remark(row, SPLIT)
        if not (spare := self._spare_calls.get(row.gemm.any_m)):
            return row
        if spare < row.gemm.count:  # another layer calls the same workload
            return replace(row, gemm=replace(row.gemm, count=row.gemm.count - spare))
        return with_remark(row, SPARE)
