"""Checks, times and profiles one case of `scripts/bench models`, with tuner and without it."""

import contextlib
import copy
import fcntl
import math
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.select_algorithm import extern_kernels
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import tuner
from scripts.benchmarks import networks
from scripts.benchmarks.against_torch import THERE_AND_BACK, timed
from scripts.benchmarks.model_cases import CASES, COMPILED, EAGER, GRAPH, TRAINED
from tuner.integrations.torch.compile import compiled_products
from tuner.integrations.torch.router import name_of
from tuner.integrations.torch.workloads import shape_list
from tuner.measure.device_lock import DeviceLock
from tuner.report.rivals.cuda import replay_us

MAX_ERROR_RATIO = 2
SHORT_TURN_US = 30_000
LONG_TURN_US = 300_000  # the GPU's clock follows its power in steps of about 0.1 s
PROFILED_STEPS = 5
TELLING_KERNELS = 5  # a layer may have four of ours in a row


def built(name, options, device):
    """Returns a case's model, and a function that gives the same arguments anew, by default in its type."""
    case = CASES[name]
    torch.manual_seed(0)
    with torch.device(device):
        builder = getattr(networks, case.builder)
        model, draw = builder(*case.arguments, options.weights if name == TRAINED else options.tiny)

    def inputs(dtype=None):
        torch.manual_seed(1)
        with torch.device(device):
            return draw(dtype or next(model.parameters()).dtype)

    return model.eval(), inputs


def modes_of(name, options):
    return [mode for mode in CASES[name].modes if mode in options.modes]


@torch.no_grad()
def write_shapes(names, options):
    """Lists each case's workloads for the modes that it is timed in. Cases that share a model count once."""
    modes = {}
    for name in names:
        first = next(each for each in CASES if CASES[each].title == CASES[name].title)
        modes.setdefault(first, set()).update(
            EAGER if each == EAGER else COMPILED for each in modes_of(name, options)
        )
    counts = Counter()
    for name, own in modes.items():
        model, inputs = built(name, options, "cpu" if name == TRAINED else "meta")
        mode = "both" if len(own) > 1 else own.pop()
        for gemm in tuner.torch.record(model, inputs(), mode=mode, constant_b=options.constant_b):
            counts[gemm] += gemm.count
        torch.compiler.reset()
    shape_list(counts, options.shapes)


class Side:
    """A model with its arguments. `replay` runs one step, from a CUDA graph after `capture`."""

    def __init__(self, model, inputs):
        self._model, self._inputs, self._graph = model, inputs, None
        started = time.monotonic()
        self.call()
        self.first_call_s = time.monotonic() - started

    def call(self):
        self.outputs = tree_leaves(self._model(*self._inputs))

    def capture(self):
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self.call()
        for output in self.outputs:
            output.fill_(math.nan)
        self.replay()

    def replay(self):
        self._graph.replay() if self._graph else self.call()


def row_errors(found, expected):
    """Returns each row's error, as a share of the length of a typical row of its output."""
    errors = [
        (one.float() - exact).norm(dim=-1).flatten() / exact.square().sum(-1).mean().sqrt()
        for one, exact in zip(found, expected, strict=True)
    ]
    return torch.cat(errors)


def accuracy(sides, expected):
    """Judges the whole result and its worst row. Any NaN is no match."""
    errors = {name: row_errors(side.outputs, expected) for name, side in sides.items()}
    row = {"matches": True}
    for key, summary in (("error", lambda each: each.square().mean().sqrt()), ("worst_row", torch.max)):
        row |= {f"{name}_{key}": summary(each).item() for name, each in errors.items()}
        row["matches"] &= row[f"tuner_{key}"] <= MAX_ERROR_RATIO * row[f"torch_{key}"]
    return row


def calls_in_a_step(side, applied):
    """Counts the calls that reach tuner, by reason, and those that compiled code makes to the library."""

    def counts():
        return Counter({(str(gemm), reason): gemm.count for gemm, reason in applied.calls()})

    before = counts()
    with contextlib.ExitStack() as patches:
        spies = [
            patches.enter_context(mock.patch.object(extern_kernels, name, wraps=function))
            for name, function in list(vars(extern_kernels).items())
            if "mm" in name
        ]
        side.call()
    return counts() - before, sum(spy.call_count for spy in spies)


def routing(sides, applied):
    if calls_in_a_step(sides["torch"], applied)[0]:
        raise RuntimeError("the baseline called tuner's operator")
    counts, to_library = calls_in_a_step(sides["tuner"], applied)
    routed = sum(count for (_, reason), count in counts.items() if reason is None)
    kept = {gemm: reason for gemm, reason in counts if reason}
    return {"calls": counts.total() + to_library, "routed": routed, "kept": kept}


def keep_the_l2():
    """A step's weights overfill it, so nothing needs clearing."""


def speed(sides, turn_us, seconds):
    (step_us,) = replay_us([sides["torch"]], keep_the_l2)
    return timed(sides, 1, keep_the_l2, THERE_AND_BACK, max(math.ceil(turn_us / step_us), 2), seconds)


def kernel_table(side):
    """Returns a line for each kernel of a step, in the order of their first launches."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_STEPS):
            side.replay()
        torch.cuda.synchronize()
    kernels = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda each: each.time_range.start)
    return kernel_lines(kernels[len(kernels) // PROFILED_STEPS :], PROFILED_STEPS - 1)


def kernel_lines(kernels, steps):
    """Kernels overlap under dependent launch, so each is also given the time that it adds to the step.

    Several workloads may share a name, so a kernel is told apart by the few before it.
    """
    spans, end = {}, None
    for index, kernel in enumerate(kernels):
        start, stop = kernel.time_range.start, kernel.time_range.end
        added = max(stop - (start if end is None else end), 0)
        names = tuple(kernels[(index - back) % len(kernels)].name for back in range(TELLING_KERNELS))
        spans.setdefault(names, []).append((stop - start, added))
        end = max(stop, end or stop)
    yield "  calls  µs each  added µs each  added µs in all  kernel"
    for (name, *_), times in spans.items():
        own, added = map(sum, zip(*times, strict=True))
        figures = f"{len(times) / steps:7.4g} {own / len(times):8.2f} {added / len(times):14.2f}"
        yield f"{figures} {added / steps:16.1f}  {name[:80]}"


@contextlib.contextmanager
def processor(kind):
    """Shares the processor with other cases (`LOCK_SH`), or waits until none of them uses it (`LOCK_EX`)."""
    with Path(__file__).open("rb") as file:
        fcntl.flock(file, kind)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a compiler's forked workers


class Trial:
    """A case's two models, which have the same weights, and the float32 result that both are judged by."""

    def __init__(self, name, options):
        self._case, self._options, self._is_on_gpu = CASES[name], options, options.device == "cuda"
        self._turn = DeviceLock(0).turn if self._is_on_gpu else contextlib.nullcontext
        model, inputs = built(name, options, options.device)
        self._expected = tree_leaves(copy.deepcopy(model).float()(*inputs(torch.float32)))
        self._models = {"torch": model, "tuner": copy.deepcopy(model)}
        self._applied = tuner.torch.apply(self._models["tuner"], options.db, constant_b=options.constant_b)
        self._compiled = {
            "torch": torch.compile(model, options=self._case.baseline_options),
            "tuner": torch.compile(self._models["tuner"]),
        }
        self._inputs, self._sides = {name: inputs() for name in self._models}, {}

    def row(self, mode):
        models = self._models if mode == EAGER else self._compiled
        # Inductor times its own kernels while it compiles, so it takes turns too.
        with (
            processor(fcntl.LOCK_SH),
            mock.patch.object(benchmarker, "benchmark_gpu", self._in_turns(benchmarker.benchmark_gpu)),
        ):
            sides = self._sides[mode] = {name: Side(models[name], self._inputs[name]) for name in models}
        row = {f"{name}_first_call_s": round(side.first_call_s, 1) for name, side in sides.items()}
        # Without a graph, a step's time is mostly the host's.
        with processor(fcntl.LOCK_SH if mode == GRAPH else fcntl.LOCK_EX):
            return row | self._in_turns(self._measured)(sides, mode)

    def print_profiles(self):
        """Profiling slows later launches, so it comes after all timing."""
        for mode, sides in list(self._sides.items())[:1]:
            for name, side in sides.items():
                lines = self._in_turns(kernel_table)(side)
                sys.stderr.write("\n".join([f"{self._case.title}, {mode}, {name}:", *lines, ""]))

    def _in_turns(self, function):
        def in_turn(*arguments, **keywords):
            with self._turn():
                return function(*arguments, **keywords)

        return in_turn

    def _measured(self, sides, mode):
        row = routing(sides, self._applied)
        if mode != EAGER:
            products = compiled_products(name_of(self._options.db))
            row["kept"] |= {str(gemm): reason for gemm, reason in products if reason}
        if self._is_on_gpu and mode == GRAPH:
            for side in sides.values():
                side.capture()
        row |= accuracy(sides, self._expected)
        if self._is_on_gpu and row["matches"]:
            row |= speed(sides, LONG_TURN_US if self._case.is_heavy else SHORT_TURN_US, self._options.seconds)
            row["matches"] = accuracy(sides, self._expected)["matches"]  # a race may need a busy GPU
        return row


@torch.no_grad()
def rows(name, options):
    """Yields a case's row for each mode, as soon as it is measured."""
    with processor(fcntl.LOCK_SH):
        trial = Trial(name, options)
    gpu = torch.cuda.get_device_name() if options.device == "cuda" else None
    conditions = {
        "constant_b": options.constant_b,
        "tiny": options.tiny,
        "gpu": gpu,
        "torch": torch.__version__,
    }
    for mode in modes_of(name, options):
        target = CASES[name].target if mode == GRAPH else 1.0
        yield {"case": name, "mode": mode, **trial.row(mode), "target": target, **conditions}
    if options.profile and gpu:
        trial.print_profiles()
