"""Experts through `tuner.torch` and `Kernels`. Their records are seeds, since no time is compared."""

import copy
from dataclasses import replace

import pytest

import tuner
from tests.gpu.test_pytorch import stored
from tests.gpu.unsearched import store_seeds
from tests.support.layers import FAULTS
from tuner.compiler.nvrtc import compile_cuda
from tuner.plan import Call, Kernel, Launch, Plan, Scalar
from tuner.runtime.launcher import LoadedKernel
from tuner.runtime.values import dense_values
from tuner.workload import A, B

pytestmark = pytest.mark.gpu

torch = pytest.importorskip("torch")
calls = pytest.importorskip("tests.support.expert_calls")
compiling = pytest.importorskip("tests.integrations.torch.compiling")

RULES = pytest.mark.parametrize("rule", ["wgmma", "mma"])
# Each family's ways to sort, with tokens at which they are a choice.
SORTS = pytest.mark.parametrize(
    ("rule", "sort_kernels", "tokens"),
    [("wgmma", 0, 2), ("wgmma", 1, 2), ("wgmma", 2, 1026), ("mma", 1, 2), ("mma", 2, 1026)],
)
# It lets its successor start at once, and copies only much later.
_LATE_COPY = """
extern "C" __global__ void copy_late(int* to, const int* from, int count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < 10000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad(), torch._inductor.config.patch(compile_threads=1), compiling.quietly():
        yield
    torch.cuda.empty_cache()


@pytest.fixture
def serving(tmp_path, gpu, jobs):
    def load(gemm, rule, **decisions):
        if rule == "wgmma" and not gpu.has("wgmma"):
            pytest.skip("needs Hopper")
        assert not store_seeds(tmp_path / "a.db", rule, {gemm: decisions}, gpu, jobs)
        return tuner.load(tmp_path / "a.db", allow_predicted=True)

    return load


@pytest.fixture
def assert_waits(hopper, gpu):
    """Checks that a call sees the new values of a tensor that the kernel before it writes."""
    arguments = Scalar("a", Call.a, 64), Scalar("b", Call.b, 64), Scalar("m", Call.m)
    step = Launch("copy_late", (1, 1, 1), (256, 1, 1), arguments)
    writer = LoadedKernel(Kernel(compile_cuda(_LATE_COPY, gpu.arch).cubin, Plan((step,))), 0)

    def assert_waits(gemm, run, late, new):
        variables = dense_values(gemm, gpu.multiprocessors, {A: late.data_ptr(), B: new.data_ptr()})
        before, stream = run(), torch.cuda.current_stream()  # a first launch is too slow to overtake anything
        assert writer.launch(variables | {"m": late.nbytes // 4}, stream.cuda_stream) is None
        behind = run()
        stream.synchronize()
        assert torch.equal(behind, run()) and not torch.equal(behind, before)

    return assert_waits


def captured(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return graph, result


def planted(tokens):
    """The ids are (1, 3) and (3, 1) in turn, and no expert has NaN."""
    x, _, _, *routes = calls.planted(FAULTS["empty experts"], "cuda")
    x, factors, ids = (each.repeat(tokens // 2, 1) for each in (x, *routes))
    w1 = torch.eye(64).to(x).repeat(4, 1, 1)
    return x, w1, w1 * torch.arange(1, 5).to(x).view(4, 1, 1), factors.float(), ids.int()


def assert_rows(found, first, second):
    assert found.tolist() == [[first] * 64, [second] * 64] * (len(found) // 2)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_models_logits_are_right_eager_and_compiled(tmp_path, gpu, jobs, name):
    """The compiled layer goes back to PyTorch for the longer text."""
    models = pytest.importorskip("tests.support.expert_models")
    plain, gemm = models.small_model(name).cuda(), calls.workload(models.MODELS[name][1], tokens=64)
    model, short, long = copy.deepcopy(plain), *(torch.randint(64, (2, n), device="cuda") for n in (3, 200))
    applied = tuner.torch.apply(model, stored(tmp_path / "a.db", [gemm], gpu, jobs))
    models.assert_right_logits(models.logits(model, short), plain, short)
    model.model.layers[0].mlp.compile(fullgraph=True)
    for tokens in short, long:
        models.assert_right_logits(models.logits(model, tokens), plain, tokens)
    ours = [(each, each.count) for each, reason in applied.calls() if reason is None]
    assert ours == [(replace(gemm, m=6), 2)] and replace(gemm, m=400) in applied.misses()


def test_a_checkpoint_of_gpt_oss_runs_on_its_packed_weights_eager_and_compiled(tmp_path, gpu, jobs):
    """The longer text borrows the record. transformers' own reading of the checkpoint is the reference."""
    transformers = pytest.importorskip("transformers")
    from tests.support import expert_checkpoints, expert_models

    expert_checkpoints.saved_gpt_oss(tmp_path, {"quant_method": "mxfp4"})
    plain, model = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config).cuda()
        for config in (transformers.Mxfp4Config(dequantize=True), tuner.torch.packed_mxfp4())
    )
    gemm = calls.workload(expert_checkpoints.GPT_OSS_LAYER, "mxfp4", tokens=64)
    applied = tuner.torch.apply(model, stored(tmp_path / "a.db", [gemm], gpu, jobs))
    short, long = (torch.randint(250, (2, n), device="cuda") for n in (12, 100))
    for tokens in short, long:
        expert_models.assert_right_logits(expert_models.logits(model, tokens), plain, tokens)
    model.model.layers[0].mlp.compile(fullgraph=True)
    expert_models.assert_right_logits(expert_models.logits(model, short), plain, short)
    found = {(each.m, each.count, reason) for each, reason in applied.calls() if each.experts}
    assert found == {(24, 4, None), (200, 2, None)}


def test_a_grouped_product_has_pytorchs_bits_eager_compiled_and_replayed(tmp_path, gpu, jobs):
    def run(self, a, offs):
        return torch._grouped_mm(a, self.stack.mT, offs)

    stack, a = (torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in ((4, 128, 64), (40, 64)))
    model, gemm = compiling.Net(run, stack=torch.nn.Parameter(stack)), tuner.Gemm(40, 128, 64, "bfloat16")
    gemm, offs = replace(gemm, b_layout="nk", experts=4), a.new_tensor([0, 3, 3, 40], dtype=torch.int32)
    applied = tuner.torch.apply(model, stored(tmp_path / "a.db", [gemm], gpu, jobs))
    for each in model, torch.compile(model, fullgraph=True):
        assert torch.equal(each(a, offs), run(model, a, offs))
    graph, found = captured(lambda: model(a, offs))
    offs.copy_(torch.tensor([17, 17, 39, 40]))
    graph.replay()
    assert torch.equal(found, run(model, a, offs))
    assert [(each, each.count, reason) for each, reason in applied.calls()] == [(gemm, 4, None)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_operator_can_be_captured_without_a_record(tmp_path, hopper, gpu, jobs, dtype):
    db = str(stored(tmp_path / "a.db", [tuner.Gemm(64, 64, 64)], gpu, jobs))
    *floats, factors, ids = planted(2)
    x, w1, w2 = (each.to(getattr(torch, dtype)) for each in floats)
    key = calls.workload(calls.PLANTED._replace(dtype=dtype)).key
    graph, found = captured(lambda: torch.ops.tuner.matmul(x, w1.mT, [w2.mT, ids, factors], [], key, db))
    ids -= 1
    graph.replay()
    assert_rows(found, 6, 20)


@SORTS
def test_routings_that_others_got_wrong(serving, rule, sort_kernels, tokens):
    """The output holds NaN, and so does the memory that the workspace comes from."""
    most = 1025 if sort_kernels else tokens
    kernels = serving(calls.workload(calls.PLANTED, tokens=most), rule, sort_kernels=sort_kernels)
    for name, fault in FAULTS.items():
        if len(fault.ids) > most:
            continue
        x, w1, w2, factors, ids = calls.planted(fault, "cuda")
        out = torch.full_like(x, torch.nan)
        torch.cuda.empty_cache()
        [torch.full((size,), torch.nan, device="cuda") for size in (1 << 17, 1 << 22)]
        kernels.experts(x, w1, w2, factors, ids, activation="relu", out=out)
        numbers = ~(sums := x.new_tensor(fault.sums)).isnan()
        assert torch.equal(out[numbers], sums[numbers, None].expand(-1, 64)), name
    assert kernels.experts(x[:0], w1, w2, factors[:0], ids[:0], activation="relu").shape == (0, 64)


@pytest.mark.parametrize(("ends", "rows"), [((0, 3, 3, 5), (16, 16, 16, 32, 32)), ((0, 0, 0, 0), ())])
@RULES
def test_rows_past_the_last_group_are_neither_used_nor_written(serving, rule, ends, rows):
    kernels = serving(tuner.Gemm(6, 16, 8, "bfloat16", b_layout="nk", experts=4), rule)
    a, out = torch.ones(6, 8, device="cuda").bfloat16(), torch.full((6, 16), -1, device="cuda").bfloat16()
    a[len(rows) :] = torch.nan
    b = a.new_ones(4, 16, 8) * torch.arange(1, 5, device="cuda").view(4, 1, 1)
    kernels.grouped_mm(a, b.mT, a.new_tensor(ends, dtype=torch.int32), out=out)
    assert out.tolist() == [[each] * 16 for each in (*rows, *[-1] * (6 - len(rows)))]


@SORTS
def test_a_graph_replays_any_routing(serving, rule, sort_kernels, tokens):
    kernels = serving(calls.workload(calls.PLANTED, tokens=tokens), rule, sort_kernels=sort_kernels)
    *_, ids = arguments = planted(tokens)
    graph, found = captured(lambda: kernels.experts(*arguments, activation="relu"))
    graph.replay()
    assert_rows(found, 10, 28)
    ids -= 1
    for _ in range(2):
        found.fill_(torch.nan)
        graph.replay()
        assert_rows(found, 6, 20)


@SORTS
def test_nothing_but_weights_is_read_before_the_kernel_before_ends(
    serving, assert_waits, rule, sort_kernels, tokens
):
    gemm = calls.workload(calls.PLANTED._replace(has_bias=True), tokens=tokens, constant_b=True)
    kernels = serving(gemm, rule, sort_kernels=sort_kernels, dependent_launch=1)
    x, w1, w2, *others = planted(tokens)
    others += [x.new_zeros(4, 64) for _ in range(2)]
    torch.cuda.synchronize()

    def run():
        return kernels.experts(x, w1, w2, *others, activation="relu", constant_b=True)

    for late in x, *others:
        assert_waits(gemm, run, late, late + 1 if late.is_floating_point() else late - 1)


@RULES
def test_the_ends_of_groups_are_not_read_before_the_kernel_before_ends(serving, assert_waits, rule):
    gemm = tuner.Gemm(40, 64, 64, "bfloat16", b_layout="nk", experts=4, constant_b=True)
    kernels, (a, _, b, *_) = serving(gemm, rule, dependent_launch=1), planted(40)
    offs, new = (a.new_tensor(ends, dtype=torch.int32) for ends in ([0, 3, 3, 40], [17, 17, 39, 40]))
    torch.cuda.synchronize()
    assert_waits(gemm, lambda: kernels.grouped_mm(a, b.mT, offs, constant_b=True), offs, new)


@pytest.mark.parametrize(
    ("experts", "top_k", "width", "tokens"), [(8, 8, 64, 37_450), (75, 2, 2048, 3)], ids=["pairs", "weights"]
)
@RULES
def test_elements_past_int32(serving, rule, experts, top_k, width, tokens):
    """Only the last experts are used, and the others hold NaN."""
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    layer = calls.PLAIN._replace(experts=experts, top_k=top_k, hidden=7168, width=width)
    kernels, first = serving(calls.workload(layer, tokens=tokens), rule), experts - top_k
    x = torch.randn(tokens, layer.hidden, dtype=torch.bfloat16, device="cuda")
    w1, w2 = (x.new_full((experts, *sizes), torch.nan) for sizes in ((2 * width, 7168), (7168, width)))
    for each in w1, w2:
        each[first:].normal_(std=each.shape[-1] ** -0.5)
    factors = torch.rand(tokens, top_k, device="cuda")
    found = kernels.experts(x, w1, w2, factors, (ids := factors.argsort()) + first)
    for rows in slice(64), slice(-64, None):
        calls.assert_near(
            found[rows], calls.result_of(x[rows], w1[first:], w2[first:], factors[rows], ids[rows])
        )
    assert found.isfinite().all()
