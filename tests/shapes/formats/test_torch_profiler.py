import gzip
import json
import random

import pytest
import torch
from torch.nn.functional import linear

from tests.shapes.writers import event, torch_arguments, trace
from tuner.shapes.formats.pytorch.labels import without_broken_labels
from tuner.workload import Gemm

GEMM = Gemm(12, 48, 32, "bfloat16", b_layout="nk")
MM = torch_arguments(GEMM)
FP8 = torch.float8_e4m3fn


def ones(*sizes, dtype=torch.bfloat16):
    return torch.ones(sizes).to(dtype)


def gemm(**columns):
    return Gemm(**({"m": 12, "n": 48, "k": 32, "dtype": "bfloat16"} | columns))


def scaled(**columns):
    return gemm(**({"dtype": "float8_e4m3fn", "b_layout": "nk"} | columns))


def under_autocast():
    with torch.autocast("cpu"):
        torch.mm(torch.ones(12, 32), torch.ones(32, 48))


def scaled_mm(a_scale, b_scale, **more):
    a, b = ones(12, 32, dtype=FP8), ones(48, 32, dtype=FP8).T
    torch._scaled_mm(a, b, torch.ones(a_scale), torch.ones(b_scale), **more)


@pytest.fixture
def record(tmp_path):
    def record(run, **options):
        with torch.profiler.profile(**({"record_shapes": True} | options)) as profile:
            run()
        profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
        return path.read_bytes()

    return record


CALLS = {
    "linear": (lambda: linear(ones(2, 6, 32), ones(48, 32), ones(48)), gemm(b_layout="nk", epilogue="bias")),
    "no bias": (lambda: linear(ones(2, 6, 32), ones(48, 32)), GEMM),
    "one row": (lambda: linear(ones(1, 32), ones(48, 32)), gemm(m=1, b_layout="nk")),
    "a gradient's": (lambda: ones(32, 12).T @ ones(32, 48), gemm(a_layout="km")),
    "a slice": (lambda: ones(12, 96)[:, :32] @ ones(32, 96)[:, ::2], gemm()),
    "addend": (lambda: torch.addmm(ones(12, 48), ones(12, 32), ones(32, 48)), gemm(epilogue="addend")),
    "in place": (lambda: ones(12, 48).addmm_(ones(12, 32), ones(32, 48)), gemm(epilogue="addend")),
    "by columns": (
        lambda: torch.mm(ones(12, 32), ones(32, 48), out=ones(48, 12).T),
        gemm(m=48, n=12, a_layout="km", b_layout="nk"),
    ),
    "attention's": (lambda: ones(2, 3, 12, 32) @ ones(2, 3, 32, 48), gemm(batch=6)),
    "no beta": (
        lambda: torch.baddbmm(ones(3, 12, 48), ones(3, 12, 32), ones(3, 48, 32).mT, beta=0),
        gemm(batch=3, b_layout="nk"),
    ),
    "gelu": (
        lambda: torch._addmm_activation(ones(48), ones(12, 32), ones(32, 48), use_gelu=True),
        gemm(epilogue="bias+gelu_tanh"),
    ),
    "autocast": (under_autocast, gemm()),
    "int8": (
        lambda: torch._int_mm(ones(12, 32, dtype=torch.int8), ones(32, 48, dtype=torch.int8)),
        gemm(dtype="int8"),
    ),
    "one scale": (
        lambda: scaled_mm((), (), bias=ones(48), out_dtype=torch.bfloat16, use_fast_accum=True),
        scaled(out_dtype="bfloat16", epilogue="scale+bias", fast_math=True),
    ),
    "scales by row": (lambda: scaled_mm((12, 1), (1, 48)), scaled(epilogue="row_scale+col_scale")),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_recorded_call_counts_once(read, record, case):
    run, expected = CALLS[case]
    assert [(each, each.count) for each in read(record(lambda: (run(), run())))] == [(expected, 2)]
    assert not read.said("unsupported")


def test_a_trace_without_shapes_says_how_to_record_them(read, record):
    error = read.error(record(CALLS["linear"][0], record_shapes=False))
    assert error.startswith("log:1: the trace has no shapes") and "record_shapes=True" in error


def call(name, *arguments):
    """Each argument is its sizes, strides and type, and then its value if it has one."""
    fields = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
    lists = zip(*((*each, "")[:4] for each in arguments), strict=True)
    return trace(event(name, 0, dict(zip(fields, lists, strict=True))))


def floats(*sizes, type="float"):
    return sizes, [1] * len(sizes), type


A, B = ([12, 256], [256, 1], "c10::Float8_e4m3fn"), ([256, 384], [1, 256], "c10::Float8_e4m3fn")
NONE, BF16, NO = ([], [], ""), ([], [], "Scalar", "15"), ([], [], "Scalar", "False")
INTS, OUT = ([], [], "ScalarList", "[]"), ([12, 384], [384, 1], "c10::BFloat16")


def second_version(a_scale, b_scale):
    a, b = ((([sizes], [[1, 1]], "TensorList"), INTS, INTS) for sizes in (a_scale, b_scale))
    return call("aten::_scaled_mm_v2", A, B, *a, *b, NONE, BF16, INTS, NO)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (call("aten::_scaled_mm", A, B, floats(12, 2), floats(2, 3), NONE, NONE, BF16, NO), None),
        (second_version([12, 2], [4, 3]), None),
        (call("_C::cutlass_scaled_mm", OUT, A, B, floats(12, 2), floats(2, 3), NONE), None),
        (call("_C::cutlass_scaled_mm", OUT, A, B, floats(12, 1), floats(1), NONE), "scale+row_scale"),
        (second_version([12, 1], [1, 384]), "row_scale+col_scale"),
    ],
    ids=range(5),
)
def test_the_sizes_of_the_scales_tell_their_kind(read, text, columns):
    kind = {"epilogue": columns} if columns else {"block_scales": True}
    assert read.one(text) == scaled(n=384, k=256, out_dtype="bfloat16", **kind)


@pytest.mark.parametrize(
    "scales", [(floats(12, 2), floats(2, 384)), [floats(1, type="c10::Float8_e8m0fnu")] * 2]
)
def test_other_blocks_are_unsupported(read, scales):
    assert read(call("aten::_scaled_mm", A, B, *scales, NONE, NONE, BF16, NO)) == []
    assert read.said("scales for blocks other than")


def test_an_outputs_type_may_be_an_argument(read):
    a, b = zip(*MM.values(), strict=True)
    text = call("aten::addmm", floats(48), a, b, *(([], [], "Scalar", value) for value in "611"))
    assert read.one(text) == gemm(b_layout="nk", out_dtype="float32", epilogue="bias")


def test_calls_nest_by_thread_and_time_in_any_order(read):
    events = [
        *(event("vllm::unquantized_gemm", 10 * at, duration=5) for at in range(5)),
        *(event("aten::mm", 10 * at, MM, duration=2) for at in range(4)),
        event("aten::mm", 2, MM, duration=2),
        event("aten::mm", 41, MM, tid=2),
        event("aten::mm", 50, MM, cat="user_annotation"),
        event("vllm::moe_forward", 60, duration=5),
        event("aten::mm", 61, MM),
        event("cudaGraphLaunch", 70, cat="cuda_runtime"),
    ]
    random.Random(0).shuffle(events)
    found = read.one(gzip.compress(trace(*events).encode()))
    assert (found, found.count, read.listed.unlisted_share) == (GEMM, 7, 2 / 9)
    assert read.said("'vllm::unquantized_gemm'") == read.said("moe_forward") == read.said("CUDA graph") == 1


def test_an_old_trace_has_a_layout_only_inside_a_linear(read):
    old = {"Input Dims": MM["Input Dims"], "Input type": MM["Input type"]}
    weight = old | {"Input Dims": [[12, 32], [48, 32]]}
    events = (
        event("aten::linear", 0, weight, duration=3),
        event("aten::mm", 1, old),
        event("aten::mm", 5, old),
    )
    assert read(json.dumps(events)) == [GEMM, gemm()]
    assert read.said("so --b-layout nk is assumed") == read.said("so kn is assumed") == 1
    assert read.one(trace(*events), b_layout="nk").count == 2


GOOD = trace(event("aten::mm", 0, MM))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD[:-40], "is cut short"),
        (gzip.compress(GOOD.encode())[:-20], "is cut short|cannot be read"),
        (GOOD.replace('"pid":', '"pid"'), "not valid JSON"),
        (GOOD + GOOD, "not valid JSON"),
        (trace(event("aten::mm", "9", MM)), "event 1 is not"),
        (GOOD.replace('"ts": 0', '"ts": 1e999999'), "event 1 is not"),
        (trace(event("aten::add", 0), 5), "event 2 is not"),
        (GOOD.replace("48", "48.5"), "aten::mm: a tensor's sizes must be"),
        (trace(event("aten::mm", 0, {"Input Dims": [[2, 3], [4, 5]]})), "do not make a product"),
        (trace(event("nvjet_gemm", 0, cat="kernel")), "with the CPU among its activities"),
        (trace(event("cudaGraphLaunch", 0)), "a CUDA graph's replays"),
        ('{"traceEvents": [' + "[" * 10**6, "nested deeper than the limit"),
    ],
    ids=range(12),
)
def test_a_bad_trace_is_named(read, text, message):
    assert any(each in read.error(text) for each in message.split("|"))


def test_an_endless_event_is_refused(read, monkeypatch):
    monkeypatch.setattr("tuner.shapes.json_stream.MAX_JSON_CHARACTERS", 2**20)
    assert read.error('{"traceEvents": [{"name": "' + "x" * 2**21).startswith(
        "log:1: there is no event in 1 MiB"
    )


def test_quotes_in_a_label_do_not_spoil_the_trace(read, record):
    def labelled():
        with torch.profiler.record_function('{"device": "cpu"}(12): run'):
            linear(ones(12, 32), ones(48, 32))

    assert read(record(labelled)) == [GEMM]


@pytest.mark.parametrize(
    ("label", "left"), [('L("a", "b")\n(1): <module>', ""), (r"torch\cuda.py", ""), (r"a \"b\"", 'a "b"')]
)
def test_a_label_is_mended_wherever_the_blocks_end(label, left):
    frame = f'{{"ph": "X", "cat": "python_function", "name": "{label}", "pid": 1}}'
    other_order = '{"ph": "X", "cat": "user_annotation", "name": "a", "args": {"b": "c", "pid": 1}}'
    text = f"[{frame}, {other_order}, {frame}]"
    for size in range(1, len(text)):
        blocks = (text[at : at + size] for at in range(0, len(text), size))
        events = json.loads("".join(without_broken_labels(blocks)))
        assert [each["name"] for each in events] == [left, "a", left]
