"""The benchmark of whole models, at sizes that NumPy can serve."""

import itertools
import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

from scripts.benchmarks import model_steps, models
from scripts.benchmarks.runs import TOO_SLOW
from tests.integrations.torch.stand_in import drop_the_end_of_k, store
from tuner.report.rivals import cuda
from tuner.shapes import read_shapes

TINY = ["--tiny", "--device=cpu", "--modes=eager"]


def shapes(tmp_path, *words):
    assert models.main([*words, "--shapes", str(tmp_path / "models.csv")]) == 0
    return read_shapes([str(tmp_path / "models.csv")], {}, pytest.fail)


def outcome(tmp_path, capsys, case, gemms):
    status = models.main([*TINY, "--db", str(store(tmp_path / "models.db", gemms)), "--here", case])
    return status, json.loads(capsys.readouterr().out)


def test_the_full_sizes_are_those_of_the_built_in_lists(tmp_path):
    for case, name in (("layers-8b", "llm"), ("deep-k", "deep-k")):
        listed = [each for each in read_shapes([name], {}, pytest.fail) if each.m == 16 or name == "deep-k"]
        found = shapes(tmp_path, case, "--modes=eager")
        assert {(each.size_text, each.dtype, each.b_layout, each.count) for each in found} == {
            (each.size_text, each.dtype, each.b_layout, 4) for each in listed
        }


@pytest.mark.parametrize(("case", "calls"), [("layers-0.6b", 8), ("deep-k", 2)])
def test_its_own_list_routes_every_call_and_the_results_match(tmp_path, capsys, case, calls):
    status, row = outcome(tmp_path, capsys, case, shapes(tmp_path, case, *TINY))
    assert (status, row["calls"], row["routed"], row["matches"]) == (0, calls, calls, True)
    assert 0 < row["torch_error"] < 0.02


def test_an_empty_database_is_no_pass(tmp_path, capsys):
    status, row = outcome(tmp_path, capsys, "layers-0.6b", [])
    assert (status, row["calls"], row["routed"], len(row["kept"])) == (TOO_SLOW, 8, 0, 4)


@pytest.mark.parametrize("broken", range(4))
def test_any_kernel_that_drops_the_end_of_k_is_caught(tmp_path, capsys, monkeypatch, broken):
    gemms = shapes(tmp_path, "layers-0.6b", *TINY)
    drop_the_end_of_k(monkeypatch, gemms[broken].n, gemms[broken].k)
    status, row = outcome(tmp_path, capsys, "layers-0.6b", gemms)
    assert (status, row["matches"]) == (TOO_SLOW, False)


def test_one_wrong_row_or_one_nan_is_no_match():
    exact = torch.randn(64, 32)
    for fault in (exact[7] * 1.05, torch.full((32,), torch.nan)):
        wrong = exact.clone().index_copy(0, torch.tensor([7]), fault[None])
        sides = {"torch": [exact.bfloat16()] * 2, "tuner": [exact, wrong.bfloat16()]}
        sides = {name: SimpleNamespace(outputs=outputs) for name, outputs in sides.items()}
        assert not model_steps.accuracy(sides, [exact] * 2)["matches"]


def test_the_sides_take_turns_there_and_back(monkeypatch):
    replays, step_ms = [], {"tuner": 4, "torch": 5}

    def mark():
        now = sum(map(step_ms.get, replays))
        return SimpleNamespace(ms=now, elapsed_time=lambda end: end.ms - now)

    monkeypatch.setattr(cuda, "_mark", mark)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    sides = {name: SimpleNamespace(replay=lambda name=name: replays.append(name)) for name in step_ms}
    row = model_steps.speed(sides, model_steps.LONG_TURN_US, seconds=0)
    assert (row["tuner_us"], row["torch_us"], row["speedup"]) == (4000, 5000, 1.25)
    turns = [(name, len(list(turn))) for name, turn in itertools.groupby(replays)]
    assert turns[-2:] == [("torch", 120), ("tuner", 60)]


def test_a_profile_charges_an_overlapping_kernel_only_for_what_it_adds():
    spans = [("norm", 0, 2), ("gemm", 1, 7), ("norm", 8, 10), ("gemm", 9, 15)]
    kernels = [SimpleNamespace(name=n, time_range=SimpleNamespace(start=a, end=b)) for n, a, b in spans]
    _, *lines = model_steps.kernel_lines(kernels, steps=2)
    assert [line.split() for line in lines] == [
        ["1", "2.00", "2.50", "2.5", "norm"],
        ["1", "6.00", "5.00", "5.0", "gemm"],
    ]


def test_a_crash_or_a_timeout_loses_only_its_own_case(monkeypatch, capsys):
    started = []

    def run(command, timeout, check):
        started.append(case := command[-1])
        if case == "layers-0.6b":
            raise subprocess.TimeoutExpired(command, timeout)
        return SimpleNamespace(returncode=-11 if case == "layers-1.7b" else 0)

    monkeypatch.setattr(subprocess, "run", run)
    assert models.main(["layers-*", "bert", "--db=a.db", "--timeout=9", "--jobs=1"]) == TOO_SLOW
    assert started == ["layers-0.6b", "layers-1.7b", "layers-8b", "bert"]
    assert [line.partition(",")[0] for line in capsys.readouterr().err.splitlines()] == [
        "layers-0.6b took over 9 s",
        "layers-1.7b ended with the status -11",
    ]
