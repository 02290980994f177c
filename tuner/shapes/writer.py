"""Write shapes as a table that reads back the same."""

import csv
from collections.abc import Iterable
from typing import TextIO

from tuner.workload import COLUMNS, Gemm


def write_csv(gemms: Iterable[Gemm], stream: TextIO) -> None:
    writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(gemm.columns() for gemm in gemms)
