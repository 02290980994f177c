"""`Kernels.experts` and `Kernels.grouped_mm`. NumPy stands in for the kernels."""

from dataclasses import replace

import pytest
import torch

import tuner
from tests.runtime.host_kernel import HostKernel, record_of, serving
from tests.support.checkpoints import CONFIGS, quantised, varied
from tests.support.expert_calls import (
    LAYERS,
    PLAIN,
    PLANTED,
    assert_near,
    drawn,
    planted,
    stacked,
    workload,
)
from tests.support.layers import FAULTS
from tuner import Gemm, PackedWeights
from tuner.errors import InputError
from tuner.plan import Call, Guard
from tuner.runtime.catalogue import Catalogue

pytestmark = pytest.mark.usefixtures("on_the_host")
GROUPED = Gemm(6, 16, 8, "bfloat16", b_layout="nk", experts=4)
SMALL = PLAIN._replace(hidden=64, width=32)


@pytest.mark.parametrize(("layer", "name"), LAYERS.values(), ids=LAYERS)
def test_each_format_asks_for_the_workload_that_a_model_lists(layer, name):
    arguments, options, expected = drawn(layer, name)
    assert_near(serving(workload(layer, name)).experts(*arguments, **options), expected, name)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_routing_as_frameworks_give_it(fault):
    found = serving(workload(PLANTED)).experts(*planted(fault), activation="relu")
    expected = found.new_tensor(fault.sums)[:, None].expand(-1, PLANTED.hidden)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_any_strides_and_leading_dimensions_and_copies_of_all_that_a_kernel_refuses():
    (x, w1, w2, factors, ids), _, expected = drawn(SMALL, tokens=6)
    fussy = record_of(workload(SMALL), [Guard(Call.operand("topk_ids")[2].equals(1), "dense ids")])
    wide = torch.cat([w1, w1], dim=2)[..., :64], w2.repeat_interleave(2, 0)[::2]
    for kernels in serving(workload(SMALL)), tuner.Kernels(Catalogue([fussy], "", False)):
        assert_near(
            kernels.experts(x, *wide, factors.T.contiguous().T, ids.long().T.contiguous().T), expected
        )
        found = kernels.experts(x.view(2, 3, -1), w1, w2, factors.view(2, 3, -1), ids.long().view(2, 3, -1))
        assert_near(found, expected.view(2, 3, -1))


def test_records_go_by_tokens_and_no_tokens_need_none():
    few, many = (workload(SMALL, tokens=each) for each in (1, 64))
    (x, w1, w2, factors, ids), _, _ = drawn(SMALL, tokens=64)
    for gemm in few, many:
        arguments = x[: gemm.m], w1, w2, factors[: gemm.m].half(), ids[: gemm.m]
        serving(few, many).experts(*arguments)
        assert HostKernel.ran == gemm == serving(few, many).explain("experts", *arguments).gemm
    assert serving(few, many).explain(many).is_tuned
    assert serving().experts(x[:0], w1, w2, factors[:0], ids[:0]).shape == (0, 64)
    with pytest.raises(
        tuner.MissingRecordError, match=r"tune-gemm 64x64x64 .*--chain 64 --experts 4 --top-k 2"
    ):
        serving().experts(x, w1, w2, factors, ids)


def test_a_layer_writes_float32_from_16_bit_biases():
    arguments, _, expected = drawn(layer := SMALL._replace(has_bias=True))
    out = torch.empty(5, 64)
    assert serving(workload(layer, out_dtype="float32")).experts(*arguments, out=out) is out
    assert_near(out, expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("w1", lambda w: w[0], "w1 must have 3 dimensions"),
        ("w1", lambda w: w[:0], "none of size 0"),
        ("w1", list, "stacked in one tensor"),
        ("w1", lambda w: w[..., :32], "hidden is 5x64 and w1 is 64x32: the inner sizes differ"),
        ("w2", lambda w: w[:3], "w1 has 4 experts, and w2 has 3"),
        ("w2", lambda w: w[..., :16], "the activation's result is 1x32 and w2 is 64x16"),
        ("w2", lambda w: w.mT.contiguous().mT, "the same format, layout"),
        ("w2", lambda w: w.half(), "w2 is float16: the types differ"),
        ("topk_ids", lambda ids: ids[:4], "must both be 5 by top_k"),
        ("topk_ids", lambda ids: ids.float(), "topk_ids must be int32 or int64"),
        ("topk_weights", lambda factors: factors.int(), "topk_weights must be float32"),
        ("bias1", lambda _: torch.zeros(4, 64).bfloat16(), "both bias1 and bias2"),
        ("activation", lambda _: "geglu", "activation must be one of"),
        ("interleaved_gate", lambda _: "no", "True or False"),
        ("out", lambda _: torch.zeros(5, 32).bfloat16(), "out must be 5x64"),
    ],
)
def test_a_wrong_layer_is_named(name, change, message):
    given = dict(zip(("hidden", "w1", "w2", "topk_weights", "topk_ids"), drawn(SMALL)[0], strict=True))
    with pytest.raises(InputError, match=message):
        serving(workload(SMALL)).experts(**given | {name: change(given.get(name))})


def grouped():
    b = torch.arange(1.0, 5).view(4, 1, 1).repeat(1, 16, 8).bfloat16().mT
    return torch.ones(6, 8).bfloat16(), b, torch.tensor([0, 3, 3, 5], dtype=torch.int32)


@pytest.mark.parametrize("step", [1, 2])
def test_rows_past_the_last_group_stay_even_if_the_output_needs_a_copy(step):
    out = torch.full((6, 16 * step), 7.0).bfloat16()[:, ::step]
    serving(GROUPED).grouped_mm(*grouped(), out=out)
    assert out.tolist() == [[each] * 16 for each in (16, 16, 16, 32, 32, 7)]
    assert torch.equal(out[:5], torch._grouped_mm(*grouped())[:5])


def test_groups_take_a_bias_a_gate_and_packed_weights():
    tensors, exact = stacked(2, 64, 64, "awq")
    a, bias, offs = torch.randn(5, 64).bfloat16(), torch.randn(2, 64).bfloat16(), torch.tensor([2, 5]).int()
    gemm = Gemm(5, 64, 64, "bfloat16", b_dtype="uint4", zero_points=True, experts=2, epilogue="bias+swiglu")
    b, own = tuner.convert_weights(tensors, CONFIGS["awq"]), torch.tensor([0, 0, 1, 1, 1])
    found = serving(gemm).grouped_mm(a, b, offs, bias, activation="swiglu")
    gate, up = ((exact[own] @ a.double()[..., None])[..., 0] + bias[own]).chunk(2, dim=1)
    assert_near(found, torch.nn.functional.silu(gate) * up)


def test_a_single_scale_for_each_group_is_not_taken_for_one_of_all():
    a, b, offs = grouped()
    steps = ("scale+scale", "scale+col_scale")
    gemms = [replace(GROUPED, dtype="e4m3", b_dtype="e4m3", epilogue=each) for each in steps]
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    found = serving(*gemms).grouped_mm(a, b, offs, scale_a=0.5, scale_b=torch.tensor([1.0, 2, 3, 4]))
    assert found[:5, 0].tolist() == [16, 16, 16, 64, 64]


def test_offsets_are_as_pytorch_takes_them():
    a, b, offs = grouped()
    assert serving().grouped_mm(a[:0], b, offs * 0).shape == (0, 16)
    for wrong, message in (
        (offs[1:], "an end for each of 4 groups"),
        (offs.long(), "int64"),
        (None, "offs must be"),
    ):
        with pytest.raises(InputError, match=message):
            serving(GROUPED).grouped_mm(a, b, wrong)


@pytest.mark.parametrize("name", ["gptq", "fp8-block", "fp8"])
def test_a_gate_and_an_up_are_joined_as_they_are_stacked(name):
    rows = (128, 44) if name == "fp8-block" else (40, 24)
    parts = [[quantised(varied(n, 128), CONFIGS[name]) for n in rows] for _ in range(2)]
    b = PackedWeights.stack(
        [[tuner.convert_weights(each.tensors, CONFIGS[name]) for each in own] for own in parts]
    )
    b = PackedWeights.from_state_dict(b.state_dict())
    gemm = replace(workload(PLAIN, name).links[1], n=sum(rows), k=128, experts=2)
    found = serving(gemm).grouped_mm(a := torch.randn(2, 128).bfloat16(), b, torch.tensor([1, 2]).int())
    expected = [torch.cat([each.exact for each in own]) @ x.double() for own, x in zip(parts, a, strict=True)]
    assert_near(found, torch.stack(expected), name)


def test_unlike_experts_are_not_stacked():
    def packed(name, n=64):
        return tuner.convert_weights(quantised(varied(n, 128), CONFIGS[name]).tensors, CONFIGS[name])

    for experts, message in (
        ([], "must be a list"),
        ([torch.zeros(2, 2)], "must be the PackedWeights"),
        ([packed("gptq"), packed("gptq", 32)], "differ in their format"),
        ([packed("gptq"), packed("awq")], "differ in their format"),
        ([packed("gptq-act-order")], "act-order"),
        ([[packed("fp8-block")] * 2], "multiple of 128 rows"),
    ):
        with pytest.raises(InputError, match=message):
            PackedWeights.stack(experts)
    tensors, _ = stacked(2, 64, 64, "gptq")
    with pytest.raises(InputError, match="there are 2 experts, and scales has"):
        tuner.convert_weights(tensors | {"scales": tensors["scales"][:1]}, CONFIGS["gptq"])
