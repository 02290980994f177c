"""Calls that differ only in their sizes are parsed once, which must change nothing."""

import random
import re

import pytest

from tuner.shapes.formats import cublaslt
from tuner.shapes.formats.products import product_items
from tuner.shapes.formats.resizing import resizing
from tuner.shapes.formats.rocm import bench, profile
from tuner.shapes.rows import Row

MATRIX = "desc=[type=R_16F rows=<%s> cols=<%s> ld=<%s>{} batchCount=2 stridedBatchOffset=<s>]"
CALLS = {
    cublaslt: (
        f"[Trace][cublasLtMatmul] A{MATRIX % tuple('kmk')} B{MATRIX % tuple('knk')} C{MATRIX % tuple('mnm')} "
        f"D{MATRIX % tuple('mnm')} computeDesc=[computeType=COMPUTE_32F transa=OP_T] beta=1",
        ["", "", "", " order=ORDER_ROW"],
    ),
    bench: (
        "hipblaslt-bench -m <m> -n <n>{} -k <k> --lda <m> --ldb <k> --ldc <m>{} --stride_a <s>{}",
        ["", "", "", " --ldd=8", " --ldd <m>", " # -m <s>", " --sizem <s>", " --batch_count 2", " 096"],
    ),
    profile: (
        "{{ rocblas_function: rocblas_hgemm_strided_batched, transA: T, transB: N, M: <m>{}, N: <n>, "
        "'K': <k>, lda: <k>{}, stride_b: <s>, call_count: <s>{} }}",
        ["", "", "", " 096", ", batch_count: 2", ", ldd: <m>", ", m: 8", "}, ldb: <s>"],
    ),
}


def made_up_call(text, parts, rng):
    sizes = {name: rng.choice([0, 1, 8, 8, 64, 128, 10**18]) for name in "mnks"}
    text = text.format(*rng.choices(parts, k=4))
    return re.sub("<(.)>", lambda size: str(sizes[size[1]] if rng.random() < 0.95 else "08"), text)


@pytest.mark.parametrize("module", CALLS)
def test_the_quick_reading_is_the_full_one(module):
    rng, rows = random.Random(0), 0
    quick = resizing(module._product, module._SIZE, cublaslt._ANY_SIZE if module is cublaslt else None)
    for call in (made_up_call(*CALLS[module], rng) for _ in range(1000)):
        items = product_items(1, 1, quick, call)
        assert items == product_items(1, 1, module._product, call), call
        rows += isinstance(items[-1], Row)
    assert rows > 100


def test_a_kind_of_call_is_parsed_once():
    parsed = []
    quick = resizing(lambda call: parsed.append(call) or bench._product(call), bench._SIZE)
    assert [quick(f"hipblaslt-bench -m {m} -n 2").m for m in (5, 6, 7)] == [5, 6, 7]
    assert len(parsed) == 1
