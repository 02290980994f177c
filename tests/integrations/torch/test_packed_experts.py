"""A checkpoint of gpt-oss in transformers, with its experts in MXFP4."""

import copy
import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.integrations import mxfp4

import tuner.torch
from tests.integrations.torch.compiling import Graphs
from tests.integrations.torch.stand_in import store
from tests.support.checkpoints import CONFIGS
from tests.support.expert_calls import assert_near, workload
from tests.support.expert_checkpoints import GPT_OSS_LAYER, saved_gpt_oss, saved_qwen3_moe
from tests.support.expert_models import assert_right_logits, logits
from tuner.errors import InputError
from tuner.shapes import Options, read_shapes

pytestmark = pytest.mark.filterwarnings("ignore:the list leaves out")  # a router, which is no nn.Linear
TOKENS = torch.arange(10, 16).view(2, 3)
GEMM = workload(GPT_OSS_LAYER, "mxfp4", tokens=6)
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved_gpt_oss(folder := tmp_path_factory.mktemp("gpt-oss"), CONFIGS["mxfp4"])
    return folder


@pytest.fixture(scope="module")
def dequantised(folder):
    """As transformers' own code reads the checkpoint."""
    return loaded(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))


def loaded(folder, **options):
    options = {"quantization_config": tuner.torch.packed_mxfp4()} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def routed(tokens=6, dtype=torch.bfloat16):
    """The gates reach past their limit."""
    ids = torch.rand(tokens, 8).argsort()[:, :6]
    return (8 * torch.randn(tokens, 256)).to(dtype), ids, torch.rand(tokens, 6).to(dtype)


def exactly(dequantised, x, ids, factors):
    module = copy.deepcopy(dequantised.get_submodule(EXPERTS)).float()
    return type(module).forward.__wrapped__(module, x.float(), ids, factors.float()).double()


def test_the_model_is_recorded_and_served_eager_and_compiled(tmp_path, launches, folder, dequantised):
    model, gemm = loaded(folder), replace(GEMM, constant_b=True)
    gemms = [each for each in tuner.torch.record(model, TOKENS, constant_b=True) if each.experts]
    assert (gemms, gemms[0].count) == ([gemm], 2) and not launches
    applied = tuner.torch.apply(model, store(tmp_path / "a.db", gemms), constant_b=True)
    assert applied.replaced == [EXPERTS, EXPERTS.replace("0", "1")]
    assert_right_logits(logits(model, TOKENS), dequantised, TOKENS)
    model.model.layers[0].mlp.compile(backend=(graphs := Graphs()), fullgraph=True)
    assert_right_logits(logits(model, TOKENS), dequantised, TOKENS)
    assert graphs.workloads() == [gemm.any_m] and launches == [gemm] * 4
    assert model.generate(TOKENS[:1], max_new_tokens=2).shape == (1, 5) and launches[-1].m == 1


def test_the_configuration_lists_the_workload_that_is_called(folder):
    gemms = read_shapes([str(folder)], {}, [].append, options=Options(m=[range(1, 2)]))
    assert [each for each in gemms if each.experts] == [GEMM.any_m]


def test_there_is_one_copy_of_the_weights_which_is_never_saved_as_a_checkpoint(tmp_path, folder):
    model, file = loaded(folder), safetensors.torch.load_file(folder / "model.safetensors")
    size = sum(each.nbytes for name, each in file.items() if name.startswith(EXPERTS))
    module = model.get_submodule(EXPERTS)
    assert sum(each.untyped_storage().nbytes() for each in module.parameters()) < 1.07 * size
    assert not [*module.buffers(), *filter(torch.is_tensor, vars(module).values())]
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_m_is_ours_and_without_a_record_pytorch_is_right(
    tmp_path, launches, folder, dequantised, dtype
):
    module = loaded(folder, dtype=dtype).get_submodule(EXPERTS)
    gemm = workload(GPT_OSS_LAYER._replace(dtype=dtype), "mxfp4", tokens=6)
    for name, gemms in ("other.db", [tuner.Gemm(8, 8, 8)]), ("own.db", [gemm]):
        applied = tuner.torch.apply(module, store(tmp_path / name, gemms))
        for inputs in (routed(tokens, getattr(torch, dtype)) for tokens in (6, 70, 0)):
            assert_near(module(*inputs), exactly(dequantised, *inputs))
        if name == "other.db":
            assert not launches and applied.misses() == [gemm, replace(gemm, m=70)]
            assert "the weights, in" not in str(applied)
    assert launches == [gemm, replace(gemm, m=70)]


def test_a_copy_stays_routed_and_a_gradient_reaches_the_tokens(tmp_path, launches, folder, dequantised):
    model, (x, ids, factors) = loaded(folder), routed()
    applied = tuner.torch.apply(model, store(tmp_path / "a.db", [GEMM]))
    module = pickle.loads(pickle.dumps(model.get_submodule(EXPERTS)))
    assert_near(module(x, ids, factors), exactly(dequantised, x, ids, factors))
    x = (x / 8).requires_grad_()  # a gate at its limit has no one gradient
    with torch.enable_grad():
        results = module(x, ids, factors), exactly(dequantised, x, ids, factors)
        assert_near(*(torch.autograd.grad(each.sum(), x)[0].double() for each in results))
    assert launches == [GEMM] and "only without gradients" in str(applied)
    with pytest.raises(InputError, match=r"float16 or bfloat16.*got torch.float32 of \(6, 256\)"):
        module.float()(*routed(dtype=torch.float32))


def test_a_dequantised_load_is_served_in_16_bits(tmp_path, launches, dequantised):
    model, gemm = copy.deepcopy(dequantised), workload(GPT_OSS_LAYER._replace(b_layout="kn"), tokens=6)
    tuner.torch.apply(model, store(tmp_path / "a.db", [gemm]))
    assert_right_logits(logits(model, TOKENS), dequantised, TOKENS)
    assert launches == [gemm] * 2


def test_experts_that_are_ordered_for_triton_stay_with_their_reason(tmp_path, dequantised):
    """Loading puts objects of Triton's in place of the parameters."""
    module = mxfp4.Mxfp4GptOssExperts(dequantised.config)
    for name in "gate_up_proj", "down_proj":
        data = module._parameters.pop(name).data.flatten(2).mT
        setattr(module, name, SimpleNamespace(storage=SimpleNamespace(data=data)))
    model = nn.Sequential(module, nn.Linear(256, 960, dtype=torch.bfloat16))  # of as many bytes
    applied = tuner.torch.apply(model, store(tmp_path / "a.db", [GEMM]))
    assert "tuner.torch.packed_mxfp4()" in applied.skipped["0"]
    assert "50.0% of the weights, in 0: its MXFP4 is ordered for Triton" in str(applied)


def _with_nan(tensors, config):
    tensors[f"{EXPERTS}.down_proj_scales"][-1, -1, -1] = 255


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, _: tensors.pop(f"{EXPERTS}.down_proj_blocks"), "has no down_proj_blocks"),
        (lambda tensors, _: tensors.pop(f"{EXPERTS}.gate_up_proj_bias"), "has no gate_up_proj_bias"),
        (_with_nan, f"{EXPERTS}: scales is not finite"),
        (lambda _, config: config.update(intermediate_size=192), "the configuration says"),
        (lambda _, config: config.update(swiglu_limit=10.0), "swiglu_limit is 10.0"),
        (lambda _, config: config.update(dtype="float32"), "not float32"),
        (lambda _, config: config.pop("quantization_config"), "is not quantised"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, folder, change, cause):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: each.clone() for name, each in tensors.items()}
    change(tensors, config := json.loads((folder / "config.json").read_text()))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path)


def test_another_model_is_refused(tmp_path):
    saved_qwen3_moe(tmp_path, CONFIGS["mxfp4"])
    with pytest.raises(InputError, match="Qwen3MoeForCausalLM has no quantised experts like gpt-oss's"):
        loaded(tmp_path)
