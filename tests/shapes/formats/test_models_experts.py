"""The expert layers of a model's configuration."""

from dataclasses import replace

import pytest

from tests.shapes.formats.test_huggingface import config
from tuner.workload import Gemm, untunable

SIZES = {"moe_intermediate_size": 256, "num_experts_per_tok": 4}
QWEN = {"model_type": "qwen3_moe", "num_experts": 16, **SIZES}
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 16, "first_k_dense_replace": 1, **SIZES}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 16, "intermediate_size": 256, **SIZES}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss"}
CLAMPED = {"epilogue": "bias+clamped_swiglu", "interleaved_gate": True}
FLOAT8 = {"b_dtype": "float8_e4m3fn", "quantise_a": True}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def layer(width=256, **columns):
    usual = {"experts": 16, "top_k": 4, "chain": 512, "epilogue": "swiglu", "b_layout": "nk"}
    return Gemm(1, 2 * width, 512, "bfloat16", **usual | columns)


@pytest.fixture
def experts(read):
    def experts(model, quantisation=None, **options):
        gemms = read(config(**model, quantization_config=quantisation), m=1, **options)
        return [gemm for gemm in gemms if gemm.experts]

    return experts


@pytest.mark.parametrize(
    ("model", "quantisation", "columns", "count"),
    [
        (QWEN, None, {}, 3),
        (QWEN, BLOCKS, FLOAT8 | {"block_scales": True}, 3),
        (QWEN, GPTQ, {"b_dtype": "int4", "group_size": 64}, 3),
        (DEEPSEEK, None, {}, 2),
        (DEEPSEEK, BLOCKS, FLOAT8 | {"block_scales": True}, 2),
        (MIXTRAL, None, {}, 3),
        (
            MIXTRAL,
            GPTQ | {"quant_method": "awq"},
            {"b_dtype": "uint4", "group_size": 64, "zero_points": True},
            3,
        ),
        (GPT_OSS, None, CLAMPED | {"b_layout": "kn"}, 3),
        (GPT_OSS, MXFP4, CLAMPED | {"b_dtype": "mxfp4"}, 3),
    ],
)
def test_a_models_experts_are_one_workload(experts, model, quantisation, columns, count):
    (whole,) = experts(model, quantisation)
    assert (whole, whole.count, [*untunable(whole)]) == (layer(**columns), count, [])
    half = layer(128, **columns)
    assert experts(model, quantisation, tensor_parallel=2) == [half]
    served = replace(half, b_layout="nk", constant_b=True)
    assert experts(model, quantisation, tensor_parallel=2, engine="vllm") == [served]


@pytest.mark.parametrize("engine", [None, "vllm"])
def test_a_share_of_mxfp4_is_whole_groups(experts, engine):
    (share,) = experts(GPT_OSS | {"intermediate_size": 2880}, MXFP4, tensor_parallel=4, engine=engine)
    assert (share.width, [*untunable(share)]) == (736, [])


@pytest.mark.parametrize("engine", [None, "vllm"])
def test_a_width_that_the_gpus_cannot_share_is_named(read, experts, engine):
    assert not experts(QWEN | {"moe_intermediate_size": 250}, tensor_parallel=4, engine=engine)
    assert read.said("--tensor-parallel 4 does not divide 250") == 2


def test_spared_experts_keep_the_models_type(experts):
    spared = BLOCKS | {"modules_to_not_convert": ["model.layers.0.mlp.experts"]}
    listed = [(gemm, gemm.count) for gemm in experts(QWEN, spared)]
    assert listed == [(layer(), 1), (layer(**FLOAT8, block_scales=True), 2)]


def test_a_checkpoint_without_a_type_takes_the_flag(experts):
    assert experts(QWEN | {"torch_dtype": None}, dtype="bfloat16") == [layer()]


def test_an_unknown_gate_leaves_grouped_products(read, experts):
    model = QWEN | {"hidden_act": "gelu"}
    grouped = [Gemm(1, 512, k, "bfloat16", b_layout="nk", experts=16) for k in (512, 256)]
    assert experts(model) == grouped and read.said("so they are grouped products") == 1
    assert not experts(model, engine="vllm") and read.said("vLLM runs them on its own kernels") == 1


def test_act_order_makes_no_expert_layer(read, experts):
    ordered = GPTQ | {"desc_act": True}
    assert not experts(QWEN, ordered) and read.said("each expert counts as a layer") == 1
    assert not experts(QWEN, ordered, engine="vllm") and read.said("experts with act-order") == 1


def test_static_groups_are_listed_for_vllm_unless_k_is_a_slice(read, experts):
    static = GPTQ | {"desc_act": True, "static_groups": True}
    assert experts(QWEN, static, engine="vllm") == [layer(b_dtype="int4", group_size=64, constant_b=True)]
    assert not experts(QWEN, static, engine="vllm", tensor_parallel=2)
    assert read.said("a slice of K under act-order") == 2 and {each.k for each in read.listed.gemms} == {512}


@pytest.mark.parametrize(
    ("sizes", "settings", "cause"),
    [
        ({}, {"group_size": 256}, "sizes that Marlin does not take"),
        ({"hidden_size": 576}, {}, "sizes that Marlin does not take"),
        (
            {"moe_intermediate_size": 96},
            {"group_size": 32, "desc_act": True, "static_groups": True},
            "Marlin",
        ),
        ({}, {"sym": False}, "only symmetric GPTQ"),
    ],
)
def test_integers_that_never_reach_the_plugin_are_not_listed_for_vllm(read, experts, sizes, settings, cause):
    assert experts(QWEN | sizes, GPTQ | settings)
    assert not experts(QWEN | sizes, GPTQ | settings, engine="vllm") and read.said(cause) == 1


def test_scales_by_channel_are_a_layer_that_vllm_keeps(read, experts):
    channels = {"quant_method": "fp8"}
    assert experts(QWEN, channels) == [layer(**FLOAT8, epilogue="col_scale+swiglu")]
    assert not experts(QWEN, channels, engine="vllm") and read.said("without block scales") == 1


def test_experts_of_another_type_than_the_other_layers_are_unsupported(read, experts):
    assert experts(QWEN | {"expert_dtype": "fp8"}, BLOCKS) == [layer(**FLOAT8, block_scales=True)]
    assert experts(QWEN | {"expert_dtype": "fp4"}, BLOCKS) == []
    assert read.said("their expert_dtype is 'fp4'") == 1 and read.listed.gemms[0].block_scales
    assert experts(QWEN, BLOCKS | {"store_dtype": "mxfp4"}) == []


def test_float8_may_be_named_as_pytorch_names_it(experts):
    assert experts(QWEN, BLOCKS | {"fmt": "float8_e4m3fn"}) == [layer(**FLOAT8, block_scales=True)]


@pytest.mark.parametrize(
    ("spared", "queries", "expert_layers"),
    [
        ("model.layers.1.self_attn.renamed", 2, 3),
        ("model.layers.1.renamed", 2, 2),
        ("model.layers.1.mlp.experts.5.down_proj", 3, 2),
        ("model.layers.3.draft_proj", 3, 3),
        ("model.layers.3*", 3, 3),
        ("*.renamed", 0, 0),
    ],
)
def test_an_unknown_spared_name_puts_only_its_module_in_doubt(read, experts, spared, queries, expert_layers):
    found = experts(QWEN | {"head_dim": 128}, BLOCKS | {"modules_to_not_convert": [spared]})
    assert sum(gemm.count for gemm in found) == expert_layers
    assert sum(gemm.count for gemm in read.listed.gemms if gemm.n == 1024) == queries
    assert read.said("their quantisation differs") == (queries + expert_layers < 6)


def test_gptq_s_dynamic_may_spare_layers_but_not_change_them(read, experts):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    every = experts(QWEN, settings)
    assert every and read.listed.gemms[0].b_dtype == "int4"
    assert experts(QWEN, settings | {"dynamic": {"-:.*attn.*": {}, "-:.*mtp.*": {}}}) == every
    assert read.listed.gemms[0].b_dtype == "bfloat16" and not read.listed.left_out
    assert experts(QWEN, settings | {"dynamic": {"+:.*attn.*": {"bits": 8}}}) == []
    assert read.said("dynamic gives some layers other settings")
