"""A file of each released format opens whole. These files are never regenerated."""

import shutil
from pathlib import Path

import pytest

import tuner
from tuner.database import Database, Outcome
from tuner.hardware import H200
from tuner.plan import evaluate
from tuner.report.comparison import Comparison, Role
from tuner.runtime.native.encoding import encode_plan

GEMM = tuner.Gemm(64, 1024, 8192)


@pytest.fixture
def path(tmp_path):
    return shutil.copy(Path(__file__).parents[1] / "data/format-1.sqlite", tmp_path)


def test_format_1_keeps_its_records_and_their_launches(path):
    with Database(path) as database:
        records = {record.schedule.rule: record for record in database.records(GEMM, H200)}
    found = {rule: (round(each.time_us, 2), len(each.kernel.cubin)) for rule, each in records.items()}
    assert found == {"mma": (8.27, 12328), "wgmma": (7.52, 14488)}
    plan, call = records["wgmma"].kernel.plan, {"m": 64, "n": 1024, "k": 8192}
    assert [[evaluate(extent, call) for extent in step.grid] for step in plan.steps] == [
        [16, 8, 1],
        [512, 1, 1],
    ]
    assert evaluate(plan.workspace_bytes, call) == 8 * 64 * 1024 * 4
    assert all(encode_plan(record.kernel.plan) for record in records.values())
    assert isinstance(tuner.load(path), tuner.Kernels)


def test_format_1_keeps_its_trials_and_its_report(path):
    with Database(path) as database:
        assert [trial.outcome for trial in database.trials(GEMM, H200)] == [Outcome.TIMED] * 5
        comparison = Comparison.from_json(database.latest_comparison(GEMM, H200))
    assert round(comparison.entries[Role.CUTLASS].timing.median_us, 2) == 9.46
