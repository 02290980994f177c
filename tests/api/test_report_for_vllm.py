"""`tuner report --for vllm` counts the calls that a pass through the model makes."""

import json
from dataclasses import replace

import pytest
from pytest import approx

from tests.api.stored import FAST, record, store
from tests.api.test_report_over_m import measurer, report  # noqa: F401
from tests.shapes.formats.test_huggingface import config
from tests.support.schedules import wgmma
from tuner.floor import floor_us
from tuner.hardware import H100
from tuner.shapes import Options, read_shapes
from tuner.workload.gemm import resized

LAYERS, VOCABULARY = 3, 8000
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}


@pytest.fixture
def model(tmp_path):
    """Writes a Llama's configuration, and returns its path and its workloads."""

    def model(gpus=None, **changes):
        (path := tmp_path / "config.json").write_text(config(**changes))
        options = Options(m=[range(1, 2)], engine="vllm", tensor_parallel=gpus)
        gemms = read_shapes([str(path)], {}, [].append, options=options)
        return str(path), [each for each in gemms if not each.splits_norm]  # which count for nothing

    return model


def at(m, gemm):
    return resized(gemm, m, gemm.n, gemm.k, 1, 1)


def untimed_us(m, gemms):
    return sum(2 * floor_us(at(m, each), H100) + 5 for each in gemms)


def today_us(summary):
    return {name: phase["gain"]["today_us"] for name, phase in summary["phases"].items()}


@pytest.mark.parametrize(
    ("sizes", "heads"),
    [("16,512,4096", [1, 16, 512]), ("4096", [1]), ("16", [16]), ("200..2000", [1, 200, 1024])],
)
def test_the_head_is_timed_only_for_as_many_sequences_as_vllm_has(db, model, report, sizes, heads):  # noqa: F811
    path, gemms = model()
    store(db, record(at(1024, gemms[-1]), FAST, first_m=1))
    _, rows, _ = report(path, "--for", "vllm", "--m", sizes, "--samples", "0")
    assert [row["m"] for row in rows if row["n"] == VOCABULARY] == heads


def test_a_pass_in_prefill_samples_one_token(db, model, tuner, tmp_path):
    path, (*layers, head) = model()
    store(db, record(at(8192, layers[0]), FAST, first_m=1))
    _, lines, _ = tuner("report", path, "--for", "vllm", "--m", "16,4096", "--stored", "--json")
    summary = json.loads(lines[-1])["summary"]
    assert today_us(summary) == approx(
        {
            "decode": LAYERS * untimed_us(16, layers) + untimed_us(16, [head]),
            "prefill": LAYERS * untimed_us(4096, layers) + untimed_us(1, [head]),
        }
    )
    assert [(each["first_m"], each["last_m"]) for each in summary["phases"].values()] == [
        (16, 16),
        (4096, 4096),
    ]
    (saved := tmp_path / "report.jsonl").write_text("\n".join(lines))
    assert tuner("report", "--from-json", str(saved), "--json")[1] == lines


def test_halves_are_listed_only_if_they_are_tuned(db, model, tuner):
    path, gemms = model()
    store(db, *(record(at(16, each), FAST) for each in gemms))
    listed = path, "--for", "vllm", "--m", "16"
    assert "has no record" not in tuner("db", "verify", *listed)[2]
    status, lines, _ = tuner("report", *listed, "--stored", "--csv")
    assert (status, len(lines)) == (0, 1 + len(gemms))
    store(db, record(replace(gemms[1], m=16, epilogue="residual+start_norm"), wgmma(16, 32, 64, 3)))
    assert len(tuner("report", *listed, "--stored", "--csv")[1]) == 2 + len(gemms)


def test_a_quantised_layer_counts_once_as_its_fused_workload(db, model, report):  # noqa: F811
    path, (*layers, head) = model(quantization_config=AWQ)
    store(db, record(at(16, head), FAST, first_m=1))
    _, rows, summary = report(path, "--for", "vllm", "--m", "16")
    fused = [each for each in layers if each.a_prologue or each.epilogue]
    assert (len(rows), len(fused)) == (9, 4)
    assert today_us(summary) == approx({"decode": LAYERS * untimed_us(16, fused) + 100})


@pytest.mark.parametrize("width", [1408, 512])
def test_a_layer_counts_once_where_only_the_first_rank_adds_its_bias(db, model, report, width):  # noqa: F811
    """At a width of 512, the other ranks' output projection is the workload of the down projection."""
    path, gemms = model(2, attention_bias=True, intermediate_size=width)
    store(db, *(record(at(16, each), FAST) for each in gemms))
    *_, summary = report(path, "--for", "vllm", "--tensor-parallel", "2", "--m", "16")
    gain = summary["phases"]["decode"]["gain"]
    assert gain["today_us"] - gain["allowance_us"] == approx((4 * LAYERS + 1) * 100)
    assert summary["saving_us"] == approx((3 * LAYERS + 1) * (100 - 64))  # SwiGLU has only a stand-in
