"""Lists the workloads that compiled code would run if all were tuned. It generates no code."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from tuner.integrations.torch.compile.marking import mark_holders
from tuner.integrations.torch.forward import Forward, forward_of, set_forward
from tuner.integrations.torch.layers import Layer, layers_of
from tuner.integrations.torch.op import as_two_calls
from tuner.integrations.torch.router import ROUTERS
from tuner.integrations.torch.unfused import unfused
from tuner.integrations.torch.workloads import Promises, named_workload
from tuner.workload import Gemm

_DB = "<listing>"  # the name of no file


class _PyTorch:
    """Runs the layers that no graph has."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises) -> Tensor:
        return nn.functional.linear(x, weight, bias)

    def product(self, gemm: Gemm) -> None:
        pass

    def note(self, weight: Tensor) -> None:
        pass


class _Backend:
    """A backend for Dynamo. Its graphs count their calls of `tuner::matmul`, and PyTorch computes them."""

    def __init__(self) -> None:
        self.counts: Counter[Gemm] = Counter()
        self.compiled: set[CodeType] = set()

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        from tuner.integrations.torch.compile import inductor

        self.compiled.update(torch._guards.TracingContext.get().traced_code[:1])
        return inductor.without_code(module, inputs, self._matmul, self._pair)

    def _pair(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Counts the two products, which serve other GPUs and larger M, and the halves of their norm too."""
        *_, started, finished, _, (first, stop) = arguments
        if first <= (m := arguments[0].shape[-2]) < stop:
            self.counts.update(replace(named_workload(each), m=m) for each in (started, finished))
        return as_two_calls(self._matmul, *arguments)

    def _matmul(
        self, a: Tensor, b: Tensor, extras: list[Tensor], numbers: list[float], workload: str, db: str
    ) -> Tensor:
        gemm = named_workload(workload)
        if m := a.shape[-2]:
            self.counts[replace(gemm, m=m)] += 1
        return unfused(gemm, a, b, extras, numbers)


@contextlib.contextmanager
def listing(layers: Sequence[Layer], promises: Promises) -> Iterator[Counter[Gemm]]:
    """Counts the most fused workloads of the compiled code that runs inside, on PyTorch's kernels."""
    from tuner.integrations.torch.compile import inductor

    backend, before = _Backend(), [(layer.module, forward_of(layer.module)) for layer in layers]
    token = ROUTERS.recorder.set(ROUTERS.recorder.get() or _PyTorch())
    try:
        for _, module, obstacle in layers:
            set_forward(module, None if obstacle else Forward(module, _DB, promises, has_records=True))
        mark_holders(layers, _DB, promises)
        with torch.compiler.set_stance("default", force_backend=backend):
            yield backend.counts
    finally:
        ROUTERS.recorder.reset(token)
        for module, forward in before:
            set_forward(module, forward)
        for code in backend.compiled:
            inductor.forget(code)


def compiled_workloads(
    model: nn.Module, inputs: Any, promises: Promises, skip: Collection[str] = ()
) -> Counter[Gemm]:
    """Runs the model once, on any device including `meta`, and counts its most fused workloads.

    `inputs` is a tuple of arguments, a mapping of keyword arguments, or else the only argument.
    """
    keywords = dict(inputs) if isinstance(inputs, Mapping) else {}
    arguments = () if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else (inputs,)
    with torch.no_grad(), listing(layers_of(model, skip, promises.batch_invariant), promises) as counts:
        torch.compile(_call, dynamic=False, backend="eager")(model, arguments, keywords)
    return counts


def _call(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return model(*arguments, **keywords)
