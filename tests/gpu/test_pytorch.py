"""Routed layers on the GPU. The data is whole and small, so a right result has PyTorch's bits."""

import copy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tuner
from tests.gpu.unsearched import store_seeds
from tuner.database import Database, Status

pytestmark = pytest.mark.gpu

torch = pytest.importorskip("torch")
models = pytest.importorskip("tests.integrations.torch.models")

N, K, MOST_ROWS = 512, 256, 64
LAYERS = [
    tuner.Gemm(MOST_ROWS, N, K, "bfloat16", b_layout="nk", epilogue="bias"),
    tuner.Gemm(MOST_ROWS, K, N, "bfloat16", b_layout="nk"),
]
PROMISED = [replace(gemm, **{name: True}) for gemm in LAYERS for name in ("constant_b", "batch_invariant")]


def stored(path, gemms, gpu, jobs, first_m=2):
    """Seeds as if they were measured, each for every M from `first_m` up to its own."""
    rule = "wgmma" if gpu.has("wgmma") else "mma"
    possible = {gemm: {} for gemm in gemms if rule == "wgmma" or not gemm.splits_norm}
    assert not store_seeds(path, rule, possible, gpu, jobs)
    with Database(path, create=True) as database:
        for seed in database.records():
            record = replace(seed, status=Status.MEASURED, time_us=1.0, first_m=first_m)
            database.replace_records(seed.gemm, gpu, Status.MEASURED, [record])
    return path


@pytest.fixture(scope="module")
def db(tmp_path_factory, gpu, jobs):
    return stored(tmp_path_factory.mktemp("pytorch") / "records.db", [*LAYERS, *PROMISED], gpu, jobs)


@pytest.fixture(autouse=True)
def exact_sums():
    """cuBLAS may otherwise round the partial sums of a split K."""
    settings = torch.backends.cuda.matmul
    before, settings.allow_bf16_reduced_precision_reduction = (
        settings.allow_bf16_reduced_precision_reduction,
        False,
    )
    torch.manual_seed(0)
    yield
    settings.allow_bf16_reduced_precision_reduction = before


def pair(db, dtype=torch.bfloat16, **options):
    """A routed model, its plain twin, and the `Applied`. It has no operation that Triton would compile."""
    layers = torch.nn.Linear(K, N), torch.nn.Linear(N, K, bias=False)
    plain = models.filled(torch.nn.Sequential(*layers), dtype).cuda()
    model = copy.deepcopy(plain)
    applied = tuner.torch.apply(model, db, **options)
    assert applied.replaced == ["0", "1"], applied
    return model, plain, applied


def rows(*shape, dtype=torch.bfloat16):
    return models.draw(*shape, K, dtype=dtype).cuda()


def routed(applied):
    return {gemm.m for gemm, reason in applied.calls() if reason is None}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_tuned_rows_are_ours_and_the_others_are_misses(db, mode):
    model, plain, applied = pair(db)
    with mode():
        for x in 2 * [rows(2), rows(3, 11), rows(MOST_ROWS), rows(100), rows(0), rows(9, 2).transpose(0, 1)]:
            assert_same(model(x), plain(x))
    assert routed(applied) == {2, 33, MOST_ROWS, 18}, applied.calls()
    assert applied.misses() == [replace(gemm, m=100) for gemm in LAYERS]


@torch.no_grad()
def test_a_data_parallel_replica_runs_with_its_own_weights(db):
    (model, plain, applied), x = pair(db), rows(16)
    (replica,) = torch.nn.parallel.replicate(model, [0], detach=True)
    replica[1].weight = torch.nn.Parameter(-plain[1].weight)
    assert_same(replica(x), -plain(x))
    assert routed(applied) == {16}, applied.calls()


@pytest.mark.parametrize("options", [{}, {"constant_b": True}])
@torch.no_grad()
def test_a_captured_model_follows_its_input(db, options):
    (model, plain, applied), x, graph = pair(db, **options), rows(16), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(3):
        x.copy_(rows(16))
        graph.replay()
        assert_same(y, plain(x))
    assert routed(applied) == {16}, applied.calls()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_results_and_gradients_are_pytorch_s_also_under_autocast(db, dtype):
    (model, plain, applied), x = pair(db, dtype), rows(2, 8, dtype=dtype).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
        results = {each: each(x) for each in (model, plain)}
    assert_same(*([y, *torch.autograd.grad(y.sum(), [x, *each.parameters()])] for each, y in results.items()))
    assert routed(applied) == {16}, applied.calls()


def test_autocast_casts_a_weight_once_and_drops_its_promise(db):
    (model, _, applied), x = pair(db, torch.float32, constant_b=True), rows(16)
    with torch.autocast("cuda", torch.bfloat16):
        first = model(x)
        model[1].weight.data.zero_()  # unseen only if the cast is kept, as it is for PyTorch's own layers
        assert_same(model(x), first)
    assert applied.calls() == [(replace(gemm, m=16), None) for gemm in LAYERS]


@torch.no_grad()
def test_an_invariant_row_has_the_same_bits_at_every_m(db):
    model, plain, applied = pair(db, batch_invariant=True)
    x = torch.randn(300, K, device="cuda", dtype=torch.bfloat16)
    whole = model(x)
    assert (whole - plain(x)).float().norm() < 0.01 * whole.float().norm()
    for m in (1, 7, MOST_ROWS, 129):
        assert_same(model(x[:m]), whole[:m])
    assert routed(applied) == {1, 7, MOST_ROWS, 129, 300}


@pytest.mark.parametrize("graphs", [False, True], ids=["inductor", "its cuda graphs"])
@torch.no_grad()
def test_a_compiled_model_serves_every_m(db, graphs):
    torch.compiler.reset()
    model, plain, applied = pair(db, constant_b=True)
    options = {"compile_threads": 1, "triton.cudagraphs": graphs}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options=options)
    for m in 3 * (5, 40, 100):
        x = rows(m)
        assert_same(compiled(x), plain(x))
    assert routed(applied) == {5, 40}, applied.calls()


LOADING = """
import sys, torch, tuner
used = tuner.torch.use(sys.argv[1])
x, expected = torch.load(sys.argv[3])
assert torch.equal(torch.export.load(sys.argv[2]).module()(x), expected)
assert [reason for _, reason in used.calls()] == [None, None], used.calls()
"""


@torch.no_grad()
def test_a_saved_program_runs_in_another_process(db, tmp_path):
    (model, plain, _), x = pair(db), rows(7)
    program = torch.export.export(model, (rows(3),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    files = [shutil.copy(db, tmp_path), tmp_path / "model.pt2", tmp_path / "io.pt"]
    torch.export.save(program, files[1])
    torch.save((x, plain(x)), files[2])
    command, root = [sys.executable, "-c", LOADING, *files], Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root, timeout=120)
    assert done.returncode == 0, done.stderr


def test_the_manual_s_examples_run(tmp_path, monkeypatch, gpu, jobs):
    from tests.integrations.torch.manual import follow_the_manual

    torch.compiler.reset()
    monkeypatch.chdir(tmp_path)
    follow_the_manual(
        lambda path, gemms: stored(path, gemms, gpu, jobs), "cuda", monkeypatch, backend="aot_eager"
    )
