"""The cases of `scripts/bench models`, and their targets. It needs no PyTorch, so the tables read it."""

from typing import Any, NamedTuple

GRAPH, COMPILED, EAGER = MODES = "graph", "compiled", "eager"
# `max-autotune`, without PyTorch's own capture of graphs, and with dependent launch for its kernels.
AUTOTUNED = {"max_autotune": True, "coordinate_descent_tuning": True, "triton.enable_pdl": True}


class Case(NamedTuple):
    """One step of one model."""

    title: str
    builder: str  # a function of networks.py
    arguments: tuple[Any, ...] = ()
    target: float = 1.0  # under CUDA graphs. Without them it is always 1
    is_heavy: bool = False  # whether it may meet the power limit, and so needs long turns
    modes: tuple[str, ...] = MODES
    baseline_options: dict[str, Any] | None = None  # of `torch.compile`


class Sizes(NamedTuple):
    """The sizes of a decoder layer."""

    hidden: int
    heads: int
    kv_heads: int
    head: int
    feed_forward: int


QWEN3_0_6B = Sizes(1024, 16, 8, 128, 3072)
QWEN3_1_7B = Sizes(2048, 16, 8, 128, 6144)
QWEN3_8B = Sizes(4096, 32, 8, 128, 12288)
LLAMA3_8B = Sizes(4096, 32, 8, 128, 14336)
TRAINED = "trained"
# A whole model's sizes, its number of layers, and whether its head shares the embedding's weight.
DECODERS = {"qwen3-1.7b": (QWEN3_1_7B, 28, True), "qwen3-8b": (QWEN3_8B, 36, False)}

CASES = {
    "layers-0.6b": Case("Layers of Qwen3-0.6B's sizes", "layers", (QWEN3_0_6B,), 1.55),
    "layers-1.7b": Case("Layers of Qwen3-1.7B's sizes", "layers", (QWEN3_1_7B,), 1.30),
    "layers-8b": Case("Layers of Llama-3-8B's sizes", "layers", (LLAMA3_8B,), 1.15),
    "qwen3-1": Case("Qwen3-1.7B, decode at batch 1", "decoding", (1,), 1.25),
    "qwen3-16": Case("Qwen3-1.7B, decode at batch 16", "decoding", (16,), 1.25),
    "qwen3-prompt": Case("Qwen3-1.7B, a prompt of 2,048", "prompt", is_heavy=True),
    "bert": Case("BERT-base, 8 × 128", "bert", target=1.15, is_heavy=True),
    "deep-k": Case("`deep-k` with bias and ReLU", "deep_k", target=1.5),
    "vit": Case("ViT-B/16, 8 images", "vit", is_heavy=True),
    "t5": Case("T5-small, 8 × 128", "t5", is_heavy=True),
    TRAINED: Case("Real weights, 8 × 8 tokens of text", "trained", modes=(GRAPH, EAGER)),
}
CASES |= {
    f"autotuned-{name}": CASES[name]._replace(target=1.0, modes=(GRAPH,), baseline_options=AUTOTUNED)
    for name in ("layers-0.6b", "layers-1.7b", "layers-8b", "bert")
}
