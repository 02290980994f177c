"""A workload of every kind, and results with a fault planted in them."""

from dataclasses import replace
from unittest import mock

import numpy as np

from tests.support import reference
from tests.support.kinds import BLOCKS, QUANTISED
from tuner.workload import Gemm
from tuner.workload.formula import element, mean_square

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
W8A8 = "row_scale+col_scale+bias"


def small(dtype="float16", m=19, n=70, k=256, **columns):
    return Gemm(m, n, k, dtype, **columns)


WORKLOADS = [
    small(),
    small("bfloat16", a_layout="km", b_layout="nk", batch=3, out_dtype="float32", k=77),
    small("int8", a_layout="km", m=67),
    small("uint8"),
    small("bfloat16", a_prologue="rms_norm+col_scale(bfloat16)", epilogue="residual"),
    small("bfloat16", k=72, a_prologue="residual+rms_norm+col_scale", epilogue="residual+residual"),
    small(k=77, a_prologue="bias+silu+rms_norm"),
    small(n=256, k=72, b_layout="nk", b_parts="128+64+64", epilogue="bias", a_prologue="rms_norm"),
    small(n=128, k=72, b_layout="nk", b_parts="64+64", epilogue="bias+swiglu+col_scale"),
    small("uint8", b_dtype="int8", out_dtype="int8"),
    small("uint8", out_dtype="uint8", epilogue="bias(int32)"),
    small("uint8", out_dtype="uint8", epilogue="scale"),
    small("int8", out_dtype="float16"),
    small("int8", epilogue="residual+relu"),
    small("int8", out_dtype="bfloat16", epilogue=W8A8),
    small("int8", out_dtype="int8", epilogue=f"{W8A8}+gelu+scale"),
    small("int8", out_dtype="float16", epilogue="silu"),
    small(E4M3, out_dtype="float32"),
    small(E4M3, b_dtype=E5M2, out_dtype="bfloat16", epilogue=W8A8, b_layout="nk"),
    small(E4M3),
    small(E5M2, fast_math=True),
    small(E4M3, out_dtype=E5M2, epilogue="scale+scale"),
    small("float32", compute_dtype="tf32"),
    small("float32", compute_dtype="tf32", out_dtype="bfloat16", epilogue="bias+relu", a_layout="km"),
    small(compute_dtype="float16"),
    small(compute_dtype="float16", epilogue="bias+gelu_tanh"),
    small(out_dtype="int8"),
    small("bfloat16", out_dtype="uint8", epilogue="bias+relu+scale"),
    small("bfloat16", epilogue="bias+gelu"),
    small(epilogue="bias+silu+residual", fast_math=True, batch=2),
    small(epilogue="addend", out_dtype="float32", batch=2),
    small("bfloat16", epilogue="col_scale+bias+swiglu+residual"),
    small(epilogue="swiglu", out_dtype="int8"),
    small(epilogue="min(max(add(mul(x,column(gamma,float16)),row(shift,bfloat16)),0),6)"),
    small(epilogue="mul(x,0.001)", out_dtype="int8"),
    small(a_prologue="bias+gelu", a_layout="km"),
    small("bfloat16", a_prologue="row_scale+residual", batch=2, epilogue="bias"),
    small(b_prologue="col_scale+silu", b_layout="nk", out_dtype="float32"),
    small(a_prologue="log(x)"),
    small(a_prologue="relu", compute_dtype="float16"),
    small("bfloat16", b_dtype="int8"),
    small(b_dtype="uint8", zero_points=True, group_size=64, epilogue="bias+swiglu"),
    small(b_dtype="int4", group_size=32, out_dtype="float32"),
    small("bfloat16", b_dtype="uint4", group_size=128, zero_points=True),
    small(b_dtype="uint4", group_size=128, compute_dtype="float16"),
    small("bfloat16", b_dtype="mxfp4", k=288),
    small(
        b_dtype="uint4", group_size=64, zero_points=True, a_prologue="residual+rms_norm", epilogue="swiglu"
    ),
    small(b_dtype="mxfp4", epilogue="bias+swiglu", out_dtype="float32"),
    small(E4M3, n=264, out_dtype="bfloat16", fast_math=True, **BLOCKS),
    small(E4M3, n=272, b_dtype=E5M2, out_dtype="float32", epilogue="bias+swiglu", **BLOCKS),
    small("bfloat16", n=264, epilogue="residual", **QUANTISED | BLOCKS),
    small(
        "bfloat16", n=264, a_prologue="rms_norm+col_scale(bfloat16)", epilogue="swiglu", **QUANTISED | BLOCKS
    ),
    small(k=203, epilogue="col_scale+bias", **QUANTISED),
    small(a_prologue="residual+rms_norm", epilogue="scale", fast_math=True, **QUANTISED),
    small("bfloat16", n=128, epilogue="residual+start_norm"),
    small("bfloat16", n=64, b_dtype="int4", group_size=128, epilogue="start_summed_norm"),
    small("bfloat16", n=128, b_layout="nk", b_parts="64+64", epilogue="finish_norm+swiglu"),
    small("bfloat16", k=4096, epilogue="finish_norm"),
    small(chain=33),
    small("bfloat16", chain=80, epilogue="bias+gelu", b_layout="nk", out_dtype="float32"),
    small(chain=24, epilogue="swiglu", a_prologue="col_scale", out_dtype="int8"),
    small(chain=24, epilogue="relu", compute_dtype="float16"),
]


def cut(values, place):
    return np.trunc(values / place) * place


def last_place(values, fraction_bits):
    return np.ldexp(1.0, np.frexp(values)[1] - 1 - fraction_bits)


def tensor_cores(gemm, promotes=True):
    """Sums as the hardware does: terms are cut to the precision of the largest, a step at a time."""
    is_float8 = "float8" in gemm.b_dtype
    depth, bits = (32, 13) if is_float8 else (8, 24)
    run = 128 if is_float8 and promotes and (gemm.block_scales or not gemm.fast_math) else 2**31

    def multiply(a, b):
        total = partial = np.zeros((a[..., :1] @ b[..., :1, :]).shape)
        for first in range(0, a.shape[-1], depth):
            terms = a[..., first : first + depth, None] * b[..., None, first : first + depth, :]
            place = last_place(np.maximum(np.abs(terms).max(-2), np.abs(partial)), bits)
            partial = cut(partial, place) + cut(terms, place[..., None, :]).sum(-2)
            if gemm.compute_dtype == "float16":
                partial = reference.rounded(partial, "float16")
            partial = cut(partial, last_place(partial, min(bits, 23)))
            if (first + depth) % run == 0:
                total, partial = reference.rounded(total + partial, "float32"), 0 * partial
        return total + partial

    return np.matmul if gemm.compute_dtype == "int32" else multiply


def as_hardware(gemm, *inputs):
    is_scaled = gemm.block_scales or gemm.quantise_a
    multiply = (lambda *_: scaled_after_summing(gemm, *inputs)) if is_scaled else tensor_cores(gemm)
    return reference.result(gemm, *inputs, multiply=multiply)


def scaled_after_summing(gemm, a, b, extras, numbers):
    a, b = reference.operands(replace(gemm, block_scales=False, quantise_a=False), a, b, extras, numbers)
    a_scales, b_scales = extras.get("a_block_scales"), np.ones((gemm.n, 1))
    if gemm.quantise_a:
        a, a_scales = reference.quantised(a, 128 if gemm.block_scales else None)
    if gemm.block_scales:
        b_scales = extras["b_block_scales"].repeat(128, 0)[: gemm.n]
    total, blocks = 0, a_scales.shape[1]
    for block in zip(np.split(a, blocks, 1), np.split(b, blocks), a_scales.T, b_scales.T, strict=True):
        scales = reference.rounded(np.outer(*block[2:]), "float32")
        total = reference.rounded(total + tensor_cores(gemm)(*block[:2]) * scales, "float32")
    return total


def swaps_nibbles(gemm, a, b, *others):
    rows = reference.packed(b, gemm.b_dtype)
    return reference.result(gemm, a, reference.unpacked(rows >> 4 | rows << 4, gemm.b_dtype), *others)


def moves_the_zero_points(gemm, a, b, extras, numbers):
    return reference.result(gemm, a, b, extras | {"weight_zeros": extras["weight_zeros"] + 1}, numbers)


def takes_float4_for_int4(gemm, a, b, *others):
    return reference.result(replace(gemm, b_dtype="int4"), a, np.where(b < 8, b, 8 - b), *others)


def quantises_with(change):
    """`change` takes the float8 values, their scales and the quotients that were rounded."""

    def compute(gemm, *inputs, right=reference.quantised):
        def quantised(a, block):
            values, scales = right(a, block)
            return change(values, scales, a / np.repeat(scales, block or gemm.k, -1).reshape(a.shape))

        with mock.patch.object(reference, "quantised", quantised):
            return reference.result(gemm, *inputs)

    return compute


truncates_to_float8 = quantises_with(lambda _, scales, exact: (cut(exact, last_place(exact, 3)), scales))


def drops_a_k_step(gemm, *inputs):
    def multiply(a, b):
        return a[..., :-16] @ b[..., :-16, :] if a.shape[-1] == gemm.k else a @ b

    return reference.result(gemm, *inputs, multiply=multiply)


def shifts(name, axis):
    def compute(gemm, a, b, extras, numbers):
        return reference.result(gemm, a, b, extras | {name: np.roll(extras[name], 1, axis)}, numbers)

    return compute


def applies_the_epilogue_twice(gemm, a, b, extras, numbers):
    def multiply(a, b):
        return reference.evaluate(gemm.formula(), a @ b, extras, numbers) if a.shape[-1] == gemm.k else a @ b

    return reference.result(gemm, a, b, extras, numbers, multiply)


def applies_the_epilogue_to_each_slice(gemm, a, b, extras, numbers):
    a, b = reference.operands(gemm, a, b, extras, numbers)
    halves = zip(np.array_split(a, 2, -1), np.array_split(b, 2, -2), strict=True)
    total = sum(reference.evaluate(gemm.formula(), left @ right, extras, numbers) for left, right in halves)
    return reference.stored(total, gemm.out_dtype)


def swaps_gate_and_up(gemm, *inputs):
    def multiply(a, b):
        return np.roll(a @ b, gemm.width, -1) if a.shape[-1] == gemm.k else a @ b

    return reference.result(gemm, *inputs, multiply=multiply)


def rounds_through_float16(gemm, *inputs):
    return reference.stored(reference.rounded(reference.result(gemm, *inputs), "float16"), gemm.out_dtype)


def reads_the_first_product(gemm, a, b, extras, numbers):
    return reference.result(gemm, a, b[:1], extras, numbers)


def takes_a_for_signed(gemm, a, *others):
    return reference.result(gemm, a.astype(np.uint8).astype(np.int8), *others)


def wraps_the_output(gemm, *inputs):
    return (
        reference.result(replace(gemm, out_dtype="float32"), *inputs)
        .round()
        .astype(int)
        .astype(gemm.out_dtype)
    )


def truncates_to_tf32(gemm, a, b, *others):
    return reference.result(gemm, cut(a, last_place(a, 10)), cut(b, last_place(b, 10)), *others)


def drops_the_epsilon(gemm, a, b, extras, numbers):
    return reference.result(gemm, a, b, extras, numbers | {"a_eps": 0.0})


def normalises_by_a_alone(gemm, a, b, extras, numbers):
    root = gemm.formula("a_prologue")
    squares = (
        reference.evaluate(each, a, extras, numbers)
        for each in (root.mean_square, mean_square(element("float32")))
    )
    right, wrong = (each + numbers["a_eps"] for each in squares)
    a = reference.rounded(reference.evaluate(root, a, extras, numbers) * np.sqrt(right / wrong), gemm.dtype)
    return reference.result(replace(gemm, a_prologue=""), a, b, extras, numbers)


def faults(gemm):
    """By name, those that this workload can have."""
    is_curved = any(node.op in ("erf", "sigmoid", "min") for node in gemm.formula().nodes)
    possible = {
        drops_a_k_step: True,
        applies_the_epilogue_twice: gemm.epilogue not in ("", "relu", "start_summed_norm")
        and not gemm.is_gated,
        applies_the_epilogue_to_each_slice: not gemm.chain and (is_curved or "bias" in gemm.epilogue),
        swaps_gate_and_up: gemm.is_gated,
        drops_the_epsilon: gemm.required_numbers,
        normalises_by_a_alone: "+rms_norm" in gemm.a_prologue,
        rounds_through_float16: gemm.out_dtype == "float32",
        reads_the_first_product: gemm.batch > 1,
        takes_a_for_signed: gemm.dtype == "uint8",
        wraps_the_output: "int8" in gemm.out_dtype,
        swaps_nibbles: gemm.b.bits == 4,
        moves_the_zero_points: gemm.zero_points,
        takes_float4_for_int4: "float4" in gemm.b_dtype,
        truncates_to_tf32: gemm.compute_dtype == "tf32",
    }
    found = {fault.__name__: fault for fault, applies in possible.items() if applies}
    for axis in range(gemm.quantise_a * (1 + gemm.block_scales)):
        found[f"shifts the quantiser's scales along {axis}"] = quantises_with(
            lambda values, scales, _, axis=axis: (values, np.roll(scales, 1, axis))
        )
    for extra in (each for each in gemm.extras if not each.name.startswith("next_")):
        for axis, size in ((-1, extra.columns), (-2, extra.rows), (-3, extra.batch)):
            if size > 1 and (extra.name, axis) != ("a_rms", -1):  # only their mean counts
                found[f"shifts {extra.name} along {axis}"] = shifts(extra.name, axis)
    return found
