"""Times what `tuner.load` serves beside `torch.mm`, or `torch._int_mm` for int8.

    python -m tests.benchmarks.against_torch classic llm int8 --db logs/records.db > against-torch.jsonl

It uses the public interface and PyTorch's own graphs and events, so it also checks our stopwatch. Both
sides get the same random operands, each rotated as the stopwatch rotates it, and take turns under continuous
load. It takes plain products only, and does not flush the L2 for those that are too small to overfill it.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time

import torch

import tuner
from tuner.measure.rotation import Rotation
from tuner.rules.dense import is_dense_product
from tuner.runtime.devices import gpu_at
from tuner.shapes import read_shapes
from tuner.workload import byte_width

GRAPH_US = 1000
# Calls with more work meet the power limit. In short turns both sides then share one clock, which flatters
# the one that draws more, so they get long turns as well.
HEAVY_FLOPS = 7e9
LONG_TURN_US = 400_000


def is_torch_mm(gemm):
    """Whether `torch.mm` or `torch._int_mm` computes it, given nothing but the two matrices."""
    return is_dense_product(gemm) and "out_dtype" not in gemm.options()


def random_pool(byte_count, dtype):
    if "int" in dtype:
        return torch.randint(-128, 128, (byte_count,), dtype=torch.int8, device="cuda").view(
            getattr(torch, dtype)
        )
    return torch.randn(byte_count // byte_width(dtype), dtype=getattr(torch, dtype), device="cuda")


def operand_sets(gemm, rotation, pools, calls):
    """For each call, its views into the pools of A, B and the output."""
    b_shape = (gemm.k, gemm.n) if gemm.b_layout == "kn" else (gemm.n, gemm.k)
    shapes, sets = ((gemm.m, gemm.k), b_shape, (gemm.m, gemm.n)), []
    for call in range(calls):
        a, b, out = (
            pool[offset // pool.element_size() :][: math.prod(shape)].view(shape)
            for pool, offset, shape in zip(pools, rotation.offsets(call), shapes, strict=True)
        )
        sets.append((a, b if gemm.b_layout == "kn" else b.T, out))
    return sets


def relative_error(product, a, b, out):
    product(a, b, out=out.fill_(-1))
    expected = a.double() @ b.double()
    return ((out.double() - expected).norm() / expected.norm()).item()


def captured(product, sets):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for a, b, out in sets:
            product(a, b, out=out)
    return graph


def replay_us(graphs):
    """The first replay only fills the stream, so that no time includes the host's."""
    marks = []
    for graph in [graphs[-1], *graphs]:
        graph.replay()
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


def timed(graphs, calls, replays, seconds):
    """Turns of `replays` each. The first half of a long one is left out, while the clock settles."""
    order, samples = ["tuner", "torch", "torch", "tuner"], {"tuner": [], "torch": []}
    end = time.monotonic() + seconds
    while not samples["tuner"] or time.monotonic() < end:
        times = replay_us([graphs[name] for name in order for _ in range(replays)])
        for turn, name in enumerate(order):
            samples[name].append(
                statistics.fmean(times[turn * replays + replays // 2 : (turn + 1) * replays]) / calls
            )
    medians = {f"{name}_us": statistics.median(times) for name, times in samples.items()}
    return medians | {"speedup": medians["torch_us"] / medians["tuner_us"]}


def compare(gemm, kernels):
    rotation = Rotation(gemm, gpu_at(0))
    pools = list(map(random_pool, rotation.operand_bytes, (gemm.dtype, gemm.dtype, gemm.out_dtype)))
    sets = operand_sets(gemm, rotation, pools, rotation.sets)
    products = {"tuner": kernels.matmul, "torch": torch._int_mm if gemm.dtype == "int8" else torch.mm}
    errors = {f"{name}_error": relative_error(product, *sets[0]) for name, product in products.items()}
    (lap_us,) = replay_us([captured(kernels.matmul, sets)])
    calls = operand_sets(gemm, rotation, pools, rotation.calls(GRAPH_US / lap_us * len(sets)))
    graphs = {name: captured(product, calls) for name, product in products.items()}
    row = timed(graphs, len(calls), replays=1, seconds=0.3)
    if gemm.flops > HEAVY_FLOPS and gemm.m > 128:
        replays = math.ceil(LONG_TURN_US / (lap_us * len(calls) / len(sets)))
        row = timed(graphs, len(calls), replays, seconds=0) | {"short_turns": row}
    return row | errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lists", nargs="+")
    parser.add_argument("--db", default="logs/records.db")
    arguments = parser.parse_args()
    lists = {name: read_shapes([name], {}, lambda _: None) for name in arguments.lists}
    if others := [gemm for gemms in lists.values() for gemm in gemms if not is_torch_mm(gemm)]:
        parser.error(f"{others[0]} is no plain product; `tuner report` compares such workloads")
    kernels = tuner.load(arguments.db)
    context = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name, gemms in lists.items():
        speedups = []
        for gemm in gemms:
            row = compare(gemm, kernels)
            print(json.dumps({"list": name, "workload": json.loads(gemm.key), **row, **context}), flush=True)
            speedups.append(row["speedup"])
        print(
            f"{name}: geometric mean {statistics.geometric_mean(speedups):.3f}, worst {min(speedups):.3f}",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
