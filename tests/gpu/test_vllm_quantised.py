"""A real vLLM with the plugin off and on, and small quantised checkpoints of Qwen3."""

from importlib.util import find_spec

import pytest

from tests.gpu import test_vllm as plain
from tests.gpu.vllm_pair import listed, off_and_on
from tests.support import checkpoints

pytestmark = pytest.mark.gpu

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)
torch = plain.torch
SCHEMES = ["fp8-block", "fp8", "awq", "gptq", "gptq-act-order", "int4-zeros", "int8", "float8-channel"]


def test_our_test_checkpoints_are_packed_as_vllm_packs_them():
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, pack_cols, pack_rows

    q = torch.randint(16, (64, 32), dtype=torch.int32)
    assert torch.equal(checkpoints.awq_words(q), awq_pack(q, 4, 64, 32))
    for bits in (4, 8):
        assert torch.equal(checkpoints.words(q.T, bits).T, pack_rows(q, bits, 64, 32))
        assert torch.equal(checkpoints.words(q, bits), pack_cols(q, bits, 64, 32))


@pytest.mark.parametrize("name", SCHEMES)
def test_the_logits_are_right_and_every_layer_is_ours(tmp_path, gpu, jobs, monkeypatch, name):
    if name.startswith("f") and not gpu.has("float8"):
        pytest.skip("needs float8 tensor cores")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")  # or vLLM rounds the weights again
    exact = plain.in_float32(checkpoints.saved_model(model := tmp_path / "model", checkpoints.CONFIGS[name]))
    with off_and_on(model, listed(model), tmp_path, gpu, jobs) as (stock, engine, db):
        error = (torch.tensor(stock.run(plain.logprobs)) - exact).norm()
        assert 0 < error < 0.15 * (exact - exact.mean()).norm()
        assert (torch.tensor(engine.run(plain.logprobs)) - exact).norm() <= 2 * error
        assert plain.our_launches(engine, db) >= plain.NEW_TOKENS * (4 * plain.LAYERS + 1)
        launches, _ = engine.run(plain.kernels, plain.PROMPTS, plain.NEW_TOKENS)
        assert not [each for each in launches if "marlin" in each.lower() or "machete" in each.lower()]
        engine.run(plain.sleep_and_reload)
        assert (torch.tensor(engine.run(plain.logprobs)) - exact).norm() <= 2 * error
    assert engine.misses() == []
