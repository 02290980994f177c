"""A vLLM engine in a process of its own, with tuner's plugin on or off. The GPU tests use it too."""

import contextlib
import csv
import multiprocessing
import os
import sys
import time
import tomllib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

from scripts.benchmarks.runs import ROOT
from tuner.integrations.vllm.settings import DB_VARIABLE, MISSES_VARIABLE
from tuner.plan import Launch
from tuner.runtime.sources import read_served

_GROUP = "vllm.general_plugins"
OFFLINE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"), "1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
_OPTIONS = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.02,  # only a check of free memory, since the cache's size is given
    "worker_extension_cls": f"{__name__}.Profiling",
}
_llm = None  # in the engine's process


class Engine(contextlib.AbstractContextManager):
    """It starts in the background. `folder` gets vLLM's compile cache and the list of misses."""

    def __init__(self, model, db, folder, *, own_process=False, **options):
        self._misses = Path(folder, "misses.csv")
        variables = {
            **OFFLINE,
            DB_VARIABLE: str(db or ""),
            MISSES_VARIABLE: str(self._misses),
            "VLLM_CACHE_ROOT": str(Path(folder, "cache")),
            "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(own_process)),
        }
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.start_s = self._process.submit(_start, str(model), Path(folder), variables, _OPTIONS | options)

    def run(self, function, *arguments, **options):
        """Calls `function(llm, ...)` in the engine's process."""
        self.start_s.result()
        return self._process.submit(_with_llm, function, *arguments, **options).result()

    def misses(self):
        """The plugin's list, which is complete once the engine has been closed."""
        rows = csv.DictReader(self._misses.read_text("utf-8").splitlines())
        return ["{m}x{n}x{k} {a_prologue} {epilogue}".format(**row) for row in rows]

    def __exit__(self, *error):
        with self._process:
            if not self.start_s.exception():
                self.run(_shut_down)


def _start(model, folder, variables, options):
    global _llm
    os.dup2(2, 1)  # vLLM logs to the standard output, which has a benchmark's results
    os.environ.update(variables)
    _declare_entry_point(folder)
    started = time.perf_counter()
    import vllm

    try:
        _llm = vllm.LLM(model, **options)
    except Exception as error:  # some of vLLM's and PyTorch's errors do not survive pickling
        raise RuntimeError(f"the engine did not start: {error!r}") from error
    return time.perf_counter() - started


def _declare_entry_point(folder):
    """Lets vLLM find the plugin of a clone that is not installed."""
    if not metadata.entry_points(group=_GROUP, name="tuner"):
        target = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"][
            _GROUP
        ]
        (info := folder / "site/tuner_clone-0.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("Name: tuner_clone\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[{_GROUP}]\ntuner = {target['tuner']}\n")
        sys.path.append(str(info.parent))  # vLLM's own processes inherit it


def _with_llm(function, *arguments, **options):
    return function(_llm, *arguments, **options)


def _shut_down(llm):
    llm.llm_engine.engine_core.shutdown()


def generated(llm, prompts, tokens, lora_request=None, **sampling):
    import vllm

    settings = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling
    )
    requests = [{"prompt_token_ids": list(each)} for each in prompts]
    results = llm.generate(requests, settings, lora_request=lora_request, use_tqdm=False)
    return [each.outputs[0] for each in results]


def generation_us(llm, prompts, tokens):
    started = time.perf_counter()
    generated(llm, prompts, tokens)
    return (time.perf_counter() - started) * 1e6


def kernels(llm, prompts, tokens):
    """Profiles a generation. Returns each kernel's launches, and the µs that it kept the GPU busy."""
    llm.collective_rpc("start_profiling")
    generated(llm, prompts, tokens)
    launches, added_us, busy_until = Counter(), Counter(), 0
    for start, end, name in sorted(llm.collective_rpc("stop_profiling")[0]):
        launches[name] += 1
        added_us[name] += max(end - max(start, busy_until), 0)  # a dependent launch starts early, and waits
        busy_until = max(busy_until, end)
    return launches, added_us


def our_kernels(db):
    steps = (step for record in read_served(db).records for step in record.kernel.plan.steps)
    return {step.entry for step in steps if isinstance(step, Launch)}


class Profiling:
    """Methods for vLLM's worker."""

    def start_profiling(self):
        import torch

        self.kernel_profile = torch.profiler.profile()
        self.kernel_profile.start()

    def stop_profiling(self):
        import torch

        self.kernel_profile.stop()
        events = self.kernel_profile.events()
        on_gpu = (each for each in events if each.device_type == torch.autograd.DeviceType.CUDA)
        return [(e.time_range.start, e.time_range.end, e.name) for e in on_gpu if not e.is_user_annotation]
