"""The gate catches what it is there for, and the search goes on."""

from concurrent.futures import Future

import pytest

from tests.gpu import planted
from tests.gpu.planted import GEMM
from tuner.api.machine import find_machine
from tuner.api.run import Listener, Run, Settings
from tuner.database import Database, Outcome
from tuner.rules.families import families_named

pytestmark = pytest.mark.gpu


def test_the_plain_kernel_passes_until_a_fault_is_planted(jobs, gpu):
    assert jobs.measure(GEMM, planted.plain(gpu)).result() > 0
    assert jobs.final(GEMM, [planted.plain(gpu)], 0).result()[0] > 0


@pytest.mark.parametrize(
    ("extra", "outcome", "detail"),
    [
        ("if (last) return;", Outcome.WRONG_RESULT, "C[127, 127] is nan"),
        ("if (index == 130) sum += 1;", Outcome.WRONG_RESULT, "1 of 16384 elements are wrong"),
        ("if (last) sum += 0 * (float)b[k * n];", Outcome.WRONG_RESULT, "is nan"),
        ("if (last) c[-1] = 0;", Outcome.OUT_OF_BOUNDS, "2 bytes outside the output"),
        ("if (last) a[-1] = 0;", Outcome.OUT_OF_BOUNDS, "around an input"),
    ],
)
def test_one_wrong_element_is_caught(jobs, gpu, extra, outcome, detail):
    failure = jobs.measure(GEMM, planted.plain(gpu, extra)).result()
    assert failure.outcome is outcome
    assert detail in failure.detail


def test_a_narrow_accumulator_passes_on_whole_numbers_but_not_in_the_final(jobs, gpu):
    narrow = planted.plain(gpu, accumulator="half")
    assert jobs.measure(GEMM, narrow).result() > 0
    failure, time_us = jobs.final(GEMM, [narrow, planted.plain(gpu)], 0).result()
    assert failure.outcome is Outcome.WRONG_RESULT
    assert "normal data" in failure.detail
    assert time_us > 0


class PlantingJobs:
    """Real jobs, whose first builds yield the planted kernels."""

    def __init__(self, jobs, kernels):
        self.build_slots, self.measure, self.final = jobs.build_slots, jobs.measure, jobs.final
        self.jobs, self.waiting, self.schedules = jobs, list(kernels), []

    def build(self, gemm, schedule):
        if not self.waiting:
            return self.jobs.build(gemm, schedule)
        self.schedules.append(schedule)
        future = Future()
        future.set_result(self.waiting.pop(0))
        return future


def test_planted_candidates_are_recorded_and_none_wins(jobs, gpu, tmp_path):
    plants = {
        Outcome.WRONG_RESULT: planted.drops_a_k_tile(gpu),
        Outcome.OUT_OF_BOUNDS: planted.writes_past_the_end(gpu),
        Outcome.HANG: planted.hangs(gpu),
        Outcome.FAULT: planted.faults(gpu),
        Outcome.LAUNCH_FAILED: planted.plain(gpu, threads=2048),
    }
    planting = PlantingJobs(jobs, plants.values())
    with Database(tmp_path / "records.db", create=True) as database:
        run = Run(find_machine(None), Settings(families_named(None), trials=12), Listener())
        (result,) = run.tune([GEMM], database, planting)
        trials, records = {trial.schedule: trial for trial in database.trials()}, database.records()

    assert [trials[schedule].outcome for schedule in planting.schedules] == list(plants)
    assert [trials[schedule].time_us for schedule in planting.schedules] == [None] * len(plants)
    assert sum(trial.outcome is Outcome.TIMED for trial in trials.values()) == 12 - len(plants)
    assert result.status == "measured"
    assert result.schedule not in planting.schedules
    assert not {record.kernel for record in records} & set(plants.values())
