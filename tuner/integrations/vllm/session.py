"""The plugin's work in one worker: it routes the model, says how much is served, and lists the misses."""

import functools
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm import envs

from tuner.errors import InputError
from tuner.integrations.torch.compile import compiled_products, forgone_workloads
from tuner.integrations.torch.coverage import percent
from tuner.integrations.torch.router import ROUTERS, SLOWER, UNTUNED, name_of
from tuner.integrations.torch.workloads import shape_list
from tuner.integrations.vllm import compiling, experts, layers, quantised, taking
from tuner.integrations.vllm.release import mismatch
from tuner.integrations.vllm.settings import DB_VARIABLE, MISSES_VARIABLE
from tuner.shapes.formats.huggingface.vllm import MAX_TOKENS
from tuner.workload import Gemm

WRITE_EVERY_S = 30.0
_log = logging.getLogger("vllm.tuner")  # which has vLLM's handlers and level


def start(config: Any, device: torch.device) -> "Session | None":
    """Prepares a worker that has not built its model yet, unless its options leave every layer to vLLM."""
    if not (db := os.environ.get(DB_VARIABLE)):
        return None
    offload = config.offload_config
    if envs.VLLM_BATCH_INVARIANT:
        _log.warning("tuner serves no layer, since VLLM_BATCH_INVARIANT asks for vLLM's own kernels.")
    elif offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        _log.warning("tuner serves no layer, since offloaded weights do not stay on the GPU.")
    else:
        return Session(config, device, name_of(db))
    return None


class Session:
    """One worker's use of a database."""

    def __init__(self, config: Any, device: torch.device, db: str) -> None:
        self._config, self._device, self._db = config, device, db
        self._router = ROUTERS.open(db, allow_predicted=False)
        self._layers: list[tuple[int, tuple[int, ...] | None]] = []  # bytes, and the shape if it is routed
        self._compiled = Counter[Gemm]()  # the graphs' products, at the sizes that are known to be run
        self._lacks_tuning = functools.cache(lambda gemm: self._router.objection(gemm, device) in UNTUNED)
        self._closed, self._writer = threading.Event(), threading.Thread(target=self._write, daemon=True)
        self._last_m = min(config.scheduler_config.max_num_batched_tokens, MAX_TOKENS)  # more rows borrow
        is_tuned = functools.partial(self._router.is_tuned_up_to, self._last_m, device=device)
        self._quantised, self._experts = (
            taking.Taker(each.SETTINGS, functools.partial(each.method_for, db=db), is_tuned)
            for each in (quantised, experts)
        )
        compiling.configure(config, db, device)

    def loading(self, load_model: Callable[..., Any]) -> Callable[..., Any]:
        """A worker's `load_model`, during which quantised layers and experts become ours."""
        return self._quantised.while_loading()(self._experts.while_loading()(load_model))

    def route(self, *models: nn.Module | None) -> None:
        present = [model for model in models if model is not None]
        for model in present:
            layers.route(model, self._db)
            for layer in filter(experts.is_left, model.modules()):
                self._experts.left.setdefault(layer, taking.run_by(layer))
        self._layers = [
            (
                sum(each.nbytes for each in layer.parameters(recurse=False)),
                layers.routed_shape(layer),
            )
            for layer in dict.fromkeys(each for model in present for each in layers.multiplying_layers(model))
        ]

    def report(self) -> None:
        """Logs one line after the warm-up, and starts to write the misses if that is asked for."""
        sizes = self._config.compilation_config.cudagraph_capture_sizes or []
        in_graphs = compiled_products(self._db)
        products = [gemm for gemm, _ in (*in_graphs, *forgone_workloads(self._db))]
        untuned = self._quantised.untuned | self._experts.untuned
        products += (replace(gemm, m=self._last_m) for gemm in untuned)
        self._compiled = Counter({replace(gemm, m=m): 1 for gemm in products for m in (*sizes, gemm.m)})
        called = {gemm.any_m for gemm, _ in self._router.counts()}
        routed = sum(shape is not None for _, shape in self._layers)
        if 2 * routed > len(self._layers) and not (called or in_graphs):  # a few may well be unused
            raise mismatch("its warm-up has called none of the routed layers")
        shapes = {layers.shape_of(gemm) for gemm in called if self._router.served(gemm, self._device)}
        served = [size for size, shape in self._layers if shape in shapes]
        misses, path = self.misses(), self._misses_path()
        remedy = f"; {path} lists them" if path else f"; set {MISSES_VARIABLE}=next.csv to list them"
        share = percent(sum(served) / (sum(size for size, _ in self._layers) or 1))
        left = _left("Quantised", self._quantised) + _left("Expert", self._experts)
        left += f" Tune with --for vllm, or the list with --m 1..{self._last_m}." * bool(untuned)
        lost = {gemm.any_m for gemm, reason in in_graphs if reason == SLOWER}
        left += f" Shapes that stay with vLLM, since cuBLAS was faster: {len(lost)}." * bool(lost)
        if misses and not served:
            left += " Only records that were measured on this kind of GPU serve, and no predicted ones."
        _log.log(
            logging.INFO if served and not (misses or untuned or lost) else logging.WARNING,
            f"tuner serves {len(served)} of {len(self._layers)} layers, with {share} of the weight bytes, "
            f"from {self._db}. Shapes of the warm-up that lack tuning: {len(misses)}{remedy * bool(misses)}."
            f"{left}",
        )
        if path and self._writer.ident is None:
            shape_list(misses, path)
            self._writer.start()

    def misses(self) -> Counter[Gemm]:
        """The calls without a record of their own M, also those that a fused kernel for another M ran.

        A compiled product that stayed with PyTorch, or runs less fused, counts at each graph size.
        """
        calls = Counter[Gemm]()
        for (gemm, _), count in self._router.counts().items():
            calls[gemm] += count
        counts = (calls | self._compiled).items()
        return Counter({gemm: count for gemm, count in counts if self._lacks_tuning(gemm)})

    def close(self) -> None:
        self._closed.set()
        if self._writer.is_alive():
            self._writer.join()

    def _misses_path(self) -> Path | None:
        """Each worker but the first has its number in the name."""
        if not (given := os.environ.get(MISSES_VARIABLE)):
            return None
        path, parallel = Path(name_of(given)), self._config.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        return path.with_suffix(f".{rank}{path.suffix}") if rank else path

    def _write(self) -> None:
        """Writes the list now and then, since a server may be killed, and once more when it closes."""
        is_closed = False
        while not is_closed:
            is_closed = self._closed.wait(WRITE_EVERY_S)
            try:
                shape_list(self.misses(), self._misses_path())
            except InputError as error:
                _log.warning("tuner: %s", error)


def _left(kind: str, taker: taking.Taker) -> str:
    reasons = "; ".join(f"{count} ({reason})" for reason, count in Counter(taker.left.values()).most_common())
    return f" {kind} layers that stay with vLLM: {reasons}." if reasons else ""
