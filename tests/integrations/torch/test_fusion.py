"""What the pass for `torch.compile` makes of a graph, when every workload is tuned."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.integrations.torch.compiling import Graphs, Net, Norm, assert_accurate, linear, vector
from tuner import Gemm
from tuner.integrations.torch.compile import compiled_workloads, mark
from tuner.integrations.torch.forward import Forward
from tuner.integrations.torch.layers import layers_of
from tuner.integrations.torch.router import Router
from tuner.integrations.torch.workloads import Promises

NORM = "rms_norm+col_scale(bfloat16)"


@pytest.fixture
def fused(db, monkeypatch):
    """Compiles a model, checks its results, and gives its graphs."""
    monkeypatch.setattr(Router, "served", lambda self, gemm, device: [range(1, 2**31)])
    torch.compiler.reset()

    def compiled(plain, *inputs, **promises):
        model, graphs = copy.deepcopy(plain.bfloat16()), Graphs()
        inputs = [each.bfloat16() for each in inputs or [torch.randn(2, 3, 64)]]
        layers, promises = layers_of(model, ()), Promises(promises.get("constant_b", False), False)
        for layer in layers:
            if not layer.obstacle:
                Forward(layer.module, str(db), promises, has_records=True)
        mark(layers, str(db), promises)
        with torch.no_grad():
            assert_accurate(torch.compile(model, backend=graphs, fullgraph=True)(*inputs), plain, *inputs)
        return graphs

    return compiled


def new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def branches(cases, **members):
    """A model that gives each case its own layers and input, so that one graph checks them all."""
    nets = nn.ModuleList(Net(run, **copy.deepcopy(members)) for run in cases)
    model = Net(lambda self, *inputs: [self.nets[i](x) for i, x in enumerate(inputs)], nets=nets)
    return model, *(torch.randn(2, 3, 64) for _ in cases)


def test_steps_are_spelt_as_a_user_would_tune_them(fused):
    cases = {
        lambda self, x: F.gelu(self.a(x)): "bias+gelu",
        lambda self, x: F.gelu(self.a(x), approximate="tanh"): "bias+gelu_tanh",
        lambda self, x: new_gelu(self.a(x)): "bias+gelu_tanh",
        lambda self, x: 0.5 * ((y := self.a(x)) * (1 + torch.erf(y / math.sqrt(2)))): "bias+gelu",
        lambda self, x: F.silu(self.a(x)): "bias+silu",
        lambda self, x: (y := self.a(x)).sigmoid() * y: "bias+silu",
        lambda self, x: (y := self.a(x)) * (1.702 * y).sigmoid(): "bias+mul(x,sigmoid(mul(x,1.702)))",
        lambda self, x: self.a(x).relu_().square(): "bias+relu+mul(x,x)",
        lambda self, x: F.relu6(self.a(x)): "bias+relu+min(x,6.0)",
        lambda self, x: F.leaky_relu(self.a(x), 0.5): "bias+select(lt(0.0,x),x,mul(x,0.5))",
        lambda self, x: x + self.w * self.a(x): "bias+col_scale(bfloat16)+residual",
        lambda self, x: self.a(x) * x[..., :1] + self.w: "bias+row_scale(bfloat16)+bias",
        lambda self, x: x - self.a(x).view(6, 64).view(2, 3, 64): "bias+sub(matrix(t1,bfloat16),x)",
    }
    graphs = fused(*branches(cases, a=linear(bias=True), w=vector()))
    assert [gemm.epilogue for gemm in graphs.workloads()] == list(cases.values())
    assert not graphs.others()


def test_a_value_that_others_need_or_that_no_step_can_read_ends_the_steps(fused):
    cases = {
        lambda self, x: (y := self.a(x).relu(), y + x): "relu",
        lambda self, x: self.a(x).softmax(-1): "",
        lambda self, x: self.a(x).float().square().mean(-1): "",
        lambda self, x: self.a(x) + x[0]: "",
        lambda self, x: self.a(x).view(2, 6, 32) + self.w[:32]: "",
        lambda self, x: self.a(x).add(x, alpha=2): "",
        lambda self, x: F.layer_norm(self.a(x) + x, [64]): "residual",
    }
    workloads = fused(*branches(cases, a=linear(), w=vector())).workloads()
    assert [(gemm.epilogue, gemm.out_dtype) for gemm in workloads] == [
        (each, "bfloat16") for each in cases.values()
    ]


def test_a_cast_is_absorbed_where_pytorch_would_store_its_result(fused):
    cases = [
        lambda self, x: self.a(x).float(),
        lambda self, x: (x.float().cumsum(-1) + self.a(x)).softmax(-1),
    ]
    workloads = fused(*branches(cases, a=linear())).workloads()
    assert [(gemm.epilogue, gemm.out_dtype) for gemm in workloads] == [
        ("", "float32"),
        ("residual", "float32"),
    ]


def test_swiglu_comes_from_one_weight_or_from_two(fused):
    def gated(gate, up):
        return F.silu(gate) * up

    cases = {
        lambda self, x: gated(*self.both(x).chunk(2, -1)): ("bias+swiglu", ""),
        lambda self, x: gated(*self.both(x).split([64, 64], 2)) + x: ("bias+swiglu+residual", ""),
        lambda self, x: gated((y := self.both(x))[..., :64], y[..., 64:]): ("bias+swiglu", ""),
        lambda self, x: gated(*self.both(x).chunk(2, -1)[::-1]): ("bias", ""),
        lambda self, x: gated((y := self.both(x))[..., ::2], y[..., 1::2]): ("bias", ""),
        lambda self, x: gated(*self.both(x).chunk(2, 0)): ("bias", ""),
        lambda self, x: self.up(x) * F.silu(self.gate(x)) * self.w: (
            "bias+swiglu+col_scale(bfloat16)",
            "64+64",
        ),
        lambda self, x: F.gelu(self.gate(x)) * self.up(x): ("bias", "64+64"),
    }
    layers = {"both": linear(128, bias=True), "gate": linear(bias=True), "up": linear(bias=True)}
    workloads = fused(*branches(cases, **layers, w=vector())).workloads()
    assert [(gemm.epilogue, gemm.b_parts) for gemm in workloads] == list(cases.values())


@torch.library.custom_op("tests::flat_sum", mutates_args=[])
def flat_sum(x: torch.Tensor) -> torch.Tensor:
    """Like many kernels, it takes its argument to be dense."""
    return x.as_strided([x.numel()], [1]).cumsum(0)


flat_sum.register_fake(lambda x: x.new_empty(x.numel()))


def test_projections_are_merged_and_one_that_must_keep_its_strides_is_copied(fused):
    def attention(self, x):
        return self.k(x).cumsum(1), self.q(x).cumsum(1), self.v(x).cumsum(1)

    cases = [
        attention,
        lambda self, x: (self.q(x).cumsum(1), self.k(x).cumsum(1), self.v(x).transpose(0, 1)),
        lambda self, x: (self.k(x).cumsum(1), self.v(x).as_strided((6, 8), (32, 1)).cumsum(1)),
        lambda self, x: (self.q(x).cumsum(1), flat_sum(self.k(x))),
        lambda self, x: (y := self.k(x), F.linear(x, y.flatten(0, 1)).cumsum(1)),
    ]
    graphs = fused(*branches(cases, q=linear(128, bias=True), k=linear(bias=True), v=linear(bias=True)))
    assert [gemm.b_parts for gemm in graphs.workloads()] == [*2 * ["128+64+64"], "64+64", "128+64", "", ""]
    assert [name for name in graphs.others() if name != "cumsum"] == 3 * ["clone"]


def test_a_norm_is_a_prologue_if_one_product_takes_all_of_its_result(fused):
    def normed(x):
        return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.5)

    cases = {
        lambda self, x: self.a(self.norm(x)): NORM,
        lambda self, x: self.a(F.rms_norm(x, [64], self.w)): NORM,
        lambda self, x: self.a(torch.ops.aten._fused_rms_norm(x, [64], self.w, 0.5)[0]): NORM,
        lambda self, x: self.a(F.rms_norm(x, [64]).view(6, 64)): "rms_norm",
        lambda self, x: self.a(x / (0.5 + (x * x).mean(2, True)).sqrt()): "rms_norm",
        lambda self, x: self.a((normed(x) * (1 + self.w.float())).type_as(x)): (
            "rms_norm+mul(x,add(column(a_t1,bfloat16),1.0))"
        ),
        lambda self, x: self.a(self.norm(x[:, :1])[:, -1:]): NORM,
        lambda self, x: self.a(self.norm(x[:, :1])[:, -1]): NORM,
        lambda self, x: self.a(self.norm(x)[:, -1:]): "",
        lambda self, x: (y := self.norm(x), self.a(y)): "",
        lambda self, x: self.a(F.rms_norm(x, [3, 64])): "",
        lambda self, x: self.a(F.rms_norm(x.view(2, 3, 2, 32), [32]).flatten(2)): "",
        lambda self, x: self.a(x * torch.rsqrt(x.cos().pow(2).mean(-1, True) + 0.5)): "",
    }
    workloads = fused(*branches(cases, a=linear(), norm=Norm(), w=vector())).workloads()
    assert [gemm.a_prologue for gemm in workloads] == list(cases.values())


def test_every_other_residual_sum_is_stored_and_any_that_has_a_third_use(fused):
    def blocks(self, x, count):
        sums = [x]
        for _ in range(count):
            sums.append(sums[-1] + self.b(self.a(self.norm(sums[-1])).flip(1)))
        return sums

    cases = [lambda self, x: blocks(self, x, 5)[-1], lambda self, x: blocks(self, x, 2)[1:]]
    workloads = fused(*branches(cases, a=linear(), b=linear(), norm=Norm())).workloads()
    pair, stored = [NORM, "", f"residual+{NORM}", "residual+residual"], [NORM, "residual"]
    assert [gemm.a_prologue + gemm.epilogue for gemm in workloads] == 2 * pair + 3 * stored


def test_products_outside_linear_layers_are_ours_and_only_parameters_are_constant(fused):
    cases = {
        lambda self, x: (x @ self.w).relu(): "kn epilogue=relu constant_b",
        lambda self, x: F.linear(x, self.w, self.w[0]): "nk epilogue=bias constant_b",
        lambda self, x: torch.addmm(x[1], x[0], self.w, beta=0.5, alpha=2): "kn epilogue=addend constant_b",
        lambda self, x: x @ (2 * self.w): "kn",
        lambda self, x: x[0].T @ x[1]: "kn a_layout=km",
        lambda self, x: x @ x.mT * 0.125: "nk batch=2 epilogue=mul(x,0.125) symmetric",
    }
    workloads = fused(*branches(cases, w=nn.Parameter(torch.randn(64, 64))), constant_b=True).workloads()
    assert [str(gemm).partition("bfloat16 ")[2] for gemm in workloads] == list(cases.values())


def test_integers_keep_their_arithmetic_and_a_batch_is_no_part_of_a_plain_product(fused):
    cases = [
        lambda self, x: self.a(x) * torch.full([64], 1.75, dtype=torch.int32),
        lambda self, x: x.cos() * ((large := 100 * (self.w[0] > 0).char()) @ large)[0],
        lambda self, x: (x @ self.w[0].T).cumsum(1) + (x @ self.w.mT).cumsum(1),
    ]
    graphs = fused(*branches(cases, a=linear(), w=nn.Parameter(torch.randn(2, 64, 64))))
    assert [(gemm.dtype, gemm.n, gemm.batch) for gemm in graphs.workloads()] == [
        ("bfloat16", 64, batch) for batch in (1, 1, 2)
    ]


def test_a_float8_product_takes_its_scales_and_what_follows(fused):
    def scaled(self, x, by_row=False):
        a, b = (each.to(torch.float8_e4m3fn) for each in (x[0], self.w))
        scales = (x[1, :, :1], self.w[:1]) if by_row else (x[1, 0, 0], self.w[0, 0])
        return (
            torch._scaled_mm(a, b.T, *(each.float().contiguous() for each in scales), out_dtype=x.dtype)
            + x[1]
        )

    model = Net(scaled, w=nn.Parameter(torch.randn(64, 64)))
    gemm = Gemm(1, 64, 64, "e4m3", b_layout="nk", out_dtype="bfloat16", epilogue="scale+scale+residual")
    assert fused(model).workloads() == [gemm]
    inputs = torch.empty(2, 3, 64, dtype=torch.bfloat16, device="meta"), True
    (listed,) = compiled_workloads(model.to("meta"), inputs, Promises(False, False))
    assert listed == replace(gemm, m=3, epilogue="row_scale+col_scale+residual")


def test_a_product_with_its_own_transpose_is_symmetric(fused):
    cases = {
        lambda self, x: (y := self.a(x)) @ y.mT: ("mk", 2, ""),
        lambda self, x: (y := self.a(x).flatten(0, 1)).T @ y: ("km", 1, ""),
        lambda self, x: torch.addmm(self.w, (y := self.a(x)[1]).T, y, beta=2, alpha=3): ("km", 1, "addend"),
        lambda self, x: (y := self.a(x[0])) @ y.T: ("mk", 1, ""),
        lambda self, x: (y := self.a(x[0]).relu()).T @ y: ("km", 1, ""),
        lambda self, x: (y := self.a(x)[0]).clone() @ y.add_(1).T: None,
        lambda self, x: (y := self.a(x)[0]) @ torch._neg_view(y).T: None,
        lambda self, x: (y := self.a(x))[0] @ y[1].T: None,
        lambda self, x: (y := self.a(x)[0, :, :3]) @ y: None,
        lambda self, x: (y := self.a(x)[0])[:2] @ y.T: None,
    }
    graphs = fused(*branches(cases, a=linear(), w=nn.Parameter(torch.randn(64, 64))))
    found = [(g.a_layout, g.batch, g.epilogue) if g.symmetric else None for g in graphs.workloads()[1::2]]
    assert found == list(cases.values())
