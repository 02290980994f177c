"""`tune` and `recording`, with made-up times in place of a GPU."""

import functools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import tuner
from tests.integrations.torch.compiling import (
    Decoder,
    Graphs,
    Net,
    assert_accurate,
    decoder_workloads,
    quietly,
    with_halves,
)
from tests.integrations.torch.models import draw, filled, mlp, workloads
from tests.integrations.torch.stand_in import store
from tests.support.expert_calls import workload
from tests.support.expert_models import MODELS, small_model
from tests.support.fake_jobs import MACHINE, FakeJobs
from tuner.api import machine, tuning
from tuner.api.result import Result
from tuner.database import Database
from tuner.errors import InputError, NoGpuError
from tuner.shapes import read_shapes
from tuner.workload.split_norm import halves_of


@pytest.fixture
def fake_gpu(monkeypatch):
    for module in (tuning, machine):
        monkeypatch.setattr(module, "find_machine", lambda *_: MACHINE)
    monkeypatch.setattr(tuning, "LocalJobs", lambda *_, **__: nullcontext(FakeJobs()))


@pytest.fixture
def searched(fake_gpu, monkeypatch):
    """Gains each list that is tuned, with its ranges of M. Every workload gets a kernel that NumPy runs."""
    lists = []

    def tune_with(run, backend, gemms, db, ranges):
        lists.append((gemms, ranges))
        store(db, gemms)
        return [Result(gemm=gemm, gpu="", status="measured", schedule=object()) for gemm in gemms]

    monkeypatch.setattr(tuning, "tune_with", tune_with)
    return lists


def test_one_call_searches_shows_its_progress_and_applies(fake_gpu, tmp_path, capsys):
    model, db = filled(nn.Sequential(nn.Linear(64, 128))), tmp_path / "new" / "a.db"
    applied = tuner.torch.tune(model, draw(3, 64), db, m=[16], mode="eager", trials=1)
    with Database(db) as database:
        (tuned,) = {record.gemm for record in database.records()}
    assert tuned == tuner.Gemm(16, 128, 64, "bfloat16", b_layout="nk", epilogue="bias")
    assert f"[1/1] {tuned}" in capsys.readouterr().err and applied.replaced == ["0"]


def test_both_modes_are_tuned_and_then_both_are_served(searched, tmp_path, launches):
    plain, x = Decoder().bfloat16(), torch.randn(1, 5, 128).bfloat16()
    (model := Decoder().bfloat16()).load_state_dict(plain.state_dict())
    applied = tuner.torch.tune(model, x, tmp_path / "a.db", constant_b=True)
    fused, eager = (
        with_halves(decoder_workloads(5, constant_b=True)),
        tuner.torch.record(plain, x, constant_b=True),
    )
    assert searched == [(list(dict.fromkeys([*eager, *fused])), None)] and not launches
    with torch.no_grad():
        assert_accurate(torch.compile(model, backend=Graphs())(x), plain, x)
        assert_accurate(model(x), plain, x)
    assert set(applied.calls()) == {(gemm, None) for gemm in [*fused[:3], fused[-1], *eager]}


@pytest.mark.parametrize("name", ["qwen3", "llama"])
@torch.no_grad()
def test_a_decoder_s_tokens_alone_give_the_workloads_of_its_decode_steps(searched, tmp_path, name):
    """Such a call returns each V in a new cache, and a decode step does not."""
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config, tokens = transformers.AutoConfig.for_model(name, **sizes, **heads), torch.randint(3, 64, (2, 3))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with quietly():
        tuner.torch.tune(model, tokens, tmp_path / "a.db", mode="compiled")
    ((tuned, _),) = searched
    head = tuner.Gemm(6, 64, 128, "bfloat16", b_layout="nk", a_prologue="rms_norm+col_scale(bfloat16)")
    whole = [*decoder_workloads(6), head]
    assert set(tuned) == {*with_halves(whole), *halves_of(*whole[-2:])}
    eager, compiled = model.forward, torch.compile(model.forward)

    @functools.wraps(eager)
    def forward(input_ids, **others):
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **others)

    model.forward = forward
    for cache in ("dynamic", "static"):
        with quietly(), tuner.torch.recording(model) as asked:
            model.generate(tokens, min_new_tokens=2, max_new_tokens=2, cache_implementation=cache)
        assert {replace(gemm, m=2) for gemm in tuned} <= set(asked)
        assert {replace(gemm, m=6) for gemm in asked if gemm.m == 2} - set(tuned) == {
            replace(head, a_prologue="")
        }


def test_one_mode_tunes_only_its_own_workloads_and_a_batch_keeps_its_m(searched, tmp_path):
    def run(net, x):
        hidden = net.layer(x).relu()
        return hidden @ hidden.mT

    model, x = filled(Net(run, layer=nn.Linear(16, 24))), draw(2, 8, 16)
    (plain, _), sizes = workloads(16), [range(1, 10)]
    tuner.torch.tune(model, x, tmp_path / "a.db", m="1..9", mode="eager")
    tuner.torch.tune(model, x, tmp_path / "a.db", m="1..9", mode="compiled")
    batched = tuner.Gemm(8, 8, 24, "bfloat16", b_layout="nk", batch=2, symmetric=True)
    assert searched == [([plain], sizes), ([batched], None), ([replace(plain, epilogue="bias+relu")], sizes)]


def test_any_code_is_recorded_as_it_runs_and_its_list_can_be_tuned(searched, tmp_path, launches):
    model, x, path = mlp(), draw(4, 16), tmp_path / "a.csv"
    expected, compiled = model(x), torch.compile(model)
    with torch.no_grad(), tuner.torch.recording(model, path) as gemms:
        found = [model(x[:1]), model(x[:1]), compiled(x)]
    assert all(torch.equal(each, expected[: len(each)]) for each in found)
    first, second = workloads(4)
    assert gemms == [*workloads(1), replace(first, epilogue="bias+relu"), second]
    assert [gemm.count for gemm in gemms] == [2, 2, 1, 1]
    assert read_shapes([str(path)], {}, pytest.fail) == gemms and "forward" not in vars(model[0])
    assert tuner.torch.record(compiled, x) == workloads(4)
    tuner.torch.tune(model, gemms, tmp_path / "a.db")
    model(x[:1])
    assert searched == [(gemms, None)] and launches == workloads(1)


def test_a_block_that_fails_writes_nothing_and_restores_the_layers(tmp_path):
    model, path = mlp(), tmp_path / "a.csv"
    with pytest.raises(KeyError), tuner.torch.recording(model, path):
        raise KeyError(model(draw(3, 16)))
    assert not path.exists() and "forward" not in vars(model[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "gpt"}, "model must be a torch.nn.Module"),
        ({"db": 7}, "db must be the path"),
        ({"m": "8..1"}, "ends before it starts"),
        ({"mode": "graph"}, "mode must be eager, compiled or both"),
        ({"trials": -1}, "trials must be a whole number"),
        ({"skip": ["0", "2"], "mode": "eager"}, "no product that can be tuned"),
        ({"inputs": []}, "no product that can be tuned"),
        ({"inputs": workloads(3, constant_b=True)}, "give tune the constant_b and batch_invariant"),
        ({"inputs": workloads(3), "batch_invariant": True}, "give tune the constant_b and batch_invariant"),
    ],
)
def test_bad_input_is_named_before_any_search(searched, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        tuner.torch.tune(**{"model": mlp(), "inputs": draw(3, 16), "db": tmp_path / "a.db"} | options)
    assert not searched and not list(tmp_path.iterdir())


def test_without_a_gpu_it_says_how_to_tune_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "find_machine", lambda *_: replace(MACHINE, absence="there is no driver"))
    with pytest.raises(NoGpuError, match=r"there is no driver.*tuner\.torch\.record"):
        tuner.torch.tune(mlp(), None, tmp_path / "a.db")


def test_a_workload_without_a_kernel_is_named_and_ctrl_c_applies_nothing(fake_gpu, db, monkeypatch):
    def tune_with(run, backend, gemms, *_):
        if run.settings.budget_s:
            run.budget.interrupt()
        return [run.without_record(gemms[0], "failed", "no candidate passed")]

    monkeypatch.setattr(tuning, "tune_with", tune_with)
    with pytest.raises(KeyboardInterrupt):
        tuner.torch.tune(model := mlp(), workloads(3), db, budget=60)
    assert "forward" not in vars(model[0])
    with pytest.warns(UserWarning, match=r"no kernel for 3x24x16 .* \(no candidate passed\)"):
        assert tuner.torch.tune(model, workloads(3), db).replaced == ["0", "2"]


def test_experts_are_tuned_as_one_layer_over_tokens(searched, tmp_path):
    experts, gemm = (
        small_model("gpt_oss").model.layers[0].mlp.experts,
        workload(MODELS["gpt_oss"][1], tokens=3),
    )
    inputs = draw(3, 64), torch.randint(4, (3, 2)), draw(3, 2)
    applied = tuner.torch.tune(experts, inputs, tmp_path / "a.db", m="1..9")
    assert searched == [([gemm], [range(1, 10)])] and applied.replaced == [""]
