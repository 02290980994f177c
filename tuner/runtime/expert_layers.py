"""The workload of a model's expert layer. Listing a model, `tuner.torch` and the vLLM plugin share it."""

from dataclasses import replace
from typing import NamedTuple

from tuner.runtime.schemes import FLOAT8, Scheme
from tuner.workload import Gemm, packing, steps

# The steps of each activation that a call can name.
ACTIVATIONS = {**{name: name for name in steps.ACTIVATIONS}, "relu2": "relu+mul(x,x)"}


class ExpertLayer(NamedTuple):
    """A layer as one GPU holds it."""

    experts: int
    top_k: int
    hidden: int
    width: int
    dtype: str  # of the activations
    activation: str = "swiglu"
    interleaved_gate: bool = False
    has_bias: bool = False  # in both products, and in the activations' type
    b_layout: str = "nk"

    def workload(self, scheme: Scheme | None = None, constant_b: bool = False) -> Gemm:
        """At one token. `scheme` says how the weights are quantised, if they are."""
        columns = {"b_layout": self.b_layout} | (scheme.columns(self.dtype) if scheme else {})
        epilogue = columns.pop("epilogue", ""), "bias" * self.has_bias, ACTIVATIONS[self.activation]
        n = self.width * (1 + (self.activation in steps.GATES))
        return replace(
            Gemm(1, n, self.hidden, **{"dtype": self.dtype, **columns}),  # type: ignore[arg-type]
            chain=self.hidden,
            experts=self.experts,
            top_k=self.top_k,
            epilogue=steps.joined(*epilogue),
            interleaved_gate=self.interleaved_gate,
            constant_b=constant_b,
        )

    def in_vllm(self, gpus: int, scheme: Scheme | None) -> "ExpertLayer":
        """Each rank's share under tensor parallelism. vLLM gives out MXFP4 in whole groups."""
        multiple = packing.FLOAT4_GROUP if scheme and scheme.b_dtype == packing.FLOAT4 else 1
        return self._replace(width=-(-self.width // (gpus * multiple)) * multiple, b_layout="nk")


def why_not_in_vllm(scheme: Scheme | None, gpus: int) -> str | None:
    """Why the plugin leaves experts with such weights to vLLM, if it does. `gpus` share each expert."""
    if scheme is None:
        return None
    if scheme.refusal or (scheme.b_dtype == FLOAT8 and not scheme.block_scales):
        return "8-bit activations without block scales"
    if scheme.b_dtype == packing.FLOAT4 and scheme.names.weights != "blocks":
        return "MXFP4 other than gpt-oss's"
    if scheme.static_groups and gpus > 1:
        return "a slice of K under act-order"
    return "act-order" if scheme.act_order else None
