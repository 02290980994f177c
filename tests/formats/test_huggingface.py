import json

import pytest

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


def test_llama(read, layers):
    assert layers(config()) == ATTENTION + FEED_FORWARD + HEAD and read.said("are separate") == 1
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


def test_without_a_depth_one_layer_is_counted(read, layers):
    assert [count for _, _, count in layers(config(without=["num_hidden_layers"]))] == [2, 2, 2, 1, 1]
    assert read.said("those of one layer") == 1


def test_tensor_parallelism_copies_key_heads_and_pads_the_vocabulary(read, layers):
    expected = [(128, 512, 3), (64, 512, 6), (512, 128, 3), (352, 512, 6), (512, 352, 3), (2001, 512, 1)]
    assert layers(config(vocab_size=8001), tensor_parallel=4) == expected and read.said("rounded up") == 1


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"head_dim": 96}, [(768, 512, 3), (192, 512, 6), (512, 768, 3)]),
        ({"head_dim": None, "num_key_value_heads": None}, [(512, 512, 12)]),
        ({"model_type": "qwen3"}, [(1024, 512, 3), (256, 512, 6), (512, 1024, 3)]),
        ({"model_type": "qwen2"}, [(512, 512, 3, "bias"), (128, 512, 6, "bias"), (512, 512, 3)]),
        ({"attention_bias": True}, [(512, 512, 6, "bias"), (128, 512, 6, "bias"), *FEED_FORWARD]),
        ({"mlp_bias": True}, [*ATTENTION, (1408, 512, 6, "bias"), (512, 1408, 3, "bias")]),
        ({"model_type": "mistral", "attention_bias": True}, ATTENTION),
        ({"model_type": "qwen2_vl", "head_dim": 96}, [(512, 512, 3, "bias"), (128, 512, 6, "bias")]),
        ({"model_type": "phi3"}, [(768, 512, 3), (512, 512, 3), (2816, 512, 3)]),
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


def test_a_nested_text_model_takes_the_outer_type(read, layers):
    inner = json.loads(config(without=["torch_dtype"]))
    text = json.dumps({"model_type": "llava", "dtype": "bfloat16", "text_config": inner, "vision_config": {}})
    assert layers(text) == ATTENTION + FEED_FORWARD + HEAD
    assert read.said("unsupported, and left out: the layers of 'vision_config'") == 1
    assert read(text, m=1)[0].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "expected", "named"),
    [
        (
            {"model_type": "mixtral", "num_local_experts": 8},
            ATTENTION + HEAD,
            ["log:10: unsupported", "experts"],
        ),
        ({"num_experts": 8}, ATTENTION + HEAD, ["experts"]),
        (
            {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
            [*ATTENTION, (1408, 512, 2), (512, 1408, 1), *HEAD],
            ["experts"],
        ),
        (
            {"model_type": "deepseek_v3", "first_k_dense_replace": 1},
            [(1408, 512, 2), (512, 1408, 1), *HEAD],
            ["experts", "latent attention"],
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, ATTENTION + FEED_FORWARD, ["head depends"]),
        ({"quantization_config": {"bits": 4}}, ATTENTION + FEED_FORWARD + HEAD, ["quantization_config"]),
        ({"auto_map": {"AutoModel": "own.Model"}}, ATTENTION + FEED_FORWARD + HEAD, ["auto_map"]),
    ],
)
def test_what_is_not_understood_is_named(read, layers, changes, expected, named):
    assert layers(config(**changes)) == expected
    assert [read.said(words) for words in named] == [1] * len(named)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (config(), {"m": None}, "log:1: a model gives only N and K"),
        (config(), {"tensor_parallel": 3}, "log:6: --tensor-parallel 3 does not divide num_attention_heads"),
        (config(model_type="mamba"), {}, "log:2: the layers of 'mamba' are not known"),
        (config(without=["model_type"]), {}, "log:1: there is no model_type"),
        (config(without=["vocab_size"]), {}, "log:1: the configuration has no vocab_size"),
        (config(hidden_size=512.5), {}, "log:3: hidden_size must be a whole number"),
        (config(intermediate_size=[1, 2]), {}, "log:4: intermediate_size must be a whole number"),
        (config(num_attention_heads=0), {}, "log:6: num_attention_heads must be a whole number"),
        (config(num_attention_heads=6), {}, "log:6: 6 heads do not divide"),
        (config(num_key_value_heads=3), {}, "log:7: num_key_value_heads of 3 does not divide"),
        (config(torch_dtype="auto"), {}, "log:9: unknown torch_dtype"),
        (config(mlp_bias="false"), {}, "log:10: mlp_bias must be true or false"),
    ],
    ids=lambda value: value[:30] if str(value).startswith("log") else "",
)
def test_a_bad_configuration_is_named(read, text, options, message):
    assert read.error(text, **({"m": 1} | options)).startswith(message)


def test_a_label_named_m_does_not_make_a_table_of_it(layers):
    assert layers(config(id2label={"0": "M"}, label2id={"M": 0})) == layers(config())
