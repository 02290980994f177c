"""The one slow kernel that a workload keeps beside its winners, for any M at any alignment."""

from dataclasses import replace

from tuner.database import Failure, Record, Status
from tuner.errors import DeviceMemoryError
from tuner.jobs import Jobs
from tuner.rules.families import family_of
from tuner.rules.mma.decisions import Decisions
from tuner.search.ledger import Ledger
from tuner.search.space import Space
from tuner.workload import Gemm

# Copies of single bytes take a register each, so eight warps share them.
SAFE_SCHEDULE = Decisions(
    warps_m=4, warp_m=16, k_steps=2, stages=2, group_m=8, max_alignment=1, any_pitch=1
).schedule
CHECKED_M = 77  # more than a tile, and odd


def checked_workload(gemm: Gemm) -> Gemm:
    """What the gate runs a safe kernel on."""
    return replace(gemm, m=CHECKED_M, constant_b=False)


class SafeKernel:
    """Starts building at once, if the database lacks a current one, so that a search hides the wait."""

    def __init__(self, winners: Ledger, jobs: Jobs) -> None:
        space = Space(checked_workload(winners.gemm), winners.gpu, [family_of(SAFE_SCHEDULE)])
        self._ledger, self._jobs = Ledger(winners.database, space, winners.environments), jobs
        is_kept = any(map(winners.is_current, winners.database.safe_records(space.gemm, space.gpu)))
        is_wanted = not is_kept and SAFE_SCHEDULE not in self._ledger.trials and space.is_legal(SAFE_SCHEDULE)
        self._build = jobs.build(space.gemm, SAFE_SCHEDULE) if is_wanted else None

    def keep(self) -> None:
        """Stores it once it has passed every check. A failure is stored as a trial."""
        if self._build is None:
            return
        ledger, kernel = self._ledger, self._build.result()
        if isinstance(kernel, Failure):
            ledger.add(SAFE_SCHEDULE, kernel)
            return
        try:
            (result,) = self._jobs.final(ledger.gemm, [kernel], 0).result()
        except DeviceMemoryError:
            return  # a workload of fewer rows may only just fit
        if isinstance(result, Failure):
            ledger.add(SAFE_SCHEDULE, result)
            return
        environment = ledger.environments[SAFE_SCHEDULE.rule]
        record = Record(ledger.gemm.any_m, ledger.gpu, SAFE_SCHEDULE, environment, Status.SAFE, kernel)
        ledger.database.replace_records(record.gemm, ledger.gpu, Status.SAFE, [record])
