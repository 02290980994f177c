"""The models that `scripts/bench models` times. Each builder makes its model on PyTorch's default device.

A builder returns the model, and a function that draws its arguments in a given floating-point type.
With `tiny`, the sizes suit a CPU.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from scripts.benchmarks.model_cases import DECODERS, Sizes
from tuner.shapes import read_shapes

DECODED_ROWS = 16
CACHED_TOKENS = 128
STACK_BYTES = 400e6  # over six times the L2 of an H200
FEWEST_LAYERS = 4
DEEP_K_COPIES = 4  # whose operands then take 260 MB
# A first token's result is by far the least accurate, so a stable measure of the error needs several.
SENTENCES = (
    "The keeper climbed the stairs each evening, and lit the lamp.",
    "Water boils at a lower temperature on a high mountain.",
    "def mean(values): return sum(values) / len(values)",
    "How many legs do three spiders and two ants have?",
    "In 1492, three small ships sailed west from Spain.",
    "Mix the flour with the butter, and then add two eggs.",
    "Dear Sir, I am writing to ask about my last order.",
    "She opened the door, but nobody was there to meet her.",
)
SENTENCE_TOKENS = 8
TINY = Sizes(128, 2, 1, 64, 192)


def _normal(shape, dtype, rounded_to=torch.bfloat16):
    """Draws numbers that are the same in float32 as in the model's type."""
    return torch.randn(shape, dtype=rounded_to).to(dtype)


def _linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def _with_random_vectors(model):
    """Varies biases and norms' weights, since the zeros and ones of a new model would hide a missing one."""
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


class Norm(nn.Module):
    """RMSNorm, with the roundings that Llama and Qwen have."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, dtype=torch.bfloat16))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Layer(nn.Module):
    """A decoder layer with merged weights. One small kernel mixes Q, K and V in place of attention."""

    def __init__(self, sizes):
        super().__init__()
        hidden, heads, self.kv_heads, self.head, feed_forward = sizes
        self.widths = [count * self.head for count in (heads, self.kv_heads, self.kv_heads)]
        self.attention_norm, self.feed_forward_norm = Norm(hidden), Norm(hidden)
        self.qkv, self.output = _linear(hidden, sum(self.widths)), _linear(self.widths[0], hidden)
        self.gate_up, self.down = _linear(hidden, 2 * feed_forward), _linear(feed_forward, hidden)

    def attend(self, qkv):
        q, k, v = (
            part.unflatten(-1, (self.kv_heads, -1, self.head)) for part in qkv.split(self.widths, dim=-1)
        )
        return torch.addcmul(v, q, k, value=0.25).flatten(1)

    def forward(self, x):
        x = x + self.output(self.attend(self.qkv(self.attention_norm(x))))
        gate, up = self.gate_up(self.feed_forward_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


def layers(sizes, tiny):
    first = Layer(sizes := TINY if tiny else sizes)
    needed = math.ceil(STACK_BYTES / sum(each.nbytes for each in first.parameters()))
    stack = nn.Sequential(first, *(Layer(sizes) for _ in range(1, 2 if tiny else max(needed, FEWEST_LAYERS))))
    return _with_random_vectors(stack), lambda dtype: (_normal((DECODED_ROWS, sizes.hidden), dtype),)


class DeepProducts(nn.ModuleList):
    """Linear layers with ReLU, each on an input of its own."""

    def forward(self, *inputs):
        return [functional.relu(layer(x)) for layer, x in zip(self, inputs, strict=True)]


def deep_k(tiny):
    gemms = read_shapes(["deep-k"], {}, print)
    sizes = [(each.m, each.n, 256) for each in gemms[:2]] if tiny else [(g.m, g.n, g.k) for g in gemms]
    sizes *= 1 if tiny else DEEP_K_COPIES
    model = DeepProducts(nn.Linear(k, n, dtype=torch.float16) for _, n, k in sizes)
    for layer in model:  # the list stores B as [k, n]
        stored = torch.randn(layer.in_features, layer.out_features, dtype=torch.float16)
        layer.weight = nn.Parameter((stored * layer.in_features**-0.5).T)

    def inputs(dtype):
        return tuple(_normal((m, k), dtype, torch.float16) for m, _, k in sizes)

    return _with_random_vectors(model), inputs


class FirstOutput(nn.Module):
    """A model of transformers', called with its arguments in order, which gives only its first output."""

    def __init__(self, model, *names, **constants):
        super().__init__()
        self.model, self.names, self.constants = model, names, constants

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.constants)[0]


class RepeatedStep(FirstOutput):
    """A decode step that steps back in its static cache afterwards, so that it can be run again."""

    def forward(self, tokens, cache):
        logits = super().forward(tokens, cache)
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)
        return logits


def _transformer(kind, model_type, sizes, **options):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return _with_random_vectors(
        getattr(transformers, kind).from_config(config, dtype=torch.bfloat16, **options)
    )


def _tokens(model, batch, length):
    return torch.randint(model.config.vocab_size, (batch, length))


def qwen3(tiny, name="qwen3-1.7b"):
    layer, count, is_tied = DECODERS[name]
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"
    sizes = dict(zip(names, TINY if tiny else layer, strict=True))
    sizes |= {"num_hidden_layers": 1 if tiny else count, "vocab_size": 320 if tiny else 151_936}
    return _transformer("AutoModelForCausalLM", "qwen3", sizes | {"tie_word_embeddings": is_tied})


def decoding(batch, tiny):
    from transformers import StaticCache

    model = qwen3(tiny)

    def inputs(dtype):
        cache = StaticCache(model.config, CACHED_TOKENS)
        shape = batch, model.config.num_key_value_heads, CACHED_TOKENS - 1, model.config.head_dim
        for layer in cache.layers:
            layer.update(_normal(shape, dtype), _normal(shape, dtype))
        return _tokens(model, batch, 1), cache

    return RepeatedStep(model, "input_ids", "past_key_values", use_cache=True), inputs


def prompt(tiny):
    model = qwen3(tiny)
    causal = {"full_attention": None}  # compiled code would otherwise make a mask, and lose flash attention
    step = FirstOutput(model, "input_ids", attention_mask=causal, use_cache=False, logits_to_keep=1)
    return step, lambda _: (_tokens(model, 1, 24 if tiny else 2048),)


_TINY_ENCODER = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
}


def bert(tiny):
    model = _transformer("AutoModel", "bert", _TINY_ENCODER if tiny else {}, add_pooling_layer=False)
    return FirstOutput(model, "input_ids"), lambda _: (_tokens(model, 8, 4 if tiny else 128),)


def vit(tiny):
    sizes = _TINY_ENCODER | {"image_size": 32} if tiny else {}
    model = _transformer("AutoModel", "vit", sizes, add_pooling_layer=False)
    side = model.config.image_size
    return FirstOutput(model, "pixel_values"), lambda dtype: (_normal((8, 3, side, side), dtype),)


def t5(tiny):
    sizes = {"d_model": 64, "d_ff": 128, "num_heads": 1, "num_layers": 1, "vocab_size": 320} if tiny else {}
    model = _transformer("AutoModelForSeq2SeqLM", "t5", sizes)
    step = FirstOutput(model, "input_ids", "decoder_input_ids", use_cache=False)
    return step, lambda _: tuple(_tokens(model, 8, 4 if tiny else 128) for _ in range(2))


def trained(folder):
    """A language model with its real weights, on real text, whose activations have their real outliers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with torch.device("cpu"):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, local_files_only=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    tokens = [tokenizer(each).input_ids[:SENTENCE_TOKENS] for each in SENTENCES]
    step = FirstOutput(model.to(torch.get_default_device()), "input_ids", use_cache=False)
    return step.requires_grad_(False), lambda _: (torch.tensor(tokens),)
