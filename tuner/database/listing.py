"""What a run over a list needs of the whole database, without its kernels."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tuner.database import columns
from tuner.database.store import Database
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.workload import Gemm

_WINNERS = """SELECT workloads.key, schedule FROM records JOIN workloads ON workloads.id = workload
    WHERE gpu = (SELECT id FROM gpus WHERE key = ?) AND status = 'measured'"""


def winning_schedules(database: Database, gpu: Gpu) -> Iterator[tuple[Gemm, Schedule]]:
    """They are only hints, so a damaged one is left for whoever needs its record to name."""
    with database.tables.explained():
        rows = database.tables.run(_WINNERS, gpu.key)
    for key, schedule in rows:
        with suppress(*columns.DAMAGE):
            yield columns.gemm_of(key), Schedule.from_json(json.loads(schedule))


def enter_in_order(database: Database, gemms: Iterable[Gemm], gpu: Gpu) -> None:
    """Records are listed as their workloads were entered, which is then not the order of tuning."""
    with database.tables.transaction():
        for gemm in gemms:
            database.tables.subject(gemm, gpu)
