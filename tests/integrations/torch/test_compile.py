"""Which graphs the pass for `torch.compile` rewrites, and how it lives with the rest of the compiler."""

import copy
import io
import pickle
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config

import tuner.torch
from tests.integrations.torch.compiling import (
    Decoder,
    Graphs,
    Net,
    assert_accurate,
    decoder_workloads,
    linear,
    quietly,
    with_halves,
)
from tests.integrations.torch.stand_in import store
from tuner import Gemm
from tuner.integrations.torch.compile import compiled_products, compiled_workloads, copying
from tuner.integrations.torch.router import BORROWED, NO_RECORD, Router
from tuner.integrations.torch.workloads import Promises

PLAIN = Gemm(8, 64, 64, "bfloat16", b_layout="nk")
RELU = replace(PLAIN, epilogue="relu")
RESIDUAL = replace(PLAIN, epilogue="relu+residual")
QK, QKV = replace(PLAIN, n=192, b_parts="128+64"), replace(PLAIN, n=256, b_parts="128+64+64")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def routed(tmp_path):
    """Gives a copy of a model to `apply`, with a database that has these workloads from M = 1 on."""

    def route(plain, gemms, **options):
        model = copy.deepcopy(plain)
        return model, tuner.torch.apply(model, store(tmp_path / "a.db", gemms, first_m=1), **options)

    return route


class Head(nn.Module):
    """It multiplies outside a linear layer."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64))

    def forward(self, x):
        return (x @ self.weight.T).relu()


def block():
    return Net(lambda self, x: self.a(x).relu() + x, a=linear()).bfloat16()


def rows(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


def at_any_m(*gemms):
    return [gemm.any_m for gemm in gemms]


def test_a_decoder_layer_is_four_products_at_any_size_and_with_large_float16_values(routed):
    plain, gemms, graphs = Decoder().half(), decoder_workloads(16, "float16", constant_b=True), Graphs()
    compiled = torch.compile(routed(plain, gemms, constant_b=True)[0], backend=graphs, dynamic=True)
    for x in (3000 * rows(2, 3, 128, dtype=torch.float16), rows(3, 5, 128, dtype=torch.float16)):
        assert_accurate(compiled(x), plain, x)
    assert len(graphs) == 1 and graphs.workloads() == at_any_m(*gemms)
    assert [name for name in graphs.others() if "attention" not in name] == []


def test_a_layer_stores_its_first_sum_unless_both_users_are_served_with_its_terms(routed):
    plain, x, graphs = Decoder().bfloat16(), rows(2, 4, 128), Graphs()
    storing, (first, projection, *users) = decoder_workloads(8, stores_sum=True), decoder_workloads(8)
    for added, expected in (
        ([*storing, users[0]], storing),
        ([users[1]], [first, *users]),
        ([projection], [first, projection, *users]),
    ):
        assert_accurate(torch.compile(routed(plain, added)[0], backend=graphs)(x), plain, x)
        assert graphs.workloads() == at_any_m(*expected)


def test_the_forms_that_store_one_sum_a_layer_are_the_ones_missed(routed):
    model, applied = routed(Decoder().bfloat16(), decoder_workloads(1, stores_sum=True))
    torch.compile(model, backend=Graphs())(rows(2, 4, 128))
    assert set(applied.misses()) == set(decoder_workloads(8))


def projections():
    """It returns V as it is, as for a new cache."""
    layers = {"q": linear(128), "k": linear(), "v": linear()}
    return Net(lambda self, x: (self.q(x).cumsum(1), self.k(x).cumsum(1), self.v(x)), **layers).bfloat16()


def test_projections_that_need_no_copy_stay_merged_while_all_three_are_not_tuned(routed):
    plain, x, graphs = projections(), rows(8, 64), Graphs()
    model, applied = routed(plain, [QK, PLAIN])
    assert_accurate(torch.compile(model, backend=graphs)(x), plain, x)
    assert graphs.workloads() == at_any_m(QK, PLAIN) and applied.misses() == [QKV]


def test_a_projection_is_copied_only_at_the_sizes_where_that_costs_less_than_its_own_call(
    routed, monkeypatch
):
    monkeypatch.setattr(copying, "_LAUNCH_BYTES", 4 * 128)  # a row's copy moves 128 bytes more than it saves
    plain, graphs = projections(), Graphs()
    model, applied = routed(plain, [QKV, replace(PLAIN, n=128), PLAIN])
    compiled = torch.compile(model, backend=graphs, dynamic=True)
    for m in (4, 5, 2, 8):
        assert_accurate(compiled(x := rows(m, 64)), plain, x)
    assert [[gemm.n for gemm in graphs.workloads(each)] for each in range(len(graphs))] == [
        [256],
        [128, 64, 64],
    ]
    assert applied.misses() == [replace(QK, m=5)]


@pytest.mark.parametrize(("m", "parts"), [(4, ["128+64+64"]), (5, ["128+64", ""])])
def test_recording_lists_the_forms_that_run_on_either_side_of_that_size(routed, monkeypatch, m, parts):
    monkeypatch.setattr(copying, "_LAUNCH_BYTES", 4 * 128)
    plain, x, graphs = projections(), rows(m, 64), Graphs()
    recorded = tuner.torch.record(plain, x, mode="compiled")
    assert [gemm.b_parts for gemm in recorded] == parts
    model, applied = routed(plain, recorded)
    assert_accurate(torch.compile(model, backend=graphs)(x), plain, x)
    assert graphs.workloads() == at_any_m(*recorded) and not applied.misses()


def test_inference_mode_fuses_too(routed):
    model, _ = routed(Net(lambda net, x: net.a(x).relu(), a=linear()).bfloat16(), [RELU])
    with torch.inference_mode():
        torch.compile(model, backend=(graphs := Graphs()))(torch.randn(8, 64).bfloat16())
    assert graphs.workloads() == [RELU.any_m]


def test_the_workloads_are_listed_on_meta_and_the_model_is_left_as_it_was():
    model, x = nn.Sequential(Decoder(), nn.Linear(128, 8)).to("meta", torch.bfloat16), rows(2, 3, 128)
    with quietly():
        counts = compiled_workloads(model, x.to("meta"), Promises(True, False), skip=["1"])
    assert counts == Counter(with_halves(decoder_workloads(6, constant_b=True)))
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_most_fused_form_that_is_served_is_taken_as_the_database_grows(routed, tmp_path):
    plain, x, graphs = block(), rows(8, 64), Graphs()
    model, _ = routed(plain, [replace(PLAIN, m=4)])
    compiled = torch.compile(model, backend=graphs)
    assert torch.equal(compiled(x), plain(x)) and graphs.others() == ["mm", "relu", "add"]
    assert compiled_products(str(tmp_path / "a.db")) == {(RESIDUAL, NO_RECORD): 1}
    for gemm, others in ((PLAIN, ["relu", "add"]), (RELU, ["add"]), (RESIDUAL, [])):
        applied = tuner.torch.apply(model, store(tmp_path / "a.db", [gemm]))
        assert_accurate(compiled(x), plain, x)
        assert (graphs.workloads(), graphs.others()) == (at_any_m(gemm), others)
    applied.undo()
    assert torch.equal(compiled(x), plain(x)) and graphs.others() == ["mm", "relu", "add"]


def test_a_symbolic_m_beyond_the_fused_records_has_a_graph_of_its_own(routed):
    plain, graphs = block(), Graphs()
    compiled = torch.compile(routed(plain, [RESIDUAL, replace(PLAIN, m=50)])[0], backend=graphs, dynamic=True)
    for m in (3, 8, 9, 2, 500):
        assert_accurate(compiled(x := rows(m, 64)), plain, x)
    assert [graphs.workloads(index) for index in range(len(graphs))] == [at_any_m(RESIDUAL), at_any_m(PLAIN)]


def test_a_fused_form_runs_only_where_it_wins_whatever_the_other_products_do(routed, monkeypatch):
    wins = {RELU.any_m: [range(1, 17), range(100, 101)], RESIDUAL.any_m: [range(1, 513)]}
    monkeypatch.setattr(Router, "served", lambda self, gemm, device: wins.get(gemm, []))
    plain = Net(lambda self, x: self.b(self.a(x).relu()), a=linear(), b=block()).bfloat16()
    model, graphs = routed(plain, [RELU])[0], Graphs()
    compiled = torch.compile(model, backend=graphs, dynamic=True)
    for m, count in ((100, 1), (16, 1), (17, 2), (512, 2), (513, 3), (2, 3)):
        assert_accurate(compiled(x := rows(m, 64)), plain, x)
        assert len(graphs) == count
    assert list(map(graphs.workloads, range(3))) == [at_any_m(RELU, RESIDUAL), at_any_m(RESIDUAL), []]
    torch.compiler.reset()
    torch._dynamo.mark_dynamic(x := rows(8, 64), 0, min=2, max=600)
    torch.compile(model, backend=graphs)(x)
    assert graphs.workloads() == at_any_m(RESIDUAL)


def test_a_form_that_wins_at_too_few_sizes_is_a_miss_even_if_it_wins_at_the_traced_one(routed):
    model, applied = routed(block(), [RESIDUAL])
    torch._dynamo.mark_dynamic(x := rows(8, 64), 0, min=2, max=600)
    torch.compile(model, backend=(graphs := Graphs()))(x)
    assert graphs.workloads() == []
    assert applied.misses() == [replace(RESIDUAL, m=9)]


def test_batch_invariance_fuses_nothing_and_never_falls_back_to_pytorch(routed):
    (plain, fused), graphs = (replace(each, batch_invariant=True) for each in (PLAIN, RESIDUAL)), Graphs()
    model, _ = routed(block(), [fused], batch_invariant=True)
    with pytest.raises(RuntimeError, match="has no measured record"):
        torch.compile(model, backend=graphs)(rows(100, 64))
    model, _ = routed(block(), [plain, fused], batch_invariant=True)
    torch.compile(model, backend=graphs)(rows(100, 64))
    assert graphs.workloads() == at_any_m(plain)


def test_only_the_applied_modules_of_a_graph_are_rewritten(routed):
    inner = Net(lambda self, x: self.skipped(self.head(self.a(x))), a=linear(), head=Head(), skipped=Head())
    model, applied = routed(inner.bfloat16(), [PLAIN, RELU], skip=["skipped"])
    outer, graphs = (
        Net(lambda self, x: self.other(self.model(x) @ x.T @ x), model=model, other=Head()),
        Graphs(),
    )
    compiled = torch.compile(outer.bfloat16(), backend=graphs, fullgraph=True)
    compiled(rows(8, 64))
    assert graphs.workloads() == at_any_m(PLAIN, RELU) and graphs.others().count("mm") == 4
    applied.undo()
    compiled(rows(8, 64))
    assert graphs.workloads() == []


def test_a_marked_module_is_copied_and_exported_with_its_own_weights(routed):
    (model, _), x, graphs = routed(Head().bfloat16(), [RELU]), rows(8, 64), Graphs()
    twin = pickle.loads(pickle.dumps(model))
    twin.weight.neg_()
    program = torch.export.export(twin, (x,), dynamic_shapes={"x": {0: torch.export.Dim("rows", max=99)}})
    torch.export.save(program, file := io.BytesIO())
    expected = (x @ -model.weight.T).relu()
    assert torch.equal(twin(x), expected) and torch.equal(torch.export.load(file).module()(x), expected)
    torch.testing.assert_close(torch.compile(twin.forward, backend=graphs)(x), expected)
    assert graphs.workloads() == at_any_m(RELU)


def test_each_graph_between_breaks_is_rewritten_and_a_written_weight_is_not_constant(routed):
    def run(self, x):
        x = self.a(x).relu()
        torch._dynamo.graph_break()
        y = self.b(x).relu()
        self.b.weight.mul_(2)
        return y

    graphs = Graphs()
    model, _ = routed(Net(run, a=linear(), b=linear()).bfloat16(), [RELU], constant_b=True)
    torch.compile(run, backend=graphs)(model, rows(8, 64))
    assert [graphs.workloads(0), graphs.workloads(1)] == [
        at_any_m(replace(RELU, constant_b=True)),
        at_any_m(RELU),
    ]


@torch.enable_grad()
def test_a_training_graph_keeps_what_its_backward_needs(routed):
    plain, graphs = nn.Sequential(block(), Head()).bfloat16(), Graphs()
    model, _ = routed(plain, [PLAIN, RELU, RESIDUAL, replace(PLAIN, b_layout="kn")])
    x = rows(8, 64).requires_grad_()
    compiled = torch.compile(model, backend=graphs)
    found, expected = (torch.autograd.grad(run(x).sum(), [x, *run.parameters()]) for run in (compiled, plain))
    assert all(
        (ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True)
    )
    assert len(graphs.workloads(0)) == 2 and RESIDUAL.any_m not in graphs.workloads(0)
    assert graphs.workloads(1) == []


class Seen(torch._inductor.custom_graph_pass.CustomGraphPass):
    """A user's pass."""

    count = 0

    def __call__(self, graph):
        self.count += 1

    def uuid(self):
        return "seen"


def test_inductor_s_caches_and_a_user_s_pass_are_respected(tmp_path, monkeypatch):
    """The plain layer and the fused one need no generated kernel."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    model, x, seen = Net(lambda self, x: self.a(x), a=linear()).bfloat16(), rows(8, 64), Seen()
    databases = [store(tmp_path / f"{m}.db", [replace(PLAIN, m=m)]) for m in (4, 8)]
    settings = {"use_joint_graph_passes": False, "pattern_matcher": False, "cpp.vec_isa_ok": False}

    def run(database):
        (tmp_path / "a.db").write_bytes(database.read_bytes())
        applied = tuner.torch.apply(model, tmp_path / "a.db")
        torch.compiler.reset()
        counters.clear()
        with config.patch({**settings, "post_grad_custom_post_pass": seen}), quietly():
            torch.testing.assert_close(torch.compile(model)(x), x @ model.a.weight.T)
        products = [reason for _, reason in compiled_products(str(tmp_path / "a.db"))]
        return counters["aot_autograd"]["autograd_cache_hit"], products, len(applied.calls())

    unserved, served = ([BORROWED], 0), ([None], 1)
    assert [run(each) for each in 2 * databases] == [
        (0, *unserved),
        (0, *served),
        (1, *unserved),
        (1, *served),
    ]
    assert seen.count == 2


def test_a_symmetric_record_serves_a_gram_matrix_and_no_layer(routed, launches):
    gram, x = replace(PLAIN, m=64, symmetric=True), torch.randn(64, 64).bfloat16()
    plain = Net(lambda self, x: (y := self.a(x)) @ y.T, a=linear()).bfloat16()
    assert "no record" in routed(plain, [gram])[1].skipped["a"]
    model, _ = routed(plain, [gram.unpromised, gram])
    assert_accurate(torch.compile(model, backend=Graphs())(x), plain, x)
    assert launches == [gram.unpromised, gram]
