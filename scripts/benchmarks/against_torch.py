"""Times what `tuner.load` serves beside `torch.mm`, or `torch._int_mm` for int8, and checks its results.

    scripts/bench against_torch classic llm int8 --db logs/records.db
    scripts/bench against_torch 4096x4096 --dtype bfloat16 --m 1..8192 --random 60 --draw log

It uses the public interface and PyTorch's own graphs and events, so it also checks our benchmark. It takes
plain products only. With `--m`, each shape is run at `--random` distinct, seeded M from those ranges.

Every element of our result must be within verification's bound of the float64 product, from an eager call and
from the graph that is timed. Both sides get the same random operands, each rotated as the benchmark rotates
it, in graphs of at least 1 ms. They take turns of one replay, with three times the L2 read before each.

Products that meet the power limit then get long turns, whose figure counts, and of which the first half is
left out while the clock settles. The L2 is cleared once before each. A list's are four turns of 0.4 s, ours
first and last. With `--m` they are one of 0.3 s for each side, after 0.1 s of short turns that warm the GPU,
and the side that starts changes from one M to the next. So 60 M take about 50 s.

The exit status is 1 if an element is wrong.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import torch

import tuner
from tuner.errors import InputError
from tuner.measure.benchmark import GRAPH_US
from tuner.measure.data import Data, distribution
from tuner.measure.rotation import Rotation
from tuner.measure.tolerance import tolerance
from tuner.report.rivals.cuda import LONG_TURN_S, SHORT_TURNS_S, replay_us
from tuner.report.sizes import random_m
from tuner.rules.dense import is_dense_product
from tuner.runtime.devices import gpu_at
from tuner.shapes import read_shapes
from tuner.shapes.m_ranges import m_ranges
from tuner.workload import byte_width

# Calls with more work meet the power limit. In short turns both sides then share one clock, which flatters
# the one that draws more, so they get long turns as well.
HEAVY_FLOPS = 7e9
FEWEST_INT8_ROWS = 17  # that `torch._int_mm` takes


class LongTurns(NamedTuple):
    order: tuple[str, ...]
    each_s: float
    after_short_s: float


THERE_AND_BACK = ("tuner", "torch", "torch", "tuner")
OF_A_LIST = [LongTurns(THERE_AND_BACK, LONG_TURN_S, SHORT_TURNS_S)]
OF_RANDOM_M = [LongTurns(("torch", "tuner"), 0.3, 0.1), LongTurns(("tuner", "torch"), 0.3, 0.1)]


def is_torch_mm(gemm):
    """Whether `torch.mm` or `torch._int_mm` computes it, given nothing but the two matrices."""
    return is_dense_product(gemm) and not {"out_dtype", "batch_invariant"} & gemm.options().keys()


def random_pool(gemm, byte_count, dtype, device="cuda"):
    """On the scale that verification's bound assumes."""
    if "int" in dtype:
        whole = torch.randint(-128, 128, (byte_count,), dtype=torch.int8, device=device)
        return whole.view(getattr(torch, dtype))
    pool = torch.empty(byte_count // byte_width(dtype), dtype=getattr(torch, dtype), device=device)
    return pool.normal_(std=distribution(gemm, Data.SIGNED).scale)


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


def wrong_elements(gemm, run, a, b, out):
    """Of those that `run` leaves in `out`. One that it does not write, or that is NaN, is wrong."""
    out.fill_(math.nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
    run()
    expected, allowed = a.double() @ b.double(), tolerance(gemm, Data.SIGNED)
    is_right = (out.double() - expected).abs() <= allowed.relative * expected.abs() + allowed.absolute
    return out.numel() - int(is_right.sum())


def captured(product, sets):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for a, b, out in sets:
            product(a, b, out=out)
    return graph


def timed(graphs, calls, clear, order, replays=1, seconds=0):
    samples, end = {"tuner": [], "torch": []}, time.monotonic() + seconds
    while not samples["tuner"] or time.monotonic() < end:
        times = replay_us([graphs[name] for name in order], clear, replays)
        for name, time_us in zip(order, times, strict=True):
            samples[name].append(time_us / calls)
    medians = {f"{name}_us": statistics.median(times) for name, times in samples.items()}
    return medians | {"speedup": medians["torch_us"] / medians["tuner_us"]}


def compare(gemm, kernels, long_turns):
    rotation = Rotation(gemm, gpu_at(0))
    operands = zip(rotation.operand_bytes, (gemm.dtype, gemm.dtype, gemm.out_dtype), strict=True)
    pools = [random_pool(gemm, byte_count, dtype) for byte_count, dtype in operands]
    clear = torch.zeros(rotation.flush_bytes // 4, dtype=torch.float32, device="cuda").sum
    sets = operand_sets(gemm, rotation, pools, rotation.sets)
    products = {"tuner": kernels.matmul, "torch": torch._int_mm if gemm.dtype == "int8" else torch.mm}
    errors = {f"{name}_error": relative_error(product, *sets[0]) for name, product in products.items()}
    a, b, out = sets[0]
    wrong = wrong_elements(gemm, lambda: kernels.matmul(a, b, out=out), a, b, out)
    (lap_us,) = replay_us([captured(kernels.matmul, sets)], clear)
    calls = operand_sets(gemm, rotation, pools, rotation.calls(GRAPH_US / lap_us * len(sets)))
    graphs = {name: captured(product, calls) for name, product in products.items()}
    wrong += wrong_elements(gemm, graphs["tuner"].replay, *calls[-1])
    is_heavy = gemm.flops > HEAVY_FLOPS and gemm.m > 128
    seconds = long_turns.after_short_s if is_heavy else SHORT_TURNS_S
    row = timed(graphs, len(calls), clear, THERE_AND_BACK, seconds=seconds)
    if is_heavy:
        replays = math.ceil(1e6 * long_turns.each_s / (row["tuner_us"] * len(calls)))
        row = timed(graphs, len(calls), clear, long_turns.order, replays) | {"short_turns": row}
    return row | errors | {"wrong_elements": wrong, "record_m": kernels.explain(a, b).gemm.m}


def workloads(arguments):
    """By the name under which they share a mean."""
    columns = {"dtype": arguments.dtype, "b_layout": arguments.b_layout}
    any_m = arguments.m is not None
    lists = {name: read_shapes([name], columns, lambda _: None, any_m=any_m) for name in arguments.lists}
    if any_m:
        if arguments.random < 1:
            raise InputError(f"--random must be 1 or more, not {arguments.random}")
        ranges, logarithmic = m_ranges(arguments.m), arguments.draw == "log"
        sizes = random_m(ranges, arguments.random, arguments.seed, logarithmic=logarithmic)
        lists = {name: [replace(gemm, m=m) for gemm in gemms for m in sizes] for name, gemms in lists.items()}
    for gemm in itertools.chain.from_iterable(lists.values()):
        if not is_torch_mm(gemm):
            raise InputError(f"{gemm} is no plain product; `tuner report` compares such workloads")
        if gemm.dtype == "int8" and gemm.m < FEWEST_INT8_ROWS:
            raise InputError(f"torch._int_mm needs M to be at least {FEWEST_INT8_ROWS}, and {gemm} has fewer")
    return lists


def summary(name, rows):
    worst = min(rows, key=lambda row: row["speedup"])
    mean = statistics.geometric_mean(row["speedup"] for row in rows)
    right = sum(not row["wrong_elements"] for row in rows)
    least = f"worst {worst['speedup']:.3f} at {tuner.Gemm(**worst['workload']).size_text}"
    return f"{name}: geometric mean {mean:.3f}, {least}; {right} of {len(rows)} right in every element"


def argument_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lists", nargs="+")
    parser.add_argument("--db", default="logs/records.db")
    parser.add_argument("--dtype")
    parser.add_argument("--b-layout")
    parser.add_argument("--m", help="ranges to draw M from, such as 1..8192; a shape may then be NxK")
    parser.add_argument("--random", type=int, default=60, help="how many M")
    parser.add_argument("--draw", choices=("uniform", "log"), default="uniform")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main():
    parser = argument_parser()
    arguments = parser.parse_args()
    try:
        lists = workloads(arguments)
    except InputError as error:
        parser.error(str(error))
    torch.manual_seed(arguments.seed)
    kernels, all_right = tuner.load(arguments.db), True
    context = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    if arguments.m is not None:
        context |= {"draw": arguments.draw, "seed": arguments.seed}
    for name, gemms in lists.items():
        rows = []
        for gemm, long_turns in zip(
            gemms, itertools.cycle(OF_A_LIST if arguments.m is None else OF_RANDOM_M)
        ):
            rows.append(
                {"list": name, "workload": json.loads(gemm.key), **compare(gemm, kernels, long_turns)}
            )
            print(json.dumps(rows[-1] | context), flush=True)
            all_right &= not rows[-1]["wrong_elements"]
        print(summary(name, rows), file=sys.stderr)
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main())
