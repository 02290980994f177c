"""Compiles as far as Inductor's passes, and runs the graph that they leave. Generating code is slow."""

import copy
import functools
import logging
from unittest.mock import patch

import torch
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.fx_passes import post_grad
from torch._inductor.virtualized import V

from tuner import Gemm
from tuner.integrations.torch import schemas
from tuner.integrations.torch.compile.nodes import name_of
from tuner.workload.split_norm import halves_of

WIDTH = 64
# The patterns take seconds to build, and tests name the products in the order of their source.
_OFF = ("fx_graph_cache", "use_joint_graph_passes", "pattern_matcher", "reorder_for_locality")


def quietly():
    """pytest listens to the compiler's trace, which then takes seconds to write."""
    return patch.object(logging.getLogger("torch.__trace"), "handlers", [])


class Graphs(list):
    """A backend that keeps its graphs."""

    def __call__(self, module, inputs):
        with quietly():
            return compile_fx.compile_fx(
                module, inputs, self._passed, config_patches=dict.fromkeys(_OFF, False)
            )

    def _passed(self, module, inputs, is_inference=False, **options):
        post_grad.view_to_reshape(module)
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            post_grad.remove_noop_ops(module.graph)
            post_grad.post_grad_passes(module, is_inference)
        self.append(module.graph)
        return make_boxed_func(module.forward)

    def workloads(self, index=-1):
        """Those of a pair are its whole products."""
        places = {schemas.matmul: [4], schemas.pair: [4, 8]}
        return [
            Gemm.from_key(node.args[at]) for node in self[index].nodes for at in places.get(node.target, ())
        ]

    def others(self, index=-1):
        """The operators of PyTorch's that are left, but for views."""
        return [name_of(node) for node in self[index].nodes if name_of(node) and not node.target.is_view]


class Net(nn.Module):
    """A module of these layers, whose forward is `run(self, ...)`."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def linear(n=WIDTH, k=WIDTH, bias=False):
    return nn.Linear(k, n, bias)


def vector(size=WIDTH):
    return nn.Parameter(torch.randn(size))


class Norm(nn.Module):
    """RMSNorm as transformers writes it."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight, self.eps = vector(width), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Decoder(nn.Module):
    """A decoder layer as transformers writes it, with two heads of queries to one of keys."""

    def __init__(self, head=WIDTH):
        super().__init__()
        self.head, width = head, 2 * head
        self.first, self.second = Norm(width), Norm(width)
        self.q, self.k, self.v, self.o = (linear(n, width) for n in (width, head, head, width))
        self.gate, self.up, self.down = (
            linear(3 * head, width),
            linear(3 * head, width),
            linear(width, 3 * head),
        )

    def forward(self, x):
        normed = self.first(x)
        heads = (
            each(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def decoder_workloads(m, dtype="bfloat16", head=WIDTH, stores_sum=False, **promises):
    gemm = functools.partial(Gemm, m, dtype=dtype, b_layout="nk", **promises)
    norm, term = f"rms_norm+col_scale({dtype})", "" if stores_sum else "residual+"
    return [
        gemm(4 * head, 2 * head, a_prologue=norm, b_parts=(2 * head, head, head)),
        gemm(2 * head, 2 * head, epilogue="residual" * stores_sum),
        gemm(6 * head, 2 * head, a_prologue=term + norm, b_parts=(3 * head, 3 * head), epilogue="swiglu"),
        gemm(2 * head, 3 * head, epilogue=term + "residual"),
    ]


def with_halves(workloads):
    """A decoder layer's workloads as they are recorded, with the halves of its second norm."""
    return [workloads[0], *halves_of(*workloads[1:3]), *workloads[1:]]


@torch.no_grad()
def assert_accurate(found, plain, *inputs):
    """The error against float32 is at most twice PyTorch's own."""
    exact = copy.deepcopy(plain).float()(*(each.float() for each in inputs))
    for ours, theirs, right in zip(
        *map(torch.utils._pytree.tree_leaves, (found, plain(*inputs), exact)), strict=True
    ):
        assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
        assert (ours - right).norm() <= 2 * (theirs - right).norm() < 0.1 * right.norm()
