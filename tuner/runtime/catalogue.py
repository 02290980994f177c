"""Chooses the record that serves a workload on a card."""

import shlex
import warnings
from collections.abc import Iterable, Sequence

from tuner.database import Record, Status, best_records
from tuner.errors import MissingRecordError
from tuner.hardware import Gpu
from tuner.workload import Gemm, untunable


class Catalogue:
    def __init__(self, records: Iterable[Record], path: str, allow_predicted: bool) -> None:
        self._path, self._allow_predicted = path, allow_predicted
        self._records: dict[Gemm, list[Record]] = {}
        for record in best_records(records):
            self._records.setdefault(record.gemm, []).append(record)
        self._warned: set[tuple[str, str]] = set()

    def choose(self, gemms: Sequence[Gemm], gpu: Gpu) -> Record:
        """The best record for any of `gemms`, which are the ways to read one call.

        A measured record comes before a predicted one, and this card's before another's of its architecture.
        """
        known = [record for gemm in gemms for record in self._records.get(gemm, ())]
        runnable = [record for record in known if record.gpu.arch == gpu.arch]
        usable = [record for record in runnable if self._allow_predicted or record.status is Status.MEASURED]
        if not usable:
            raise MissingRecordError(self._explain_miss(gemms[0], gpu, known, runnable))
        record = min(usable, key=lambda r: (r.status is Status.PREDICTED, r.gpu.key != gpu.key, r.rank))
        if record.gpu.key != gpu.key and (record.gpu.key, gpu.key) not in self._warned:
            self._warned.add((record.gpu.key, gpu.key))
            message = (
                f"serving {gpu.name} with kernels tuned for {record.gpu.name}; tuning here may be faster"
            )
            warnings.warn(message, stacklevel=5)
        return record

    def _explain_miss(self, gemm: Gemm, gpu: Gpu, known: list[Record], runnable: list[Record]) -> str:
        if reasons := list(untunable(gemm)):
            return f"no kernel runs {gemm}: {'; '.join(reasons)}"
        if runnable:
            found = " It has a predicted one, never run or checked, which allow_predicted=True would serve."
        elif known:
            found = f" It has one for {', '.join(sorted({record.gpu.name for record in known}))}."
        else:
            found = ""
        command = f"tune-gemm {gemm.arguments} --db {shlex.quote(self._path)}"
        return f"{self._path} has no measured record for {gemm} on {gpu.name}.{found} Tune it with: {command}"
