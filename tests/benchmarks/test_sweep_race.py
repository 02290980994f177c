import json
import lzma
import sys
from contextlib import nullcontext

import pytest

from scripts.benchmarks import sweep
from scripts.benchmarks.runs import FOLDER_VARIABLE, LOGS
from tests.support.fake_jobs import MACHINE, FakeJobs, as_times, done, schedule_of
from tuner.measure.benchmark import Samples
from tuner.plan import Kernel


class Jobs(FakeJobs):
    """In a race, the first kernel takes four fifths of the time of the second."""

    is_racing = False

    def brief(self, gemm, entrants):
        if not isinstance(entrants[0], Kernel):
            return super().brief(gemm, entrants)
        self.is_racing = True
        self.raced[gemm.m] = schedule_of(entrants[1]).as_dict()["tile_m"]
        return done([Samples([4.0], []), Samples([5.0], [])])

    def final(self, gemm, kernels, seconds):
        return (
            done([as_times(4.0), as_times(5.0)]) if self.is_racing else super().final(gemm, kernels, seconds)
        )


@pytest.mark.usefixtures("small_population")
def test_it_races_each_m_against_the_exported_record_of_its_span(tmp_path, monkeypatch, capsys):
    jobs, export = Jobs(), str(LOGS / "h200-sweep.jsonl.xz")
    jobs.raced = {}
    monkeypatch.setattr("tuner.api.tuning.find_machine", lambda *_: MACHINE)
    monkeypatch.setattr("tuner.api.tuning._local_backend", lambda _: nullcontext(jobs))
    monkeypatch.setattr("tuner.api.tuning.Jobs", Jobs)  # whose sweeps have a planning process
    monkeypatch.setattr(sweep, "launcher_path", lambda: None)
    monkeypatch.setattr(sweep, "DEFAULT_TRIALS", 4)
    monkeypatch.setattr(
        sys, "argv", ["", "4096x4096", "--m", "400..460", "--rules", "mma", "--against", export]
    )
    for name in ("TUNER_CACHE", FOLDER_VARIABLE):
        monkeypatch.setenv(name, str(tmp_path))
    sweep.main()
    summary, spans, *races = map(json.loads, capsys.readouterr().out.splitlines())
    assert summary["phases"]["plan"]["calls"] == summary["records"] == len(spans["spans"])
    assert [each["speed"] for each in races] == [1.25] * 3
    assert [jobs.raced[m] for m in (416, 417, 448, 449)] == [104, 112, 112, 120]
    assert b'"kind":"record"' in lzma.decompress((tmp_path / "sweep.jsonl.xz").read_bytes())


@pytest.mark.usefixtures("small_population")
def test_it_times_the_one_call_on_a_model(tmp_path, monkeypatch, capsys):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 128, bias=False, dtype=torch.bfloat16))
    monkeypatch.setattr(sweep, "model_and_tokens", lambda _: (model, torch.ones(3, 64).bfloat16()))
    for module in ("tuning", "machine"):
        monkeypatch.setattr(f"tuner.api.{module}.find_machine", lambda *_: MACHINE)
    monkeypatch.setattr("tuner.api.tuning._local_backend", lambda _: nullcontext(FakeJobs()))
    monkeypatch.setattr(sys, "argv", ["", "--model", "qwen3-8b", "--mode", "eager", "--m", "16"])
    for name in ("TUNER_CACHE", FOLDER_VARIABLE):
        monkeypatch.setenv(name, str(tmp_path))
    sweep.main()
    printed = capsys.readouterr()
    row = json.loads(printed.out)
    assert row["workloads"] == {"Mx128x64 bfloat16 nk": row["records"]} and "routes 1 of 1" in printed.err
    assert row["seconds"] > row["phases"]["record"]["s"] and (tmp_path / "sweep.jsonl.xz").exists()
