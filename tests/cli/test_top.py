"""`tuner show --top`, and `--fix` on the command line."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.commands import tuner
from tests.support.fake_jobs import MACHINE, FakeJobs, made_up_us, tune
from tuner.compiler.cubin import register_counts
from tuner.compiler.nvrtc import compile_cuda
from tuner.database import Failure, Outcome
from tuner.workload import Gemm

GEMM = Gemm(64, 64, 512)
MANUAL = Path(__file__).parents[2] / "docs/tuning.md"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(command):
        done = tuner(*shlex.split(command), cwd=tmp_path)
        return done.returncode, done.stdout, done.stderr

    monkeypatch.chdir(tmp_path)
    return run


def top(run, arguments):
    return json.loads(run(f"show {arguments} --json")[1])


def test_the_best_trials_come_with_their_differences_and_the_record_besides(run):
    def later_us(schedule):
        return 8.0 if schedule == jobs.measured[4] else 9.0

    jobs = FakeJobs(on_measure=lambda _: 10 + len(jobs.measured) / 100, on_screen=later_us, on_final=later_us)
    tune("logs/records.db", [GEMM], jobs, trials=6, rules="wgmma")
    rows = top(run, "64x64x512 --top 2")["top"]
    assert [(row["rank"], row["trial_us"], row["final_us"], row["is_served"]) for row in rows] == [
        (1, 10.01, None, False),
        (2, 10.02, None, False),
        (5, 10.05, 8.0, True),
    ]
    assert [row["schedule"] for row in rows] == [jobs.measured[index].to_json() for index in (0, 1, 4)]
    differing = {name for name in rows[0]["schedule"] if len({row["schedule"][name] for row in rows}) > 1}
    assert all(row["differences"] == {name: row["schedule"][name] for name in differing} for row in rows)
    assert 0 < rows[0]["estimate_us"] <= made_up_us(GEMM, jobs.measured[0])
    assert "5* 10.05 8.00" in " ".join(run("show 64x64x512 --top 2")[1].split())
    assert top(run, "60x64x512 --top 2")["top"] == rows
    assert top(run, "64x64x512")["trials"] == {"timed": 6}


def test_failures_are_counted_by_reason_without_a_record_and_older_trials_are_left_out(run):
    def failure(_):
        count = len(jobs.measured)
        return Failure(Outcome.HANG, "slept") if count == 1 else Failure(Outcome.FAULT, f"at {-7.5 * count}")

    jobs = FakeJobs(on_measure=failure)
    tune("logs/records.db", [GEMM], jobs, trials=2, rules="mma", machine=replace(MACHINE, driver="12.9"))
    jobs.measured.clear()
    tune("logs/records.db", [GEMM], jobs, trials=4, rules="mma")
    found = top(run, "64x64x512 --top 3")
    assert (found["top"], found["timed"], found["outdated"]) == ([], 0, 2)
    assert [list(each.values()) for each in found["failures"]] == [[3, "fault", "at #"], [1, "hang", "slept"]]
    assert "3 fault at #" in " ".join(run("show 64x64x512 --top 3")[1].split())


def test_the_manuals_examples_run_without_a_gpu(run):
    section = MANUAL.read_text().split("## Why it won")[1].split("\n## Batch")[0]
    commands = [
        line.partition("#")[0] for line in section.splitlines() if line.startswith(("tuner ", "tune-gemm "))
    ]
    printed = [
        run(each.replace("tuner ", "").replace("tune-gemm", "tune --trials 0") + " --target h100")
        for each in commands
    ]
    assert [status for status, _, _ in printed] == [0, 0, 0]
    assert "none of these has run" in printed[1][1]
    assert "3 stages" in printed[2][1]
    assert "not stored" in printed[2][1]
    first, second = top(run, "4096x4096x4096 --top 2")["top"]
    assert (first["is_served"], first["registers_from"], second["registers_from"]) == (
        True,
        "ptxas",
        "estimate",
    )
    assert (first["trial_us"], first["final_us"]) == (None, None)
    assert 0 < first["occupancy"] <= 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("show 8x8x8 --top 0", "--top"),
        ("show 8x8x8 --top 1 --cuda", "code alone"),
        ("tune 8x8x8 --fix stages=3 --fix swap=maybe", "swap must be fixed at a whole number"),
    ],
)
def test_bad_usage_names_its_cause(run, command, cause):
    status, _, errors = run(command)
    assert (status, cause in errors) == (2, True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_cubin_gives_the_registers_that_ptxas_reported(arch):
    binary = compile_cuda(
        'extern "C" __global__ void light() {}\n'
        'extern "C" __global__ void heavy(double* x) { x[threadIdx.x] = x[1] / x[2] + sqrt(x[3]); }',
        arch,
    )
    counts = register_counts(binary.cubin)
    reported = sorted(map(int, re.findall(r"Used (\d+) registers", binary.log)))
    assert counts["light"] < counts["heavy"] == reported[-1]
    assert register_counts(binary.cubin[:200]) == register_counts(b"") == {}
