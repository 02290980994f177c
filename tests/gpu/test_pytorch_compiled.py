"""Compiled models on the GPU, against float32. Their records are seeds, since no time is compared."""

import copy
from dataclasses import replace

import pytest

import tuner
from tests.gpu.test_pytorch import stored
from tuner.workload.split_norm import halves_of

pytestmark = pytest.mark.gpu

torch = pytest.importorskip("torch")
compiling = pytest.importorskip("tests.integrations.torch.compiling")
F = torch.nn.functional

MOST_ROWS = 64
DECODERS = {dtype: compiling.decoder_workloads(MOST_ROWS, dtype) for dtype in ("bfloat16", "float16")}
ENCODER = [
    tuner.Gemm(MOST_ROWS, 384, 128, "bfloat16", b_layout="nk", epilogue="bias", b_parts="128+128+128"),
    tuner.Gemm(MOST_ROWS, 128, 128, "bfloat16", b_layout="nk", epilogue="bias+gelu+residual"),
]
FLOAT8 = tuner.Gemm(
    MOST_ROWS, 128, 128, "e4m3", b_layout="nk", out_dtype="bfloat16", epilogue="row_scale+col_scale+silu"
)
UNALIGNED = tuner.Gemm(MOST_ROWS, 1001, 128, "bfloat16", b_layout="nk")


@pytest.fixture(scope="module")
def db(tmp_path_factory, gpu, jobs):
    gemms = [replace(gemm, constant_b=True) for each in DECODERS.values() for gemm in each]
    gemms += [*ENCODER, UNALIGNED, *([FLOAT8] if gpu.has("float8") else [])]
    return stored(tmp_path_factory.mktemp("compiled") / "records.db", gemms, gpu, jobs, first_m=1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
        yield


def served(db, plain, inputs, constant_b=False, **options):
    """Checks a routed, compiled copy on each input, and gives the workloads that our kernels ran."""
    model = copy.deepcopy(plain)
    applied = tuner.torch.apply(model, db, constant_b=constant_b)
    compiled = torch.compile(model, fullgraph=True, **options)
    with compiling.quietly():
        for x in inputs:
            compiling.assert_accurate(compiled(x), plain, x)
    return {gemm.any_m for gemm, reason in applied.calls() if reason is None}


def rows(*shape, dtype="bfloat16"):
    return torch.randn(*shape, 128, dtype=getattr(torch, dtype), device="cuda")


@pytest.mark.parametrize(
    ("dtype", "scale", "shapes", "options"),
    [
        ("bfloat16", 1, [(2, 3), (4, 16), (3, 100)], {"dynamic": True}),
        ("bfloat16", 1, 4 * [(16, 1)], {"mode": "reduce-overhead"}),
        ("bfloat16", 1, 4 * [(1, 1)], {"mode": "max-autotune"}),
        ("float16", 3000, [(2, 8)], {}),
    ],
    ids=["dynamic", "graphs", "max-autotune", "large float16"],
)
def test_decoder_layers_are_four_products_each(db, dtype, scale, shapes, options):
    plain = torch.nn.Sequential(compiling.Decoder(), compiling.Decoder()).to("cuda", getattr(torch, dtype))
    inputs = [scale * rows(*shape, dtype=dtype) for shape in shapes]
    expected = {replace(gemm, m=1, constant_b=True) for gemm in DECODERS[dtype]}
    assert served(db, plain, inputs, constant_b=True, **options) == expected


def test_norms_are_split_at_the_tuned_m_and_nan_stays_in_its_rows(tmp_path, gpu, jobs):
    if not gpu.has("wgmma"):
        pytest.skip("needs Hopper")
    qkv, output, gated, down = whole = compiling.decoder_workloads(MOST_ROWS, constant_b=True)
    halves = [replace(each, m=16) for each in (*halves_of(output, gated), *halves_of(down, qkv))]
    db = stored(tmp_path / "db", whole + halves, gpu, jobs, first_m=1)
    plain = torch.nn.Sequential(compiling.Decoder(), compiling.Decoder()).to("cuda", torch.bfloat16)
    inputs = [3000 * rows(2, 7), rows(3, 5), rows(4, 16)]
    assert served(db, plain, inputs, True, dynamic=True) == {each.any_m for each in whole + halves}
    tuner.torch.apply(plain, db, constant_b=True)
    compiled, x = torch.compile(plain, mode="reduce-overhead"), rows(16, 1)
    clean = [compiled(x).clone() for _ in range(3)]
    x[11:] = torch.nan
    assert all(torch.equal(compiled(x)[:11], each[:11]) for each in clean)


def test_biases_come_in_parts_and_an_untuned_m_is_pytorch_s(db):
    def run(self, x):
        heads = (each(x).unflatten(-1, (2, 64)).transpose(1, 2) for each in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(F.layer_norm(F.gelu(self.o(attended)) + x, [128]))

    layers = {name: compiling.linear(128, 128, bias=True) for name in "qkvo"}
    plain = compiling.Net(run, **layers, head=compiling.linear(1001, 128)).to("cuda", torch.bfloat16)
    assert served(db, plain, [rows(4, 16)]) == {gemm.any_m for gemm in (*ENCODER, UNALIGNED)}
    unpadded = {"shape_padding": False}  # Inductor's own padding shows in the output's strides
    assert not served(db, plain, [rows(16, 128)], dynamic=False, options=unpadded)


def test_a_float8_product_absorbs_its_activation(db, gpu):
    if not gpu.has("wgmma"):
        pytest.skip("PyTorch's scales by row need Hopper")

    def run(self, x):
        a, b = x.to(torch.float8_e4m3fn), self.weight.to(torch.float8_e4m3fn)
        if x.dtype == torch.float32:
            return F.silu(a.float() @ b.float().T * x[:, :1] * self.weight[:1])
        scales = x[:, :1].float(), self.weight[:1].float()
        return F.silu(torch._scaled_mm(a, b.T, *scales, out_dtype=x.dtype))

    plain = compiling.Net(run, weight=torch.nn.Parameter(rows(128)))
    assert served(db, plain, [rows(32)]) == {FLOAT8.any_m}
