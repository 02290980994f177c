"""Verification catches what it is there for, and the search goes on."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.gpu import planted
from tests.gpu.planted import GEMM
from tests.measure import cases, sums
from tests.measure.host import InNumPy
from tuner.api.machine import find_machine
from tuner.api.passes import tune_list
from tuner.api.run import Listener, Run, Settings
from tuner.database import Database, Outcome
from tuner.measure.benchmark import Benchmark
from tuner.measure.contender import KernelContender
from tuner.measure.data import Data
from tuner.measure.driver import Device
from tuner.measure.harness import Harness
from tuner.measure.verification import Verification
from tuner.rules.families import families_named
from tuner.search.safe import SAFE_SCHEDULE
from tuner.workload import C, Gemm, byte_width

pytestmark = pytest.mark.gpu


def test_the_plain_kernel_passes_until_a_fault_is_planted(jobs, gpu):
    assert jobs.measure(GEMM, planted.plain(gpu)).result() > 0
    assert jobs.final(GEMM, [planted.plain(gpu)], 0).result()[0].mean_us > 0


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
    failure, (time_us, _) = jobs.final(GEMM, [narrow, planted.plain(gpu)], 0).result()
    assert failure.outcome is Outcome.WRONG_RESULT
    assert "normal data" in failure.detail
    assert time_us > 0


class PlantingJobs:
    """Real jobs, whose first builds yield the planted kernels."""

    def __init__(self, jobs, kernels):
        self.build_slots, self.measure, self.final = jobs.build_slots, jobs.measure, jobs.final
        self.screen, self.brief, self.card = jobs.screen, jobs.brief, jobs.card
        self.jobs, self.waiting, self.schedules = jobs, list(kernels), []

    def build(self, gemm, schedule):
        if not self.waiting or schedule == SAFE_SCHEDULE:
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
        (result,) = tune_list(run, [GEMM], database, planting)
        trials, records = {trial.schedule: trial for trial in database.trials()}, database.records()

    assert [trials[schedule].outcome for schedule in planting.schedules] == list(plants)
    assert [trials[schedule].time_us for schedule in planting.schedules] == [None] * len(plants)
    assert sum(trial.outcome is Outcome.TIMED for trial in trials.values()) == 12 - len(plants)
    assert result.status == "measured"
    assert result.schedule not in planting.schedules
    assert not {record.kernel for record in records} & set(plants.values())


@pytest.fixture(scope="module")
def harness(gpu):
    return Harness(Device(0), gpu)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", sums.DTYPES)
def test_the_gpu_sums_each_part_of_the_factors(harness, dtype, is_transposed):
    sums.assert_exact_sums(harness, dtype, is_transposed)


def test_the_gpu_judges_results_from_numpy_as_the_cpu_does(harness):
    odd = "select(lt(sin(x),0.5),pow(abs(x),1.5),div(log(x),floor(x)))"
    surprises = []
    for gemm in [*cases.WORKLOADS, cases.small(epilogue=odd)]:
        with ExitStack() as owner:
            verification, right = Verification(harness, gemm, owner), InNumPy(harness.device, gemm)
            wrong = {
                "a lost step": InNumPy(harness.device, gemm, cases.drops_a_k_step),
                "an unwritten element": InNumPy(harness.device, gemm, unwritten=byte_width(gemm.out_dtype)),
            }
            surprises += [
                f"{gemm}: {name} passed" for name in wrong if not verification.check(wrong[name], Data.EXACT)
            ]
            surprises += [
                f"{gemm}: {failure.detail}" for data in Data if (failure := verification.check(right, data))
            ]
    assert not surprises, "\n".join(surprises)


def test_the_last_of_over_four_billion_elements_is_checked(harness, gpu):
    gemm = Gemm(65536, 65544, 16, out_dtype="int8", epilogue="mul(x,0)")
    if Verification.bytes_needed(gemm) > 0.6 * gpu.memory_bytes:
        pytest.skip("needs more memory")

    def all_but_one(operands):
        harness.device.fill_bytes(operands[C], gemm.c.bytes - 1, 0)

    with ExitStack() as owner:
        contender = SimpleNamespace(workspace_bytes=0, launch=all_but_one)
        failure = Verification(harness, gemm, owner).check(contender, Data.EXACT)
    assert failure.detail.startswith(f"1 of {gemm.c.bytes} elements")
    assert "C[65535, 65543] is -1" in failure.detail


def test_two_workloads_take_turns_in_one_burst(harness, gpu):
    kernel, workloads = planted.plain(gpu), (GEMM, replace(GEMM, k=512, epilogue="bias"))
    with ExitStack() as owner:
        contenders = [KernelContender(kernel, gemm, gpu, harness.device, owner) for gemm in workloads]
        samples = Benchmark(harness, GEMM, owner).burst(contenders, 0)
    assert [min(each.times) > 0 for each in samples] == [True, True]
