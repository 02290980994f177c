"""A real vLLM with the plugin off and on, and a small Qwen3 with seeded weights on disk."""

import copy
import json
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from scripts.benchmarks.vllm_engine import Engine, generated, kernels, our_kernels
from tuner.shapes import read_shapes

pytestmark = pytest.mark.gpu

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LAYERS, VOCABULARY, MOST_TOKENS, NEW_TOKENS, FORCED = 2, 250, 64, 6, 7
PROMPTS = [range(10, 30), range(100, 109), range(200, 213)]  # three, so that a graph has a padded row
OPTIONS = {
    "max_model_len": MOST_TOKENS,
    "max_num_seqs": 4,
    "max_num_batched_tokens": MOST_TOKENS,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 1 << 26,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16]},
}


class Run(NamedTuple):
    logprobs: torch.Tensor
    our_launches: int
    misses: list | None
    norm_launches: int


def logprobs(llm, **options):
    """Of the whole vocabulary at each step. Every engine is made to pick the same tokens."""
    results = generated(llm, PROMPTS, NEW_TOKENS, logprobs=VOCABULARY, allowed_token_ids=[FORCED], **options)
    return [
        [step[token].logprob for token in range(VOCABULARY)] for each in results for step in each.logprobs
    ]


@torch.no_grad()
def in_float32(model):
    wide = copy.deepcopy(model).float()
    sequences = (torch.tensor([[*prompt, *[FORCED] * (NEW_TOKENS - 1)]]) for prompt in PROMPTS)
    return torch.cat([wide(each).logits[0, -NEW_TOKENS:].log_softmax(-1) for each in sequences])


def our_launches(engine, db):
    launches, _ = engine.run(kernels, PROMPTS, NEW_TOKENS)
    return sum(launches[name] for name in our_kernels(db))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def model(folder):
    torch.manual_seed(0)
    # vLLM cannot warm up LoRA on a tied head that is wider than its vocabulary.
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        **sizes, num_hidden_layers=LAYERS, vocab_size=VOCABULARY, tie_word_embeddings=True
    )
    model = transformers.Qwen3ForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    for weight in model.parameters():  # and not the rotary frequencies
        weight.data = weight.data.bfloat16()
    model.config.dtype = torch.bfloat16
    model.save_pretrained(folder / "model")
    return model


@pytest.fixture(scope="module")
def workloads(model, folder):
    command = [
        sys.executable,
        "-m",
        "tuner",
        "shapes",
        folder / "model/config.json",
        "--for",
        "vllm",
        "--m",
        "1",
    ]
    (listed := folder / "shapes.csv").write_bytes(subprocess.check_output(command))
    return [replace(each, m=MOST_TOKENS, count=1) for each in read_shapes([str(listed)], {}, pytest.fail)]


@pytest.fixture(scope="module")
def store(folder, gpu, jobs):
    from tests.gpu.test_pytorch import stored

    return lambda name, gemms: stored(folder / name, gemms, gpu, jobs, first_m=1)


@pytest.fixture(scope="module")
def db(store, workloads):
    return store("fused.db", workloads)


@pytest.fixture(scope="module")
def run(folder, db):
    """Starts an engine. All of them share one compile cache."""

    def run(is_on, **options):
        with Engine(folder / "model", db if is_on else None, folder, **OPTIONS, **options) as engine:
            found, launches = torch.tensor(engine.run(logprobs)), our_launches(engine, db)
            norms = engine.run(kernels, PROMPTS, NEW_TOKENS)[0]["rms_norm_kernel"]
        return Run(found, launches, engine.misses() if is_on else None, norms)

    return run


@pytest.fixture(scope="module")
def off(run):
    return run(False)


@pytest.fixture(scope="module")
def on(run, off):
    return run(True)


@pytest.fixture(scope="module")
def tolerance(off, model):
    """Twice vLLM's own error against float32."""
    exact = in_float32(model)
    error = (off.logprobs - exact).norm()
    assert 0 < error < 0.05 * (exact - exact.mean()).norm()
    return 2 * error


def test_the_log_probabilities_are_within_twice_vllm_s_error(off, on, model, tolerance):
    assert (on.logprobs - in_float32(model)).norm() <= tolerance
    assert (on.logprobs - off.logprobs).norm() <= tolerance


def test_the_workloads_of_the_config_leave_no_miss(on):
    assert on.misses == []


def test_only_the_first_norm_of_a_step_is_a_kernel_of_ours(on, gpu):
    if not gpu.has("wgmma"):
        pytest.skip("needs Hopper")
    assert NEW_TOKENS <= on.norm_launches < 2 * NEW_TOKENS


def test_off_on_off_with_one_cache_runs_our_kernels_only_in_the_middle(off, on, run):
    assert (off.our_launches, run(False).our_launches) == (0, 0)
    assert on.our_launches >= NEW_TOKENS * (4 * LAYERS + 1)


def test_an_engine_in_its_own_process_is_served_from_the_cache(on, run, model, tolerance):
    served = run(True, own_process=True)
    assert served.our_launches >= NEW_TOKENS * (4 * LAYERS + 1) and served.misses == []
    assert (served.logprobs - in_float32(model)).norm() <= tolerance


def test_nan_stays_in_its_rows(workloads, db):
    import tuner.torch

    applied = tuner.torch.use(db)
    for gemm in (each for each in workloads if not each.splits_norm):
        a, b, residual, scale = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16)
            for shape in ((16, gemm.k), (gemm.n, gemm.k), (16, gemm.n), (gemm.k,))
        )
        extras = [residual if each.name == "residual" else scale for each in gemm.extras]
        arguments = a, b.T, extras, [1e-6] * len(gemm.numbers), gemm.any_m.key, ""
        torch.cuda.synchronize()
        clean = torch.ops.tuner.matmul(*arguments)
        a[11:] = residual[11:] = torch.nan
        assert torch.equal(torch.ops.tuner.matmul(*arguments)[:11], clean[:11])
    assert {reason for _, reason in applied.calls()} == {None}


def sleep_and_reload(llm):
    """The deeper sleep discards the weights."""
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")


def test_sleeping_and_reloading_keep_the_results(folder, db, model, tolerance):
    with Engine(folder / "model", db, folder, **OPTIONS, enable_sleep_mode=True) as engine:
        engine.run(sleep_and_reload)
        assert (torch.tensor(engine.run(logprobs)) - in_float32(model)).norm() <= tolerance
        assert our_launches(engine, db) >= NEW_TOKENS * (4 * LAYERS + 1)


def with_adapter(llm, path):
    from vllm.lora.request import LoRARequest

    return logprobs(llm, lora_request=LoRARequest("adapter", 1, str(path)))


def saved_adapter(model, path, targets=("v_proj", "up_proj", "down_proj"), rank=8):
    """Returns the model with the adapter added to its weights."""
    from safetensors.torch import save_file

    merged, tensors = copy.deepcopy(model).float(), {}
    for name, layer in merged.named_modules():
        if name.endswith(targets):
            shapes = (rank, layer.in_features), (layer.out_features, rank)
            a, b = ((torch.randn(shape) * 0.07).bfloat16() for shape in shapes)
            tensors |= {
                f"base_model.model.{name}.lora_{key}.weight": each for key, each in (("A", a), ("B", b))
            }
            layer.weight.data += b.float() @ a.float()
    path.mkdir()
    save_file(tensors, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(
        json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets})
    )
    return merged


def test_an_adapter_applies_on_top_of_our_kernels(folder, store, workloads, model, tolerance):
    exact = in_float32(saved_adapter(model, folder / "adapter"))
    assert (exact - in_float32(model)).norm() > 5 * tolerance
    db = store("plain.db", list({replace(each, a_prologue="", epilogue="") for each in workloads}))
    with Engine(folder / "model", db, folder, **OPTIONS, enable_lora=True) as engine:
        assert (torch.tensor(engine.run(with_adapter, folder / "adapter")) - exact).norm() <= tolerance
        assert our_launches(engine, db) >= NEW_TOKENS * (4 * LAYERS + 1)
