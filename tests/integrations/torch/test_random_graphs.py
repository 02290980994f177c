"""Random graphs give the same results once the pass has rewritten them. All sizes are square."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes import post_grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tuner.integrations.torch import marks, op
from tuner.integrations.torch.compile.rewriting import rewrite
from tuner.integrations.torch.compile.sums import unstored_sums, without_sums
from tuner.integrations.torch.unfused import unfused
from tuner.integrations.torch.workloads import check_operands, named_workload

N = 64


class Program:
    """Each method gives an [N, N] matrix. The same seed makes the same choices in any type."""

    def __init__(self, seed, matrices, vectors, linear):
        self.pick, self.linear = random.Random(seed).choice, linear
        self.matrices, self.vectors, self.values = matrices, vectors, list(matrices[:2])

    def outputs(self):
        for _ in range(2):
            self.has_bias = self.pick([False, True])
            x = self.pick([self.norm, self.norm, self.step, lambda x: x])(self.values[-1])
            self.values.append(self.steps(self.pick([self.product, self.gated, self.siblings])(x)))
        return self.values[-1], self.pick(self.values[1:])

    def one_of(self, *ways):
        return self.pick(ways)()

    def matrix(self):
        return self.pick(self.matrices)

    def other(self):
        v, m = self.pick(self.vectors), self.pick(self.values)
        return self.one_of(
            *(lambda: v, lambda: v, lambda: v[:, None], lambda: v[None], lambda: v[0], lambda: 1 + v),
            *(lambda: m, lambda: m.T, lambda: m[:, :1], lambda: v.expand(N, N).T, lambda: 1 - v[:, None]),
            *(lambda: 0.3, lambda: torch.full((N,), 1.75, dtype=torch.int32)),
        )

    def product(self, x):
        w, v = self.matrix() / 8 if self.pick(range(4)) == 0 else self.matrix(), self.pick(self.vectors)
        return self.one_of(
            *6 * (lambda: self.linear(x, w, v if self.has_bias else None),),
            lambda: self.linear(x.view(8, 8, N) if x.is_contiguous() else x, w, v).view(N, N),
            lambda: x @ self.pick([w, w.T]),
            lambda: x.T @ w,
            lambda: torch.addmm(self.pick([v, v[:, None], w.T]), x, w.T, beta=self.pick([1, 0, 0.5])),
            lambda: torch.addmm(self.matrix(), x, w.T, alpha=2),
            lambda: (x.reshape(2, -1, N) @ torch.stack([w, self.matrix()]).mT).view(N, N),
        )

    def step(self, x):
        if self.pick(range(8)) == 0:
            self.values.append(x)
        return self.one_of(
            *2 * (lambda: x + self.other(), lambda: x * self.other()),
            *(lambda: self.other() - x, lambda: x.add(self.other(), alpha=2), lambda: x / (2 + x.abs())),
            *(x.relu, x.tanh, x.clone, x.t, x.square, lambda: x.clamp(-1, 0.5), lambda: x * 1e-5 * 1e5),
            *(lambda: F.silu(x), lambda: F.gelu(x), lambda: F.elu(x), lambda: F.hardswish(x)),
            lambda: x.clamp(max=torch.inf),
            lambda: x * (1.2 * x).sigmoid(),
            lambda: x + x.T,
            lambda: x.double().sin().to(x.dtype),
            lambda: (x.float() * self.other()).to(x.dtype),
            lambda: (x.reshape(8, 8, N) + self.matrix().view(8, 8, N).transpose(0, 1)).reshape(N, N),
            lambda: (x.reshape(8, 8, N) * self.matrix()[:8]).reshape(N, N),
            lambda: (x.reshape(N, 8, 8) + self.matrix()[0, :8]).reshape(N, N),
        )

    def steps(self, x):
        for _ in range(self.pick(range(4))):
            x = self.step(x)
        return x

    def mostly(self, right, *near_misses):
        return self.one_of(*5 * len(near_misses) * (right,), *near_misses)

    def norm(self, x):
        wide = x.float()
        square = self.mostly(self.pick([wide.square, lambda: wide * wide]), wide.T.square, wide.abs)
        mean = self.mostly(
            lambda: square.mean(-1, True),
            *(lambda: square.mean(0, True), lambda: square.mean(-1), lambda: square.sum(-1, True)),
            lambda: square.mean((0, 1), True),
        )
        normed = self.mostly(
            self.pick([lambda: wide * (mean + 0.5).rsqrt(), lambda: wide / (0.5 + mean).sqrt()]),
            lambda: wide / (mean.sqrt() + 0.5),
            lambda: wide * mean.add(0.5, alpha=4).rsqrt(),
            lambda: F.rms_norm(wide.reshape(N, 2, -1), [N // 2], eps=0.5).flatten(1),
            lambda: F.layer_norm(wide, [N]),
        ).to(x.dtype)
        return self.one_of(lambda: normed, lambda: self.other() * normed, lambda: self.steps(normed))

    def gated(self, x):
        def both():
            y = self.linear(x, torch.cat([self.matrix(), self.matrix()]), self.pick([None, self.wide()]))
            return self.one_of(*2 * (lambda: y.chunk(2, -1),), lambda: (y[:, ::2], y[:, 1::2]))

        gate, up = self.one_of(both, lambda: (self.product(x), self.product(x)))[:: self.pick([1, 1, -1])]
        return self.pick([F.silu, F.silu, F.silu, F.gelu])(gate) * self.pick([up, up, up, up.T, gate])

    def wide(self):
        return torch.cat(self.vectors[:2])

    def siblings(self, x):
        step = self.pick([lambda y: y, F.silu, lambda y: y * self.other(), self.step])
        return sum(step(self.product(x)).flip(0) for _ in range(self.pick([2, 3, 4])))


class Blocks(Program):
    """Blocks that each normalise a residual stream and add to it."""

    def outputs(self):
        x, self.has_bias = self.values[-1], self.pick([False, True])
        for _ in range(4):
            x = self.block(x)
        return x, self.pick(self.values[1:])

    def block(self, x):
        def linear(y):
            return self.linear(y, self.matrix(), self.pick([None, *self.vectors]))

        y = self.mostly(lambda: x * (x.square().mean(-1, True) + 0.5).rsqrt(), lambda: self.norm(x))
        y = self.pick([linear, linear, self.gated, lambda y: y])(y)
        y = self.pick([*5 * [lambda y: y], self.step])(self.pick([linear, linear, self.product])(y))
        return self.mostly(
            self.pick([lambda: x + y, lambda: y + x]),
            lambda: self.one_of(lambda: x.T + y, lambda: x.add(y, alpha=2), lambda: x[0] + y, lambda: x - y),
            lambda: self.one_of(lambda: torch.addmm(x, y, self.matrix()), lambda: self.step(x + y)),
        )


def our_linear(x, weight, bias):
    return op.plain_linear(x, weight, bias, "a.db", False, False)


def run_matmul(a, b, extras, numbers, workload, db):
    gemm = named_workload(workload)
    check_operands(replace(gemm, m=a.shape[-2]), [a, b, *extras], numbers)
    return unfused(gemm, a, b, extras, numbers)


def rewritten(run, inputs, choose):
    def marked(*inputs):
        marks.mark([], "a.db", False)
        return run(*inputs)

    module = make_fx(marked, select_decomp_table(), tracing_mode="fake")(*inputs)
    module.graph.eliminate_dead_code()
    post_grad.view_to_reshape(module)
    sums = unstored_sums(module.graph)
    rewrite(module.graph, lambda forms: choose(without_sums(forms, sums)[0], forms), sums)
    module.graph.lint()
    stand_ins = {op.matmul: run_matmul, op.plain_linear: lambda *arguments: F.linear(*arguments[:3])}
    for node in module.graph.nodes:
        node.target = stand_ins.get(node.target, node.target)
    return torch.fx.Interpreter(module).run


@pytest.mark.parametrize(("program", "seed"), [*product([Program], range(20)), *product([Blocks], range(8))])
def test_a_rewritten_graph_is_as_accurate_as_the_original(program, seed):
    torch.manual_seed(seed)
    dtype, pick = (torch.bfloat16, torch.float16)[seed % 2], random.Random(seed).choice
    inputs = [(torch.randn(N, N) / 6).to(dtype) for _ in range(5)], list(torch.randn(3, N).to(dtype))

    def run(matrices, vectors, linear=our_linear):
        return program(seed, matrices, vectors, linear).outputs()

    found = rewritten(run, inputs, lambda best, forms: pick([best, pick(forms)]))(*inputs)
    exact = run(*([each.float() for each in tensors] for tensors in inputs), F.linear)
    for ours, theirs, right in zip(found, run(*inputs, F.linear), exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - right).norm() <= 2 * (theirs - right).norm()


@torch.library.custom_op("tests::triple", mutates_args=["x"])
def triple(x: torch.Tensor) -> None:
    x.mul_(3)


def written_copy(x, w, r):
    copy = x.clone()
    triple(copy)
    return our_linear(x, r, None).flip(1) + our_linear(copy, w, None).flip(0)


def written_after_its_cast(x, w, r):
    wide = r.float()
    triple(r)
    return (our_linear(x, w, None) + wide).to(x.dtype)


def written_term(x, w, r):
    total = r + our_linear(x, w, None)
    triple(r)
    normed = total * (total.square().mean(-1, True) + 0.5).rsqrt()
    return total + our_linear(our_linear(normed, w, None).flip(0), w, None)


def written_before_the_gate(x, w, r):
    both = our_linear(x, w, None)
    triple(x)
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize("run", [written_copy, written_after_its_cast, written_term, written_before_the_gate])
def test_no_read_moves_past_a_write(run):
    """vLLM's passes leave writes in the middle of a graph."""
    inputs = (torch.randn(3, N, N) / 6).bfloat16()
    found = rewritten(run, inputs.unbind(), lambda best, forms: best)(*inputs.clone())
    right = rewritten(run, inputs.unbind(), lambda best, forms: None)(*inputs.clone())
    assert (found - right).norm() < 0.01 * right.norm()
