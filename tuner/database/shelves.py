"""Records by family, each of which is decoded when its family is first asked for."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tuner.database import columns
from tuner.database.rows import Record
from tuner.hardware import Gpu
from tuner.workload import Gemm


class Shelved(NamedTuple):
    gemm: Gemm
    gpu: Gpu
    held: Any  # a record, or a row that has passed its CRC


class Shelves:
    def __init__(self, entries: Iterable[Shelved | Record]) -> None:
        self._families: dict[Gemm, list[Shelved]] = {}
        self._decoded: dict[Gemm, list[Record]] = {}
        gemm, family = None, []
        for entry in entries:
            if entry.gemm is not gemm:
                family = self._families.setdefault((gemm := entry.gemm).any_m, [])
            family.append(entry if isinstance(entry, Shelved) else Shelved(entry.gemm, entry.gpu, entry))

    def __iter__(self) -> Iterator[Record]:
        return (record for family in self._families for record in self.of(family))

    def of(self, family: Gemm) -> list[Record]:
        """Those of an `any_m`. Every thread gets the same objects, since loaded kernels go by their ids."""
        if family in self._families and family not in self._decoded:
            held = (entry.held for entry in self._families[family])
            records = [each if isinstance(each, Record) else columns.record(each) for each in held]
            self._decoded.setdefault(family, records)
        return self._decoded.get(family, [])

    def commonest_card(self) -> Gpu | None:
        """That with the most workloads."""
        cards = Counter(
            gpu
            for family in self._families.values()
            for _, gpu in dict.fromkeys((entry.gemm.m, entry.gpu) for entry in family)
        )
        return max(cards, key=cards.__getitem__, default=None)
