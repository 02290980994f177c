"""Before a shape is tuned, brings back its imported and damaged records."""

from collections.abc import Callable
from dataclasses import replace

from tuner.api.machine import Machine
from tuner.api.verify import Verifier, groups_of, select
from tuner.database import Database, Record, Status
from tuner.jobs import Jobs
from tuner.search.budget import Budget
from tuner.search.safe import checked_workload
from tuner.workload import Gemm


class Restorer:
    def __init__(self, database: Database, machine: Machine, jobs: Jobs, note: Callable[[str], None]) -> None:
        self._database, self._gpu, self._note = database, machine.gpu, note
        self._verifier = Verifier(database, machine, jobs, rebuild=True)

    def waiting_for(self, gemm: Gemm) -> list[Record]:
        """Its own unbuilt records and its safe one. A damaged kernel that its search reads is set aside."""
        subjects = dict.fromkeys((gemm, checked_workload(gemm).any_m, replace(gemm, constant_b=False)))
        for each in subjects:
            for text in self._database.set_damaged_aside(each, self._gpu):
                self._note(text)
        return [
            record
            for each in subjects
            for record in self._database.unbuilt_records(each, self._gpu)
            if record.gemm == gemm or record.status is Status.SAFE
        ]

    def waiting_within(self, gemm: Gemm, sizes: range) -> list[Record]:
        """Those that a sweep of these M would meet."""
        for text in self._database.set_damaged_aside(gpu=self._gpu):
            self._note(text)
        family = (r for r in self._database.unbuilt_records(gpu=self._gpu) if r.gemm.any_m == gemm.any_m)
        return select(list(family), [], [sizes])[0]

    def rebuild(self, unbuilt: list[Record], budget: Budget) -> None:
        """Each is compiled from its schedule, passes every check, and races the records that stand."""
        for group in groups_of(unbuilt):
            if not budget.run_left_s:
                return
            stored = self._database.safe_records if group[0].status is Status.SAFE else self._database.records
            self._verifier.check([*stored(group[0].gemm, self._gpu), *group])
