"""Norms that a compiled model splits between the products on either side."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import tuner.torch
from tests.integrations.torch.compiling import (
    Decoder,
    Graphs,
    Net,
    Norm,
    assert_accurate,
    decoder_workloads,
    linear,
    quietly,
)
from tests.integrations.torch.stand_in import store
from tests.integrations.torch.test_native import our_python
from tuner import Gemm
from tuner.errors import InputError
from tuner.integrations.torch import op, schemas
from tuner.workload.split_norm import halves_of

QKV, OUTPUT, GATED, DOWN = WHOLE = decoder_workloads(1)
HALVES = [*halves_of(OUTPUT, GATED), *halves_of(DOWN, QKV)]
PLAIN = Gemm(1, 64, 64, "bfloat16", b_layout="nk")
NORMALISED = replace(PLAIN, a_prologue="rms_norm+col_scale(bfloat16)")


def at(m, gemms):
    return [replace(each, m=m) for each in gemms]


def routed(plain, path, gemms):
    model = copy.deepcopy(plain)
    tuner.torch.apply(model, store(path / "db", gemms, first_m=1))
    return model


def pairs(graphs):
    return graphs[-1].find_nodes(op="call_function", target=schemas.pair)


@torch.no_grad()
def test_one_graph_splits_where_both_halves_are_tuned(tmp_path, launches):
    plain, graphs = nn.Sequential(Decoder(), Decoder()).bfloat16(), Graphs()
    model = routed(plain, tmp_path, [*at(40, WHOLE), *at(12, HALVES[:3]), *at(6, HALVES[3:])])
    compiled = torch.compile(model, backend=graphs, dynamic=True)
    inner, outer = HALVES[:2], HALVES[2:]
    for rows, expected in (
        (3, [QKV, *inner, *outer, *inner, DOWN]),
        (6, [QKV, *inner, DOWN, QKV, *inner, DOWN]),
        (7, WHOLE * 2),
    ):
        x = 50 * torch.randn(2, rows, 128).bfloat16()
        launches.clear()
        assert_accurate(compiled(x), plain, x)
        assert launches == at(2 * rows, expected)
    assert len(graphs) == 1 and len(pairs(graphs)) == 3


@torch.no_grad()
def test_a_graph_that_is_reused_still_tells_its_products(tmp_path):
    model, x = nn.Sequential(linear(), Norm(), linear()).bfloat16(), torch.randn(8, 64).bfloat16()
    db, graphs = store(tmp_path / "db", at(8, [PLAIN, NORMALISED, *halves_of(PLAIN, NORMALISED)])), Graphs()
    compiled = torch.compile(model, backend=graphs)
    for _ in range(2):
        applied = tuner.torch.apply(model, db)
        compiled(x)
        assert "2 of 2 compiled products" in str(applied)
    assert len(graphs) == len(pairs(graphs)) == 1


def test_a_record_lists_the_halves_beside_the_whole_products_for_a_few_rows_of_bfloat16():
    plain = nn.Sequential(Decoder(), Decoder())
    for dtype, m, halves in (("bfloat16", 64, HALVES), ("bfloat16", 65, []), ("float16", 4, [])):
        x = torch.randn(1, m, 128).to(getattr(torch, dtype))
        with quietly():
            found = tuner.torch.record(plain.to(x.dtype), x, mode="compiled")
        assert set(found) == {*decoder_workloads(m, dtype), *at(m, halves)}


@torch.no_grad()
def test_a_second_product_that_needs_the_firsts_result_in_another_way_stays_apart(tmp_path):
    def run(net, x):
        middle = net.first(x)
        return net.second(net.norm(middle)) + middle.flip(0)

    plain, graphs = Net(run, first=linear(), norm=Norm(), second=linear()).bfloat16(), Graphs()
    whole = PLAIN, replace(NORMALISED, epilogue="residual")
    model, x = routed(plain, tmp_path, at(8, [*whole, *halves_of(*whole)])), torch.randn(8, 64).bfloat16()
    assert_accurate(torch.compile(model, backend=graphs)(x), plain, x)
    assert graphs.workloads() == list(whole) and not pairs(graphs)


def pair(x, first, second, weight):
    whole = x, first.T, [], [], PLAIN.key, second.T, [weight], [1e-6], NORMALISED.key, ""
    return op.call(schemas.pair, *whole, *(each.key for each in halves_of(PLAIN, NORMALISED)), [0], [1, 9])


@pytest.mark.parametrize("m", [4, 9])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_pair_is_right_at_any_m_and_runs_python_only_without_its_records(tmp_path, launches, m, is_tuned):
    whole, halves = (PLAIN, NORMALISED), halves_of(PLAIN, NORMALISED)
    tuner.torch.use(store(tmp_path / "db", at(9, [*whole, *halves] if is_tuned else [DOWN]), first_m=1))
    x, first, second, weight = (torch.randn(size).bfloat16() for size in ((m, 64), (64, 64), (64, 64), 64))
    pair(x, first, second, weight)
    with our_python() as names:
        middle, result = pair(x, first, second, weight)
    assert ("_pair_in_python" in names) != is_tuned
    assert launches == 2 * is_tuned * at(m, halves if m < 9 else whole)
    expected = nn.functional.rms_norm(middle.float(), [64], weight.float(), 1e-6) @ second.float().T
    torch.testing.assert_close(middle, x @ first.T)
    torch.testing.assert_close(result.float(), expected, rtol=0.01, atol=0.1)
    with pytest.raises(InputError, match="a_col_scale must be bfloat16"):
        pair(x, first, second, weight.float())
