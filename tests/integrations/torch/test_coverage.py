"""What `print(applied)` says. The first layer of `mlp` has two thirds of its weights."""

import re
import shlex
from dataclasses import replace

import pytest
import torch
from torch import nn

import tuner
from tests.integrations.torch.compiling import Graphs
from tests.integrations.torch.manual import PAGE
from tests.integrations.torch.models import draw, filled, mlp, workloads
from tests.integrations.torch.stand_in import store
from tuner.integrations.torch import recording, router
from tuner.torch import tuning

BEFORE = "No call has been counted yet. It has kernels for this much of the GEMM FLOPs and weight bytes:"


@pytest.fixture
def model():
    return mlp()


def printed(applied):
    return str(applied).splitlines()[1:]


def test_before_any_call_it_gives_the_share_at_each_m(model, tmp_path):
    first, second = workloads(16)
    db = store(tmp_path / "a.db", [first, replace(second, epilogue="residual")], first_m=1)
    applied = tuner.torch.apply(model, store(db, [replace(first, m=512)], first_m=17))
    assert str(applied).splitlines() == [
        f"tuner routes 2 of 2 layers from {db}.",
        BEFORE,
        "  eager: 66.7% at M = 1..512",
        "  compiled, at most: 100% at M = 1..16; 66.7% at M = 17..512",
    ]


def test_it_claims_nothing_off_the_gpu_or_for_plain_float32(model, db, monkeypatch):
    wide = mlp(torch.float32)
    assert "  Layers in float32 need autocast" in str(tuner.torch.apply(wide, db))
    monkeypatch.setattr(router, "gpu_of", lambda device: None)
    lines = printed(tuner.torch.apply(model, db))
    assert lines[1:] == [
        "  eager: none",
        "  compiled, at most: none",
        "  Layers count only while they are on a GPU.",
    ]


def test_layers_without_records_come_with_the_call_that_tunes_them(model, tmp_path):
    db = store(tmp_path / "a.db", workloads(16)[:1])
    assert printed(tuner.torch.apply(model, db))[3:] == [
        "Left to PyTorch:",
        "  33.3% of the weights, in 2: no record",
        "To tune the layers that have no record for these options:",
        f"  applied = tuner.torch.tune(model, inputs, '{db}')",
    ]


@pytest.mark.parametrize("skip", ["0", ("0",)])
def test_that_call_keeps_the_options_of_apply(model, tmp_path, monkeypatch, skip):
    monkeypatch.setattr(tuning, "_gpus_for", lambda *_: (0,))
    monkeypatch.setattr(tuning, "_tuned", lambda gemms, db, *_: store(db, gemms) and [])
    db = store(tmp_path / "a.db", workloads(16)[:1])
    monkeypatch.setattr(recording, "compiled_workloads", lambda *_: {})
    names = {"tuner": tuner, "model": model, "inputs": draw(16, 16)}
    exec(printed(tuner.torch.apply(model, db, constant_b=True, skip=skip))[-1].strip(), names)
    model(names["inputs"])
    assert names["applied"].calls() == [(replace(workloads(16)[1], constant_b=True), None)]


def test_eager_calls_are_weighed_and_the_command_tunes_the_rest(tmp_path):
    model, db = mlp(), store(tmp_path / "my model.db", workloads(16), first_m=1)
    applied = tuner.torch.apply(model, db)
    for rows in (16, 16, 16, 144):
        model(draw(rows, 16))
    *lines, command = printed(applied)
    assert lines[:2] == [
        "Its kernels ran 6 of 8 calls: 25.0% of the GEMM FLOPs and 75.0% of the weight bytes.",
        "Left to PyTorch:",
    ]
    assert lines[2].startswith("  75.0% of the FLOPs, in 2 calls at M = 144: ")
    assert shlex.split(command) == ["tune-gemm", "next.csv", "--db", str(db)]
    applied = tuner.torch.apply(model, store(db, applied.misses()))
    model(draw(144, 16))
    assert printed(applied) == [
        "Its kernels ran 2 of 2 calls: 100% of the GEMM FLOPs and 100% of the weight bytes."
    ]
    applied.undo()
    assert str(applied) == "tuner no longer routes the model."


def test_a_layer_whose_calls_cannot_be_counted_still_lowers_the_share(db):
    model = mlp()
    applied = tuner.torch.apply(model, db, skip=["0"])
    model(draw(3, 16))
    assert printed(applied) == [
        "Its kernels ran 1 of 1 call: about 33.3% of the GEMM FLOPs and 33.3% of the weight bytes.",
        "Left to PyTorch:",
        "  66.7% of the weights, in 0: `skip` names it",
    ]


@torch.no_grad()
def test_what_compiled_graphs_leave_to_pytorch_is_counted(tmp_path):
    first, second = workloads(16)
    fused, model = replace(first, epilogue="bias+relu"), mlp()
    applied = tuner.torch.apply(model, db := store(tmp_path / "a.db", [fused, replace(second, m=512)]))
    compiled = torch.compile(model, backend=Graphs())
    for _ in range(3):
        compiled(draw(16, 16))
    assert printed(applied)[:4] == [
        "Its kernels have 1 of 2 compiled products: 66.7% of the GEMM FLOPs and 66.7% of the weight bytes.",
        "Its kernels ran 3 calls.",
        "Left to PyTorch:",
        "  33.3% of the FLOPs, in 1 compiled product at M = 16: its record was tuned for another M",
    ]
    assert applied.misses() == [second]
    assert printed(again := tuner.torch.apply(model, db))[0] == BEFORE
    model(draw(16, 16))
    assert "compiled product" not in str(again)
    compiled(draw(16, 16))
    assert "1 of 2 compiled products" in str(again)


@torch.no_grad()
def test_a_less_fused_form_is_named_until_the_most_fused_one_is_tuned(tmp_path):
    def after_a_call():
        applied = tuner.torch.apply(model, db)
        compiled(draw(16, 16))
        return applied

    model, db = mlp(), store(tmp_path / "a.db", workloads(16))
    compiled, fused = torch.compile(model, backend=Graphs()), replace(workloads(16)[0], epilogue="bias+relu")
    for applied in (after_a_call(), after_a_call()):  # the second reuses the graph
        _, line, *_, command = printed(applied)
        assert (
            line == "Less fused kernels stand in for 1 product at M = 16, whose most fused form is not tuned."
        )
        assert "tune-gemm next.csv" in command and applied.misses() == [fused]
    store(db, [fused])
    applied = after_a_call()
    assert "fused" not in "".join(printed(applied)) and not applied.misses()


def test_a_large_model_with_many_reasons_takes_a_dozen_lines(db):
    odd = [type(f"Odd{index}", (nn.Linear,), {"forward": lambda *_: 0})(16, 8) for index in range(40)]
    model = filled(nn.ModuleList([*(mlp() for _ in range(100)), nn.Linear(16, 40), *odd]))
    applied = tuner.torch.apply(model, db)
    assert len(str(applied).splitlines()) == 13 and "  and 36 more, which applied.skipped" in str(applied)
    for rows in range(20, 90, 2):
        model[0](draw(rows, 16))
    assert len(str(applied).splitlines()) <= 12 and max(map(len, printed(applied))) < 120


@pytest.mark.parametrize(("rows", "share"), [((1, 9000), "0.1%"), ((16,) * 1100 + (17,), "99.9%")])
def test_only_all_is_100_percent_and_only_nothing_is_0(tmp_path, rows, share):
    model = mlp()[2]
    applied = tuner.torch.apply(model, store(tmp_path / "a.db", workloads(16), first_m=1))
    for each in rows:
        model(draw(each, 24))
    assert f": {share} of the GEMM FLOPs" in str(applied)


def test_the_manual_shows_what_is_printed(tmp_path):
    def layer(n):
        return nn.Linear(64, n, bias=False, dtype=torch.bfloat16)

    model = nn.ModuleDict({"layers": nn.Sequential(*(layer(64) for _ in range(9))), "lm_head": layer(64)})
    db = store(tmp_path / "model.db", [tuner.Gemm(64, 64, 64, "bfloat16", b_layout="nk")], first_m=1)
    applied = tuner.torch.apply(model, db, skip=["lm_head"])
    for rows in (640, *[32] * 20):
        model.layers(draw(rows, 64))
    (shown,) = re.findall(r"```text\n(.*?)\n```", PAGE.read_text(), re.DOTALL)
    assert str(applied).replace(str(tmp_path), "/models") == shown
