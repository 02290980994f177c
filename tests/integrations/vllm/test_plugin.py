"""The plugin in a stand-in of vLLM. tests/gpu/test_vllm.py has the real one."""

import copy
import functools
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.integrations.torch.compiling import assert_accurate
from tests.integrations.torch.stand_in import store
from tests.integrations.vllm import stand_in as vllm
from tests.integrations.vllm.stand_in import HIDDEN, INNER, PASS_KEY, VOCABULARY, Decoder, Worker
from tuner import Gemm, TunerError
from tuner.database import Status
from tuner.integrations.torch import schemas
from tuner.integrations.vllm import register
from tuner.runtime.catalogue import Catalogue
from tuner.shapes import read_shapes
from tuner.workload.split_norm import halves_of

ROOT = Path(__file__).parents[3]
NORM = "rms_norm+col_scale(bfloat16)"
gemm = functools.partial(Gemm, 8, dtype="bfloat16", b_layout="nk", constant_b=True)
QKV, OUT, GATE_UP, DOWN = FUSED = [
    gemm(128, HIDDEN, a_prologue=NORM),
    gemm(HIDDEN, 128, epilogue="residual"),
    gemm(2 * INNER, HIDDEN, a_prologue=NORM, epilogue="swiglu"),
    gemm(HIDDEN, INNER, epilogue="residual"),
]
PLAIN = [replace(each, a_prologue="", epilogue="") for each in FUSED]
HEAD = gemm(VOCABULARY, HIDDEN)


def listed(path):
    return {replace(each, count=1) for each in read_shapes([str(path)], {}, pytest.fail)}


def test_without_a_database_it_imports_nothing():
    (target,) = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"][
        "vllm.general_plugins"
    ].values()
    program = f"import pkgutil, sys; pkgutil.resolve_name({target!r})(); print(*sys.modules)"
    found = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"TUNER_DB": ""}, cwd=ROOT
    )
    assert b"tuner.integrations.vllm" in found.split()
    assert not {b"torch", b"vllm", b"tuner.runtime"} & set(found.split())


def test_a_layer_is_four_products_in_one_graph_for_every_m(start, launches, caplog, tmp_path):
    plain = Decoder().bfloat16()
    worker = start([*FUSED, *PLAIN, HEAD], copy.deepcopy(plain))
    assert caplog.messages == [
        f"tuner serves 5 of 5 layers, with 100% of the weight bytes, from {tmp_path / 'a.db'}. "
        "Shapes of the warm-up that lack tuning: 0."
    ]
    assert launches[:5] == [*FUSED, HEAD]
    with torch.inference_mode():
        assert_accurate(worker.forward(x := torch.randn(11, HIDDEN).bfloat16()), plain, x)
    assert len(worker.graphs) == 1
    worker.shutdown()
    assert listed(tmp_path / "next.csv") == {replace(each, m=11) for each in FUSED}


def test_a_single_row_splits_its_norm_in_the_graph_of_every_m(start, launches):
    """vLLM drops the guard that keeps a symbolic M above 1."""
    plain, halves = Decoder().bfloat16(), halves_of(OUT, GATE_UP)
    worker = start([*FUSED, *PLAIN, HEAD, *halves], copy.deepcopy(plain))
    (pair,) = worker.graphs[0].find_nodes(op="call_function", target=schemas.pair)
    assert pair.args[-1] == [1, 9]
    assert launches[:5] == [QKV, *halves, DOWN, HEAD]


def test_nothing_is_fused_across_an_all_reduce(start):
    plain, seen = Decoder(ranks=2).bfloat16(), []

    class Users(vllm.InductorPass):
        __call__, uuid = staticmethod(seen.append), None

    worker = start([*FUSED, *PLAIN], copy.deepcopy(plain), **{PASS_KEY: Users()})
    assert worker.graphs.workloads() == [each.any_m for each in (QKV, PLAIN[1], GATE_UP, PLAIN[3])]
    with torch.inference_mode():
        assert_accurate(worker.forward(x := torch.randn(4, HIDDEN).bfloat16()), plain, x)
    assert len(seen) == 1  # the user's own pass still runs


def test_forms_are_judged_at_the_graph_sizes_and_the_rest_is_listed(start, caplog, tmp_path):
    worker = start([replace(QKV, m=4), replace(OUT, m=64), HEAD], rank=1)
    assert worker.graphs.workloads() == [QKV.any_m, OUT.any_m]
    assert "serves 3 of 5 layers, with 66.7% of" in caplog.text and caplog.records[0].levelname == "WARNING"
    untuned = {replace(each, m=m) for each in (GATE_UP, DOWN) for m in (2, 4, 8)}
    assert listed(tmp_path / "next.1.csv") == {QKV, *untuned}


def lose_above(last_m, monkeypatch):
    def standing(self, offer, gpu):
        return True, offer.wanted.m > last_m and offer.span.record.gemm.any_m != HEAD.any_m

    monkeypatch.setattr(Catalogue, "slower_sizes", lambda self, gemm: range(1, 9))
    monkeypatch.setattr(Catalogue, "standing", standing)


def test_shapes_that_lose_to_cublas_are_a_warning(start, caplog, monkeypatch):
    lose_above(2, monkeypatch)
    assert start([*FUSED, HEAD]).graphs.workloads() == []
    assert "since cuBLAS was faster: 4." in caplog.text and caplog.records[0].levelname == "WARNING"


def test_many_graphs_of_large_batches_do_not_outvote_the_small_ones(start, monkeypatch):
    lose_above(4, monkeypatch)
    monkeypatch.setattr(Worker, "graph_sizes", (2, 4, 5, 6, 7, 8))
    assert start([*FUSED, HEAD]).graphs.workloads() == [each.any_m for each in FUSED]


def test_a_database_of_predictions_is_named_as_the_cause(start, caplog, tmp_path):
    store(tmp_path / "a.db", [*FUSED, HEAD], first_m=1, status=Status.PREDICTED)
    start([])
    assert "serves 0 of 5 layers" in caplog.text and "no predicted ones" in caplog.text


def test_other_methods_and_types_stay_with_vllm(start, launches, caplog):
    class Quantised(vllm.UnquantizedLinearMethod):
        pass

    model = Decoder().bfloat16()
    model.o.quant_method, model.gate = Quantised(), vllm.LinearBase(8, HIDDEN)
    start([*PLAIN, HEAD], model, is_compiled=False)
    assert launches[:4] == [PLAIN[0], *PLAIN[2:], HEAD] and "serves 4 of 6 layers" in caplog.text
    assert type(model.gate.quant_method) is vllm.UnquantizedLinearMethod


def test_weights_that_are_loaded_again_are_used(start):
    worker, other = start([*PLAIN, HEAD], is_compiled=False), Decoder().bfloat16()
    worker.model.load_state_dict(other.state_dict(), assign=True)
    with torch.inference_mode():
        assert_accurate(worker.forward(x := torch.randn(4, HIDDEN).bfloat16()), other, x)


@pytest.mark.parametrize(("is_invariant", "why"), [(True, "VLLM_BATCH_INVARIANT"), (False, "offloaded")])
def test_invariance_and_offloading_leave_every_layer_and_say_so(
    start, launches, caplog, monkeypatch, is_invariant, why
):
    monkeypatch.setattr(vllm.ENVS, "VLLM_BATCH_INVARIANT", is_invariant)
    worker = start([*PLAIN, HEAD], is_compiled=False, offloaded_gb=not is_invariant)
    assert launches == [] and f"serves no layer, since {why}" in caplog.text
    assert worker.vllm_config.additional_config == {"mine": 1}


def test_the_keys_of_the_compile_cache_follow_the_database(start):
    def keys(gemms):
        config = start(gemms, is_compiled=False, cache_dir="mine").vllm_config
        assert config.additional_config["mine"] == 1
        return config.additional_config["tuner"], Path(config.compilation_config.cache_dir)

    first, same, other = keys([HEAD]), keys([]), keys([QKV])
    assert first == same and first[0] != other[0] and first[1] != other[1]
    assert first[1].parent == Path("mine")


def test_workers_on_ray_get_the_settings(start):
    start([HEAD], is_compiled=False)
    assert os.environ["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"] == "MINE,TUNER_DB,TUNER_MISSES"


@pytest.mark.parametrize("content", [None, b"no database" * 100])
def test_a_missing_or_damaged_database_stops_every_start(wrapper, tmp_path, content):
    if content:
        (tmp_path / "a.db").write_bytes(content)
    with pytest.raises(TunerError, match=r"TUNER_DB cannot be served: .*a\.db"):
        register()
    with pytest.raises(TunerError, match=r"a\.db"):
        wrapper(Worker(Decoder())).init_device()


def test_a_list_of_misses_replaces_no_other_file(start, tmp_path):
    (tmp_path / "next.csv").write_text("mine")
    with pytest.raises(TunerError, match="is no shape list of ours"):
        start([HEAD], is_compiled=False)
    assert (tmp_path / "next.csv").read_text() == "mine"


@pytest.mark.parametrize("hook", ["init_device", "get_model", "compile_or_warm_up_model"])
def test_a_hook_that_has_moved_stops_the_start(start, wrapper, monkeypatch, hook):
    monkeypatch.delattr(wrapper if hook == "init_device" else Worker, hook)
    with pytest.raises(TunerError, match=rf"does not fit vLLM 9\.9: .*{hook}.*unset TUNER_DB"):
        start([HEAD])


def test_layers_that_no_longer_call_their_method_stop_the_start(start, monkeypatch):
    monkeypatch.setattr(Worker, "step", lambda self, x: x)
    with pytest.raises(TunerError, match="has called none of the routed layers"):
        start([HEAD])
