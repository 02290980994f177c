"""Prepares vLLM's compiler for the pass of `torch.compile`, which runs after all of vLLM's own."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import pattern_matcher
from torch.fx import Graph
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode

from tuner.integrations.torch import op
from tuner.integrations.torch.compile import inductor
from tuner.integrations.torch.compile.nodes import rows_of, value
from tuner.integrations.torch.router import checked_gpu

_PASS_KEY = "post_grad_custom_post_pass"
_SPLITTING = pattern_matcher.PatternMatcherPass()


def configure(config: Any, db: str, device: torch.device) -> None:
    """Adds the passes, and makes all that they depend on part of the keys of vLLM's caches."""
    compilation = config.compilation_config
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    fusing = inductor.installed(db, device.type)
    fusing.usual_m = _one_for_each_doubling(compilation.cudagraph_capture_sizes or [])
    factors = fusing.uuid(), checked_gpu(device).key, sources
    digest = hashlib.sha256(repr(factors).encode()).hexdigest()[:16]
    given = config.additional_config
    config.additional_config = (
        {**given, "tuner": digest} if isinstance(given, dict) else _Keyed(given, digest)
    )
    if compilation.cache_dir:  # vLLM trusts whatever it finds in a folder that the user has named
        compilation.cache_dir = str(Path(compilation.cache_dir, f"tuner-{digest}"))
    if compilation.mode == CompilationMode.VLLM_COMPILE:
        settings = compilation.inductor_compile_config
        compilation.inductor_compile_config = {**settings, _PASS_KEY: SplitNorms(settings.get(_PASS_KEY))}


def _one_for_each_doubling(graph_sizes: list[int]) -> tuple[int, ...]:
    """The M at which forms are judged, since vLLM traces once. Most of its graphs are for large batches."""
    return tuple({(m - 1).bit_length(): m for m in sorted(graph_sizes)}.values())


class _Keyed(NamedTuple):
    """A user's `additional_config` that is no dict, with our digest."""

    given: Any
    digest: str

    def compute_hash(self) -> str:
        return f"{self.given.compute_hash()}-{self.digest}"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.given, name)


class SplitNorms(InductorPass):
    """Splits `fused_add_rms_norm` beside our layers, so that one product can add and the next normalise.

    The norm then reads the sum after its rounding, as in vLLM's own CUDA kernel. It runs after vLLM's
    fusions, such as that of a norm with an all-reduce, and after the user's pass.
    """

    def __init__(self, earlier: InductorPass | None) -> None:
        self._earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self._earlier and self._earlier.is_applicable_for_range(get_pass_context().compile_range):
            self._earlier(graph)
        _SPLITTING.apply(graph)

    def uuid(self) -> str:
        return self.hash_source(
            Path(__file__).read_text("utf-8"), str(self._earlier and self._earlier.uuid())
        )


def _is_beside_a_layer(match: pattern_matcher.Match) -> bool:
    norm = match.output_node()
    x, residual = norm.args[:2]
    neighbours = [rows_of(x), *(user for result in norm.users for user in result.users)]
    is_ours = any(each.target in (op.plain_linear, op.matmul) for each in neighbours)
    return is_ours and value(x).dtype == value(residual).dtype


@pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunctionVarArgs(ir.ops.fused_add_rms_norm.torch_op),
    extra_check=_is_beside_a_layer,
    pass_dict=_SPLITTING,
)
def _split(match: pattern_matcher.Match, *arguments: Any) -> None:
    def add_and_normalise(x: Tensor, residual: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        total = torch.add(x, residual)
        return ir.ops.rms_norm.torch_op(total, *others), total

    match.replace_by_example(add_and_normalise, arguments)
