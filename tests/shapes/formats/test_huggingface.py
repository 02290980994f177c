import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from tuner.errors import InputError
from tuner.requirements import MissingPackageError
from tuner.shapes import Options, read_shapes

LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 8000,
    "torch_dtype": "bfloat16",
}
ATTENTION = [(512, 512, 6), (128, 512, 6)]
FEED_FORWARD = [(1408, 512, 6), (512, 1408, 3)]
HEAD = [(8000, 512, 1)]


def config(without=(), **changes):
    return json.dumps(
        {key: value for key, value in (LLAMA | changes).items() if key not in without}, indent=1
    )


@pytest.fixture
def layers(read):
    """N, K and count, and the epilogue if there is one."""

    def layers(text, **options):
        gemms = read(text, m=16, **options)
        return [(gemm.n, gemm.k, gemm.count, *filter(None, [gemm.epilogue])) for gemm in gemms]

    return layers


@pytest.mark.parametrize(("stored", "tuned"), [("float32", "bfloat16"), ("float16", "float16")])
def test_dtype_casts_only_a_float32_checkpoint(read, stored, tuned):
    assert {gemm.dtype for gemm in read(config(torch_dtype=stored), m=1, dtype="bfloat16")} == {tuned}


def test_llama(read, layers):
    assert (
        layers(config()) == ATTENTION + FEED_FORWARD + HEAD
        and read.said("merged only as in transformers") == 1
    )
    assert {(gemm.dtype, gemm.a_layout, gemm.b_layout) for gemm in read(config(), m=1)} == {
        ("bfloat16", "mk", "nk")
    }
    assert layers(config(), fused=True) == [
        (768, 512, 3),
        (512, 512, 3),
        (2816, 512, 3),
        (512, 1408, 3),
        *HEAD,
    ]


def test_a_missing_size_is_the_models_default(read, layers):
    assert [count for _, _, count in layers(config(without=["num_hidden_layers"]))] == [64, 64, 64, 32, 1]
    assert read.said("there is no num_hidden_layers, so the model's default of 32") == 1


def test_tensor_parallelism_copies_key_heads_and_pads_the_vocabulary(read, layers):
    expected = [(128, 512, 3), (64, 512, 6), (512, 128, 3), (352, 512, 6), (512, 352, 3), (2001, 512, 1)]
    assert layers(config(vocab_size=8001), tensor_parallel=4) == expected and read.said("rounded up") == 1


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"head_dim": 96}, [(768, 512, 3), (192, 512, 6), (512, 768, 3)]),
        ({"head_dim": None, "num_key_value_heads": None}, [(512, 512, 12)]),
        ({"model_type": "ministral"}, ATTENTION),
        ({"model_type": "qwen3_vl_text", "head_dim": 64}, ATTENTION + FEED_FORWARD + HEAD),
        ({"model_type": "mistral", "architectures": ["OwnForCausalLM"]}, ATTENTION + FEED_FORWARD + HEAD),
        ({"model_type": "qwen3"}, [(1024, 512, 3), (256, 512, 6), (512, 1024, 3)]),
        ({"model_type": "qwen2"}, [(512, 512, 3, "bias"), (128, 512, 6, "bias"), (512, 512, 3)]),
        ({"attention_bias": True}, [(512, 512, 6, "bias"), (128, 512, 6, "bias"), *FEED_FORWARD]),
        ({"mlp_bias": True}, [*ATTENTION, (1408, 512, 6, "bias"), (512, 1408, 3, "bias")]),
        ({"model_type": "mistral", "attention_bias": True}, ATTENTION),
        ({"model_type": "qwen2_vl_text", "head_dim": 96}, [(512, 512, 3, "bias"), (128, 512, 6, "bias")]),
        ({"model_type": "phi3", "pad_token_id": 0}, [(768, 512, 3), (512, 512, 3), (2816, 512, 3)]),
        ({"model_type": "bert"}, [(512, 512, 12, "bias"), (1408, 512, 3, "bias"), (512, 1408, 3, "bias")]),
    ],
)
def test_what_differs_between_models(layers, changes, start):
    assert layers(config(**changes))[: len(start)] == start


def test_gpt2_stores_its_weights_the_other_way(read):
    text = (
        '{"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": null, "vocab_size": 99}'
    )
    assert [(gemm.n, gemm.k, gemm.b_layout, gemm.epilogue) for gemm in read(text, m=1)] == [
        *((n, k, "kn", "bias") for n, k in [(192, 64), (64, 64), (256, 64), (64, 256)]),
        (99, 64, "nk", ""),
    ]
    assert read.said("no dtype is given") == 1


def test_merged_layers_are_split_by_heads_and_may_be_taken_apart(layers):
    phi3 = config(model_type="phi3", pad_token_id=0)
    assert layers(phi3, fused=False) == ATTENTION + FEED_FORWARD + HEAD
    assert layers(phi3, tensor_parallel=4) == layers(config(), tensor_parallel=4, fused=True)


TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def nested(model_type, **more):
    inner = json.loads(config(without=["torch_dtype"]))
    vision = {"model_type": "clip_vision_model", **TOWER}
    outer = {"model_type": model_type, "dtype": "bfloat16", "text_config": inner, "vision_config": vision}
    return json.dumps(outer | more)


def test_a_tower_is_read_beside_the_text_model_in_the_outer_type(read, layers):
    tower = [(64, 64, 8), (96, 64, 2), (64, 96, 2), (512, 64, 1), (512, 512, 1)]
    assert layers(nested("llava")) == [*((*each, "bias") for each in tower), *ATTENTION, *FEED_FORWARD, *HEAD]
    assert {gemm.dtype for gemm in read(nested("llava"), m=1)} == {"bfloat16"}


def test_a_tower_that_the_gpus_cannot_share_does_not_stop_the_rest(read, layers):
    assert layers(nested("llava"), tensor_parallel=4)[-6:] == layers(config(), tensor_parallel=4)
    layers(nested("llava"), tensor_parallel=4)
    assert read.said("does not divide 2 heads") == read.said("how GPUs share them is not known") == 1


def test_the_text_model_of_an_unknown_type_is_read(read, layers):
    assert layers(nested("own")) == ATTENTION + FEED_FORWARD + HEAD
    assert read.said("unsupported, and left out: all but the text model") == 1


def test_the_text_model_is_read_where_a_tower_cannot_be_built(read, layers):
    text = nested("llava", vision_config={"model_type": "clip_vision_model", "hidden_act": "own"})
    assert layers(text) == ATTENTION + FEED_FORWARD + HEAD
    assert read.said("all but the text model, because transformers cannot build this 'llava'") == 1


def test_a_tasks_head_is_left_out_whatever_it_is_called(read, layers):
    text = config(model_type="modernbert", architectures=["ModernBertForMaskedLM"], pad_token_id=0)
    assert layers(text) == [(1536, 512, 3), (512, 512, 3), (2816, 512, 3), (512, 1408, 3)]
    assert read.said("left out decoder, head.dense") == 1


def test_experts_and_their_router(layers):
    mixtral = config(model_type="mixtral", num_local_experts=8)
    assert layers(mixtral) == [*ATTENTION, (8, 512, 3), (2816, 512, 3, "swiglu"), *HEAD]
    assert layers(mixtral, tensor_parallel=2)[3:5] == [(8, 512, 3), (1408, 512, 3, "swiglu")]


def test_experts_that_are_not_routed_in_one_call_are_dense_layers(read):
    gemms = read(config(model_type="llama4_text", num_local_experts=4), m=1)
    experts = [(gemm.n, gemm.k, gemm.count, gemm.experts) for gemm in gemms if gemm.b_layout == "kn"]
    assert experts == [(2816, 512, 12, None), (512, 1408, 12, None)]
    assert read.said("each expert counts as a layer") == 1


def test_stacked_experts_are_read_unless_their_layout_is_open(read, layers):
    experts = [(2816, 512, 24), (512, 1408, 24)]
    assert set(experts) < set(layers(config(model_type="aria_text", moe_num_experts=8)))
    square = read(config(model_type="aria_text", moe_num_experts=8, intermediate_size=512), m=1)
    assert [(each.n, each.k, each.count) for each in square if each.b_layout == "kn"] == [
        (1024, 512, 24),
        (512, 512, 24),
    ]
    layers(config(model_type="inkling_text", moe_intermediate_size=256))
    assert not read.said("unsupported")
    layers(config(model_type="inkling_text", moe_intermediate_size=512))
    assert read.said("unsupported, and left out: shared_experts.gate_proj") == 1


def test_latent_attention_is_read_and_a_float32_router_is_named(read, layers):
    ranks = {"q_lora_rank": 96, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24}
    text = config(model_type="deepseek_v3", first_k_dense_replace=1, v_head_dim=48, **ranks)
    latent = [(96, 512, 3), (160, 96, 3), (48, 512, 3), (288, 32, 3), (512, 192, 3)]
    assert layers(text, tensor_parallel=2)[:5] == latent and read.said("mlp.gate") == 1


@pytest.mark.parametrize(
    "model_type",
    ["bloom", "falcon", "jamba", "mamba2", "opt", "qwen3_next", "qwen3_5_text", "t5"],
)
def test_the_rows_hold_every_matrix_but_the_embeddings(read, model_type):
    """The models have their default sizes."""
    auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(model_type))
    own = sum(
        each.numel()
        for module in model.modules()
        for name, each in module.named_parameters(recurse=False)
        if each.dim() > 1 and name != "A_log" and not isinstance(module, torch.nn.Embedding | torch.nn.Conv1d)
    )
    gemms = read(json.dumps({"model_type": model_type}), m=1)
    assert sum(each.flops // (2 * each.pairs) * (each.experts or 1) * each.count for each in gemms) == own


@pytest.mark.parametrize(
    ("changes", "expected", "named"),
    [
        ({}, ATTENTION + FEED_FORWARD + HEAD, "left out embed_tokens (24.6% of the weights)"),
        ({"architectures": ["LlamaForSequenceClassification"]}, ATTENTION + FEED_FORWARD, "left out score"),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            HEAD,
            "(50.8% of the weights): their quant_method",
        ),
    ],
)
def test_what_is_left_out_is_named_with_its_share(read, layers, changes, expected, named):
    assert layers(config(**changes)) == expected and read.said(named) == 1


def test_a_layer_that_stays_in_float32_is_left_out(read, layers, monkeypatch):
    routed = config(model_type="hunyuan_v1_moe", num_experts=24, head_dim=64)
    assert (24, 512, 3) not in layers(routed) and read.said("gate.wg") == 1
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["lm_head"])
    assert layers(config()) == ATTENTION + FEED_FORWARD and read.said("lm_head") == 1


def test_the_unlisted_share_is_of_the_linear_weights(read):
    read(config(architectures=["LlamaForSequenceClassification"]), m=1)
    assert read.listed.unlisted_share == 0
    read(config(quantization_config={"quant_method": "hqq"}), m=1)
    layers, head = (sum(n * k * count for n, k, count in each) for each in (ATTENTION + FEED_FORWARD, HEAD))
    assert read.listed.unlisted_share == layers / (layers + head)


def test_an_unknown_kind_of_rotary_embedding_changes_no_layer(layers):
    assert layers(config(rope_scaling={"rope_type": "own", "factor": 4})) == ATTENTION + FEED_FORWARD + HEAD
    assert transformers.models.llama.modeling_llama.LlamaRotaryEmbedding is not torch.nn.Identity


def test_a_causal_class_is_built_as_a_decoder(layers):
    causal = {"model_type": "reformer", "architectures": ["ReformerModelWithLMHead"]}
    assert layers(json.dumps(causal)) == layers(json.dumps(causal | {"is_decoder": True}))


def test_no_code_that_a_configuration_names_is_run(read, layers, tmp_path):
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, "_name_or_path": "."}
    assert layers(config(**code, attn_implementation="own/kernel")) == ATTENTION + FEED_FORWARD + HEAD
    assert read.said("auto_map") == 1
    assert "does not know the model_type 'own'" in read.error(config(**code, model_type="own"), m=1)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (config(), {"m": None}, "log:1: a model gives only N and K"),
        (config(), {"tensor_parallel": 3}, "log:2: --tensor-parallel 3 does not divide 8 heads"),
        (config(model_type="own"), {}, f"log:2: transformers {transformers.__version__} does not know"),
        (config(without=["model_type"]), {}, "log:1: there is no model_type"),
        (config(hidden_size=512.5), {}, "log:3: transformers cannot build this 'llama' model"),
        (config(intermediate_size=[1, 2]), {}, "log:4: transformers cannot build"),
        (config(num_attention_heads=0), {}, "log:6: num_attention_heads must be at least 1"),
        (config(num_attention_heads=6), {}, "log:2: transformers cannot build"),
        (config(num_key_value_heads=3), {}, "log:7: num_key_value_heads of 3 does not divide"),
        (config(num_hidden_layers=10**9), {}, "log:5: num_hidden_layers is 1,000,000,000, and the limit"),
        (config(num_hidden_layers=-1), {}, "log:5: num_hidden_layers cannot be -1"),
        (config(num_labels=10**9), {}, "log:10: num_labels is 1,000,000,000, and the limit"),
        (config(model_type="switch_transformers", num_experts=10**9), {}, "log:10: num_experts is"),
        (config(model_type="swin", depths=[2, 10**9]), {}, "log:10: depths is"),
        (config(model_type="gpt_neo", attention_types=[[["local"], 10**9]]), {}, "log:10: attention_types"),
        (config(torch_dtype="auto"), {}, "log:9: unknown torch_dtype"),
        (config(mlp_bias="false"), {}, "log:10: transformers cannot build"),
    ],
    ids=lambda value: value[:30] if str(value).startswith("log") else "",
)
def test_a_bad_configuration_is_named(read, text, options, message):
    assert read.error(text, **({"m": 1} | options)).startswith(message)


def test_any_other_key_that_multiplies_modules_meets_their_limit(read, monkeypatch):
    monkeypatch.setattr(import_module("tuner.shapes.formats.huggingface.building"), "MAX_MODULES", 100)
    assert "more than 100 modules" in read.error(config(model_type="albert", num_hidden_groups=10**9), m=1)
    assert torch.nn.Sequential(torch.nn.ReLU())  # the limit has ended


def test_an_overflow_is_told_without_a_stack(read):
    message = read.error(config(vocab_size=10**30), m=1)
    assert "Overflow" in message and "frame #" not in message


def test_without_transformers_the_error_says_what_to_install(read, monkeypatch):
    package = "tuner.shapes.formats.huggingface"
    monkeypatch.delattr(sys.modules[package], "building", raising=False)
    monkeypatch.delitem(sys.modules, f"{package}.building", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingPackageError, match=r"pip install .*transformers>="):
        read(config(), m=1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files that were asked of a Hub with one model, which is also in the folder `model`."""
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text(config())
    asked = []

    def download(name, file):
        asked.append(f"{name}/{file}")
        if name != "owner/Model-1.5B":
            raise OSError("404")
        return f"model/{file}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.file_exists", lambda _, file: Path("model", file).exists())
    return asked


def sizes_of(source):
    gemms = read_shapes([source], {}, print, options=Options(m=[range(1, 2)]))
    return [(gemm.n, gemm.k, gemm.count) for gemm in gemms]


def test_a_folder_or_a_hub_name_stands_for_its_configuration(hub, capsys):
    assert sizes_of("model") == sizes_of("owner/Model-1.5B") == ATTENTION + FEED_FORWARD + HEAD
    assert hub == ["owner/Model-1.5B/config.json"]
    with pytest.raises(InputError, match=r"'owner/other' is not a file, and the Hub gave no config.json"):
        sizes_of("owner/other")
    assert capsys.readouterr().out.count("is looked up on the Hugging Face Hub") == len(hub)


@pytest.mark.parametrize("source", ["model", "model/config.json", "owner/Model-1.5B"])
def test_quantisation_that_only_another_file_states_is_named(hub, capsys, source):
    def is_named():
        assert sizes_of(source)
        return "hf_quant_config.json is not read" in capsys.readouterr().out

    assert not is_named()
    Path("model/hf_quant_config.json").write_text("{}")
    assert is_named()
    Path("model/config.json").write_text(config(quantization_config={"quant_method": "gptq", "bits": 4}))
    assert not is_named()


@pytest.mark.parametrize("path", ["lists/shapes.csv", "lists/a.ndjson", "model/shapes", "./shapes", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(InputError, match="not a size, a built-in list or an existing file"):
        sizes_of(path)
    assert not hub


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        *((each, "transformers") for each in ("model", "--m 1 model/config.json", "--json owner/Model-1.5B")),
        *((each, "") for each in ("llm", "lists/a.ndjson", "1x2x3 --db out/tuned", "model/shapes")),
    ],
)
def test_the_scripts_install_transformers_only_for_a_model(hub, arguments, extra):
    script = Path(__file__).parents[3] / "scripts/venv.sh"
    command = ["bash", "-euc", f'source "$0"; extra_for_models {arguments}', script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == extra


def test_a_label_named_m_does_not_make_a_table_of_it(layers):
    assert layers(config(id2label={"0": "M"}, label2id={"M": 0})) == layers(config())


def compressed(weights, inputs):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


FLOAT8 = {"type": "float", "num_bits": 8}
E4M3 = "--dtype float8_e4m3fn --b-layout nk --out-dtype bfloat16 --epilogue"
PLAIN = "--dtype bfloat16 --b-layout nk"
BY_TOKEN = "--dtype bfloat16 --b-dtype float8_e4m3fn --b-layout nk --epilogue col_scale --quantise-a"
BY_BLOCK = "--dtype bfloat16 --b-dtype float8_e4m3fn --b-layout nk --block-scales --quantise-a"
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}


def kinds(gemms):
    return [gemm.arguments.partition(" ")[2] for gemm in gemms]


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, BY_TOKEN),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, BY_BLOCK),
        (compressed(FLOAT8 | BLOCKS, FLOAT8 | {"strategy": "group", "group_size": 128}), BY_BLOCK),
        ({"quant_method": "mxfp4"}, "--dtype bfloat16 --b-dtype float4_e2m1fn --group-size 32 --b-layout nk"),
        (
            compressed({"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token"}),
            "--dtype int8 --b-layout nk --out-dtype bfloat16 --epilogue row_scale+col_scale",
        ),
        ({"quant_method": "fp8", "ignored_layers": ["lm_head"]}, BY_TOKEN),
        ({"quant_method": "fbgemm_fp8"}, f"{E4M3} row_scale+col_scale"),
        (compressed(FLOAT8 | {"strategy": "channel"}, FLOAT8 | {"strategy": "token"}), BY_TOKEN),
        (
            compressed({"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}, None),
            "--dtype bfloat16 --b-dtype int4 --group-size 64 --b-layout nk",
        ),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
            "--dtype bfloat16 --b-dtype uint4 --group-size 128 --b-layout nk --zero-points",
        ),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": True},
            "--dtype bfloat16 --b-dtype int8 --b-layout nk",
        ),
    ],
)
def test_quantised_layers_have_their_types_and_scales_and_the_head_has_not(read, settings, kind):
    assert kinds(read(config(quantization_config=settings), m=16)) == [kind] * 4 + [PLAIN]
    assert not read.said("unsupported")


def test_a_bias_follows_the_scales(read):
    text = config(attention_bias=True, quantization_config={"quant_method": "fbgemm_fp8"})
    assert read(text, m=16)[0].epilogue == "row_scale+col_scale+bias"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "their weight_block_size is [64, 64]"),
        (compressed(FLOAT8 | BLOCKS, FLOAT8 | {"strategy": "token"}), "their group_size is missing"),
        (compressed(FLOAT8 | {"strategy": "channel"}, None), "their input_activations is missing"),
        ({"quant_method": "fp8", "ignored_layers": ["layers.*.ffn"]}, "'layers.*.ffn' says"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "their bits is 3"),
    ],
)
def test_quantised_layers_that_no_kernel_runs_are_listed(read, layers, settings, cause):
    assert layers(config(quantization_config=settings)) == HEAD
    assert read.said("log:10: unsupported") == read.said(cause) == 1


def test_a_part_that_quantisation_spares_keeps_the_models_type(read):
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": spared}
    gemms = read(config(quantization_config=settings), m=16)
    assert kinds(gemms) == [PLAIN] * 2 + [BY_TOKEN] * 2 + [PLAIN]


@pytest.mark.parametrize("name", ["model.layers.1.mlp", "re:.*[.]1[.]mlp.*", "layers.1.mlp.*"])
def test_single_layers_may_be_spared(read, name):
    settings = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": [name, "model.layers.0.mlp.gate"]}
    gemms = read(config(quantization_config=settings), m=16)
    assert [(gemm.n, gemm.count) for gemm in gemms if gemm.dtype == "bfloat16"] == [
        (1408, 2),
        (512, 1),
        (8000, 1),
    ]


def test_a_tower_is_listed_only_if_quantisation_spares_it(read, layers):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    assert layers(nested("llava", quantization_config=awq)) == ATTENTION + FEED_FORWARD + HEAD
    assert read.said("does not say whether they are quantised") == 1
    awq["modules_to_not_convert"] = ["vision_tower", "multi_modal_projector"]
    assert layers(nested("llava", quantization_config=awq)) == layers(nested("llava"))
