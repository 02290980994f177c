"""Quantised layers in the stand-in of vLLM. tests/gpu/test_vllm_quantised.py has the real one."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.integrations.vllm import stand_in as vllm
from tests.integrations.vllm.stand_in import Decoder
from tests.integrations.vllm.test_plugin import NORM, listed
from tests.support.checkpoints import CONFIGS, quantised, varied
from tuner import Gemm
from tuner.runtime.schemes import scheme_of

WIDTH, NAMES = 128, ("qkv", "o", "gate_up", "down")


def own_config(config):
    own = {"weight_bits": config.get("bits"), "is_sym": config.get("sym"), "full_config": config}
    return SimpleNamespace(**own, **config)


def method_for(config, layer):
    """vLLM's method for a configuration, with as much of its state as the plugin reads."""
    if kind := {"awq": vllm.AutoAWQMarlinLinearMethod, "gptq": vllm.AutoGPTQLinearMethod}.get(
        config["quant_method"]
    ):
        return kind(quant_config=own_config(config))
    if config["quant_method"] == "fp8":
        return vllm.Fp8LinearMethod(weight_block_size=config.get("weight_block_size"))
    weights = config["config_groups"]["group_0"]["weights"]
    state = {"group_size": -1, "has_g_idx": "actorder" in weights, **weights}
    name = "CompressedTensorsW8A8Fp8" if weights["type"] == "float" else "CompressedTensorsWNA16"
    layer.scheme = type(name, (), state | {"weight_block_size": weights.get("block_structure")})()
    return vllm.CompressedTensorsLinearMethod()


def load(layer, tensors):
    for name in dict(layer.named_parameters()):
        delattr(layer, name)
    for name, tensor in tensors.items():
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))


def models(name):
    """A decoder as vLLM has loaded it, and one with the weights that it means."""
    plain = Decoder(hidden=WIDTH, inner=WIDTH).bfloat16()
    model = copy.deepcopy(plain)
    for own, other in ((getattr(model, each), getattr(plain, each)) for each in NAMES):
        tensors, exact = quantised(varied(*own.weight.shape), CONFIGS[name])
        load(own, tensors)
        other.weight.data, own.quant_method = exact.bfloat16(), method_for(CONFIGS[name], own)
    return model, plain


def workloads(name):
    """The plain ones and the fused ones."""
    scheme = scheme_of(CONFIGS[name])
    gemm = Gemm(8, WIDTH, WIDTH, "bfloat16", constant_b=True, **scheme.columns("bfloat16"))
    plain, norm = [gemm, gemm, replace(gemm, n=2 * WIDTH), gemm], "" if scheme.act_order else NORM
    steps = (norm, ""), ("", "residual"), (norm, "swiglu"), ("", "residual")
    return plain, [
        replace(each, a_prologue=first, epilogue=f"{each.epilogue}+{last}".strip("+"))
        for each, (first, last) in zip(plain, steps, strict=True)
    ]


@torch.inference_mode()
def assert_right(worker, plain, name):
    """Float8 activations have 3 bits behind the first."""
    x = torch.randn(5, WIDTH).bfloat16()
    exact = copy.deepcopy(plain).float()(x.float())
    assert (worker.forward(x) - exact).norm() < (
        0.1 if "8" in name and "int" not in name else 0.02
    ) * exact.norm()


@pytest.mark.parametrize(
    "name", ["gptq", "gptq-one-group", "int4-zeros", "int4-act-order", "float8-block", "fp8"]
)
def test_layers_are_converted_in_place_of_vllm_s_repacking(start, launches, caplog, name):
    (model, plain), (gemms, _) = models(name), workloads(name)
    before = sum(each.nbytes for each in model.parameters())
    assert_right(start(gemms, model, is_compiled=False), plain, name)
    assert launches[:4] == gemms and "serves 4 of 5 layers" in caplog.text and "stay" not in caplog.text
    assert sum(each.nbytes for each in model.parameters()) < 1.05 * before
    assert not hasattr(model.o, "is_repacked")


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "float8-channel"])
def test_the_pass_fuses_what_the_workload_allows(start, launches, name):
    (model, plain), (gemms, fused) = models(name), workloads(name)
    worker = start([*gemms, *fused], model)
    assert launches[:4] == fused
    assert_right(worker, plain, name)
    assert len(worker.graphs) == 1


def test_a_layer_that_is_not_tuned_for_every_m_stays_and_is_listed(start, caplog, tmp_path):
    (model, _), (gemms, fused) = models("awq"), workloads("awq")
    weights, method = model.gate_up.qweight, model.gate_up.quant_method
    start([gemms[0], replace(gemms[2], m=4), fused[2]], model, is_compiled=False)
    assert model.gate_up.qweight is weights and model.gate_up.quant_method is method
    assert model.gate_up.is_repacked and caplog.records[0].levelname == "WARNING"
    assert (
        "stay with vLLM: 1 (not tuned for every M). Tune with --for vllm, or the list with --m 1..8"
        in caplog.text
    )
    assert gemms[2] in listed(tmp_path / "next.csv")


def test_what_cannot_be_converted_stays_with_its_reason(start, caplog):
    model, _ = models("gptq-act-order")
    model.down.input_size *= 2
    model.qkv.g_idx.data.zero_()
    model.o.quant_method.input_dtype = torch.int8
    start(workloads("gptq-act-order")[0], model, is_compiled=False)
    assert [hasattr(getattr(model, each), "is_repacked") for each in NAMES] == [True, True, False, True]
    for reason in (
        "g_idx does not give each group",
        "VLLM_MARLIN_INPUT_DTYPE",
        "act-order with a slice of K",
    ):
        assert reason in caplog.text


def test_static_groups_are_converted_unless_k_is_a_slice(start, caplog):
    model, _ = models("gptq")
    for layer in (getattr(model, each) for each in NAMES):
        layer.quant_method = method_for(CONFIGS["gptq-act-order"] | {"static_groups": True}, layer)
    model.down.input_size *= 2
    start(workloads("gptq")[0], model, is_compiled=False)
    assert [hasattr(getattr(model, each), "is_repacked") for each in NAMES] == [False, False, False, True]
    assert "1 (act-order with a slice of K)" in caplog.text


@pytest.mark.parametrize("second", [3.0, torch.finfo(torch.float32).min])
def test_each_merged_projection_keeps_its_own_scale(start, second):
    """vLLM leaves the second as it made it, if the file has the projections merged."""
    model, plain = models("fp8")
    layer, first = model.gate_up, model.gate_up.weight_scale.item()
    layer.output_partition_sizes = [WIDTH, WIDTH]
    layer.weight_scale.data = torch.tensor([first, second * first if second > 0 else second])
    plain.gate_up.weight.data[WIDTH:] *= max(second, 1)
    assert_right(start(workloads("fp8")[0], model, is_compiled=False), plain, "fp8")


def test_reloaded_weights_are_converted_again_and_vllm_s_methods_are_restored(start):
    (model, _), (other, plain) = models("gptq-act-order"), models("gptq-act-order")
    original = vars(vllm.AutoGPTQLinearMethod)["process_weights_after_loading"]
    worker = start(workloads("gptq")[0], model, is_compiled=False)
    assert vars(vllm.AutoGPTQLinearMethod)["process_weights_after_loading"] is original
    model.load_state_dict({name: each for name, each in other.state_dict().items() if "norm" in name}, False)
    for own, new in ((getattr(model, each), getattr(other, each)) for each in NAMES):
        load(own, dict(new.named_parameters()))
        own.quant_method.process_weights_after_loading(own)
    assert_right(worker, plain, "gptq")


@pytest.mark.parametrize(
    ("name", "claim", "cause"),
    [
        ("gptq-act-order", {"static_groups": True}, "g_idx is not in order"),
        ("awq", {"zero_point": False}, "said to be symmetric"),
    ],
)
def test_tensors_that_contradict_their_settings_stay_with_vllm(start, caplog, name, claim, cause):
    model, _ = models(name)
    for layer in (getattr(model, each) for each in NAMES):
        layer.quant_method = method_for(CONFIGS[name] | claim, layer)
    start(workloads("gptq")[0], model, is_compiled=False)
    assert model.o.is_repacked and cause in caplog.text
