"""Times decoder layers with each RMSNorm as a product's prologue, and split between two products.

    scripts/bench norms qwen3-1.7b --m 1,16,64

It tunes the four products of a layer in both forms, with `constant_b` and every sum stored, as under vLLM.
The layers are those of `scripts/bench models`. Both forms must be as right as PyTorch, and then take turns
under CUDA graphs.
"""

import argparse
import copy
import json
import statistics
import sys
from functools import partial

import tuner
from scripts.benchmarks.model_cases import DECODERS
from tuner.workload.split_norm import halves_of

EPS, TURNS, REPLAYS = 1e-6, 8, 20
NORM = "rms_norm+col_scale(bfloat16)"


def workloads(sizes):
    """Those of QKV, the output projection, the gate with the up, and the down projection."""
    gemm = partial(tuner.Gemm, 1, dtype="bfloat16", b_layout="nk", constant_b=True)
    return [
        gemm((sizes.heads + 2 * sizes.kv_heads) * sizes.head, sizes.hidden, a_prologue=NORM),
        gemm(sizes.hidden, sizes.heads * sizes.head, epilogue="residual"),
        gemm(2 * sizes.feed_forward, sizes.hidden, a_prologue=NORM, epilogue="swiglu"),
        gemm(sizes.hidden, sizes.feed_forward, epilogue="residual"),
    ]


def step(layers, gemms, db, edges, x):
    """The calls that the pass would make. The norms are split at each M between the `edges`."""
    from tuner.integrations.torch.schemas import matmul, pair

    def joined(a, residual, first, norm, second, both):
        split = *(each.key for each in halves_of(*both)), [0], edges
        calls = (
            a,
            first.weight.T,
            [residual],
            [],
            both[0].key,
            second.weight.T,
            [norm.weight],
            [EPS],
            both[1].key,
        )
        return pair(*calls, db, *split)

    qkv, output, gate_up, down = gemms
    mixed = matmul(x, layers[0].qkv.weight.T, [layers[0].attention_norm.weight], [EPS], qkv.key, db)
    for layer, later in zip(layers, [*layers[1:], None], strict=True):
        heads = layer.attend(mixed)
        x, gated = joined(heads, x, layer.output, layer.feed_forward_norm, layer.gate_up, (output, gate_up))
        if later:
            x, mixed = joined(gated, x, layer.down, later.attention_norm, later.qkv, (down, qkv))
    return matmul(gated, layer.down.weight.T, [x], [], down.key, db)


def rows(name, sizes_of_m, options):
    import torch

    from scripts.benchmarks import model_steps, networks
    from tuner.report.rivals.cuda import replay_us

    gemms = workloads(sizes := DECODERS[name][0])
    halves = [*halves_of(gemms[1], gemms[2]), *halves_of(gemms[3], gemms[0])]
    tuner.tune(gemms + halves, options.db, m=sizes_of_m, trials=options.trials)
    used = tuner.torch.use(options.db)
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = networks.layers(sizes, tiny=False)[0]
    exact = copy.deepcopy(layers).float()
    for m in sizes_of_m:
        x = torch.randn(m, sizes.hidden, device="cuda").bfloat16()
        forms = {"prologue": [], "split": [m, m + 1]}
        sides = {
            form: model_steps.Side(partial(step, list(layers), gemms, options.db, edges), [x])
            for form, edges in forms.items()
        }
        theirs, times = model_steps.Side(layers, [x]), {form: [] for form in sides}
        for form, side in sides.items():
            side.capture()
            if not model_steps.accuracy({"torch": theirs, "tuner": side}, [exact(x.float())])["matches"]:
                sys.exit(f"error: the {form} form is wrong at M = {m}")
        if left := [str(gemm) for gemm, reason in used.calls() if reason]:
            sys.exit(f"error: PyTorch ran {left[0]}")
        for _ in range(TURNS):
            for form, side in sides.items():
                times[form] += replay_us([side], model_steps.keep_the_l2, REPLAYS)
        medians = {f"{form}_us": statistics.median(each) / len(layers) for form, each in times.items()}
        yield {"model": name, "m": m, **medians}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=DECODERS)
    parser.add_argument("--m", default="1,16,64", type=lambda text: [int(each) for each in text.split(",")])
    parser.add_argument("--db", default="logs/norms.db", help="default: %(default)s")
    parser.add_argument("--trials", type=int, default=24)
    options = parser.parse_args()
    for row in rows(options.model, options.m, options):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
