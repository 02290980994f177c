"""Says which rows of a report PyTorch would keep, for a reason that their own times do not show."""

import os
from collections.abc import Sequence
from dataclasses import replace

from tuner.database import Record, Status
from tuner.errors import MissingRecordError
from tuner.hardware import Gpu
from tuner.report.comparison import ANOTHER_M, LOSES_NEARBY, Comparison, Role, with_remark
from tuner.runtime.catalogue import Catalogue
from tuner.runtime.choice import offer_for
from tuner.runtime.sources import loss_of, read_served
from tuner.workload import Gemm


class Routing:
    """The routing of a database as it is now. Any new comparison can change it, so none stores it."""

    def __init__(self, path: str | os.PathLike[str], gpu: Gpu) -> None:
        served = read_served(path)
        self._catalogue = Catalogue(served.records, os.fspath(path), False, served.safe, served.slower)
        self._gpu = gpu

    def route(self, gemm: Gemm) -> Record | str:
        """Returns the record that runs a call, or why PyTorch keeps it."""
        try:
            offer = offer_for(self._catalogue, gemm, self._gpu)
        except MissingRecordError:  # its record has been withdrawn since it was timed
            return ANOTHER_M
        is_tuned, is_slower = self._catalogue.standing(offer, self._gpu)
        if not is_tuned:
            return ANOTHER_M
        return LOSES_NEARBY if is_slower else offer.span.record

    def remarked(self, comparisons: Sequence[Comparison]) -> list[Comparison]:
        return list(map(self._remarked, comparisons))

    def _remarked(self, row: Comparison) -> Comparison:
        ours = row.entries[Role.TUNER]
        if (
            row.status != Status.MEASURED
            or not ours.timing
            or isinstance(why := self.route(row.gemm), Record)
        ):
            return row
        if why == LOSES_NEARBY and loss_of(replace(row, span_start=None).to_json()):
            return row
        return with_remark(row, why)
