"""A workload of each kind beyond the plain product, and schedules that between them use every part."""

from dataclasses import replace

from tests.support.schedules import mma, wgmma
from tuner.rules.families import FAMILIES
from tuner.rules.wgmma import WGMMA
from tuner.rules.wgmma.decisions import Load, Store
from tuner.rules.wgmma.operand import possible_loads
from tuner.workload import Gemm, byte_width

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
NK = {"b_layout": "nk"}
BLOCKS, QUANTISED = {"block_scales": True, **NK}, {"b_dtype": E4M3, "quantise_a": True, **NK}
NORM = "rms_norm+col_scale(bfloat16)"
GATE = "select(lt(x,scalar(limit,float32)),mul(x,row(slope,bfloat16)),add(tanh(x),matrix(mask,int8)))"

KINDS = {
    "km-kn": {"a_layout": "km"},
    "km-nk-batch": {"dtype": "bfloat16", "a_layout": "km", "batch": 3, "out_dtype": "float32", **NK},
    "bias-gelu": {"dtype": "bfloat16", "epilogue": "bias+gelu_tanh", **NK},
    "addend-batch": {"epilogue": "addend", "batch": 2},
    "addend-float32": {"dtype": "bfloat16", "epilogue": "addend+gelu", "out_dtype": "float32"},
    "swiglu": {"dtype": "bfloat16", "epilogue": "bias+swiglu+residual", **NK},
    "swiglu-kn": {"epilogue": "swiglu", "fast_math": True},
    "formula": {"epilogue": GATE, **NK},
    "half-sums": {"compute_dtype": "float16", "epilogue": "relu"},
    "tf32": {"dtype": "float32", "compute_dtype": "tf32", **NK},
    "tf32-km-kn": {"dtype": "float32", "compute_dtype": "tf32", "a_layout": "km", "batch": 2},
    "w8a8": {"dtype": "int8", "epilogue": "row_scale+col_scale+bias", "out_dtype": "bfloat16", **NK},
    "mixed-bytes": {"dtype": "uint8", "b_dtype": "int8", "a_layout": "km", "epilogue": "bias+relu", **NK},
    "saturating": {"dtype": "int8", "b_dtype": "uint8", "epilogue": "scale", "out_dtype": "int8", **NK},
    "whole-to-bfloat16": {"dtype": "uint8", "out_dtype": "bfloat16", **NK},
    "float8": {"dtype": E4M3, "b_dtype": E5M2, "out_dtype": "float32", **NK},
    "float8-fast": {"dtype": E4M3, "epilogue": "col_scale", "fast_math": True},
    "a-prologue": {"a_prologue": "row_scale+col_scale+silu", **NK},
    "a-prologue-km": {"dtype": "bfloat16", "a_layout": "km", "a_prologue": "residual", "batch": 2},
    "b-prologue": {"b_prologue": "row_scale+col_scale+div(1,add(abs(x),1))", "epilogue": "swiglu"},
    "w8a16": {"dtype": "bfloat16", "b_dtype": "int8", "epilogue": "bias"},
    "w8a16-zeros": {"dtype": "bfloat16", "b_dtype": "uint8", "group_size": 32, "zero_points": True},
    "w8a16-half": {"b_dtype": "uint8", "group_size": 64},
    "w4a16": {"dtype": "bfloat16", "b_dtype": "int4", "group_size": 128, "constant_b": True},
    "w4a16-zeros": {"b_dtype": "uint4", "group_size": 32, "zero_points": True, "epilogue": "swiglu"},
    "fp4a16": {"dtype": "bfloat16", "b_dtype": "mxfp4", "constant_b": True},
    "fp4a16-half": {"b_dtype": "mxfp4", "epilogue": "swiglu"},
    "block": {"dtype": E4M3, "out_dtype": "bfloat16", "constant_b": True, **BLOCKS},
    "block-swiglu": {"dtype": E4M3, "out_dtype": "float32", "epilogue": "bias+swiglu", **BLOCKS},
}
CHAINS = [
    Gemm(9001, 128, 256, chain=256, epilogue="relu", b_layout="nk"),
    Gemm(300, 200, 72, "bfloat16", chain=328, epilogue="bias+gelu", out_dtype="float32"),
    Gemm(1000, 48, 520, chain=8, epilogue="swiglu", a_prologue="relu", b_layout="nk"),
]
NORMS_AND_PARTS = [
    Gemm(16, 768, 2064, "bfloat16", b_parts="384+192+192", a_prologue=NORM, constant_b=True, **NK),
    Gemm(300, 1152, 336, b_parts="384+384+384", epilogue="bias+gelu+residual", **NK),
    Gemm(77, 640, 208, "bfloat16", b_parts="320+320", a_prologue=NORM, epilogue="bias+swiglu", **NK),
    Gemm(9, 128, 203, b_parts="64+64", a_prologue="rms_norm+mul(x,add(column(w,float32),1))", **NK),
    Gemm(130, 448, 400, "int8", b_parts="384+64", epilogue="row_scale+col_scale", out_dtype="float16", **NK),
    Gemm(5, 72, 2**15, "bfloat16", a_prologue=f"{NORM}+residual"),
    Gemm(64, 384, 576, "bfloat16", b_parts="192+192", a_prologue=f"residual+{NORM}", epilogue="swiglu", **NK),
    Gemm(9, 72, 203, a_prologue="residual+sigmoid(x)+rms_norm", epilogue="residual+residual", **NK),
    Gemm(5, 72, 2**14 + 8, "bfloat16", a_prologue=f"residual+bias(float32)+{NORM}"),
    Gemm(16, 256, 1024, "bfloat16", b_dtype="int4", group_size=128, a_prologue=NORM, constant_b=True),
]
_FOLD = {"fold_norm": 1, "dependent_launch": 1}
FOLDED_NORMS = [
    (
        Gemm(11, 384, 1280, "bfloat16", b_parts="192+128+64", a_prologue=NORM, constant_b=True, **NK),
        wgmma(16, 32, 128, 4, early_steps=8, stagger=3, store=Store.PAIRS, low_latency=1, **_FOLD),
    ),
    (
        Gemm(1, 160, 512, "bfloat16", a_prologue=f"residual+{NORM}", epilogue="swiglu", **NK),
        wgmma(16, 32, 64, 3, cluster_k=2, low_latency=1, **_FOLD),
    ),
    (
        Gemm(41, 520, 384, a_prologue="sigmoid(x)+rms_norm+bias(float32)+row_scale", epilogue="residual"),
        wgmma(8, 128, 64, 3, swap=1, consumers=2, cluster_m=2, **_FOLD),
    ),
    (
        Gemm(19, 128, 1024, "bfloat16", b_dtype="int4", group_size=128, a_prologue=NORM, constant_b=True),
        wgmma(16, 64, 128, 3, swap=1, cluster_k=2, split_k=2, early_steps=2, **_FOLD),
    ),
]
_EARLY, _INT4 = {"dependent_launch": 1, "low_latency": 1}, {"b_dtype": "int4", "group_size": 128}
SPLIT_NORMS = [
    (
        Gemm(11, 320, 512, "bfloat16", epilogue="residual+start_norm", constant_b=True, **NK),
        wgmma(16, 32, 128, 3, cluster_k=2, early_steps=4, store=Store.PAIRS, **_EARLY),
    ),
    (
        Gemm(27, 192, 512, "bfloat16", epilogue="bias+start_summed_norm", **_INT4),
        wgmma(32, 128, 128, 3, swap=1, cluster_k=2, **_EARLY),
    ),
    (
        Gemm(60, 448, 200, "bfloat16", epilogue="residual+residual+start_norm"),
        wgmma(128, 48, 64, 3, consumers=2, cluster_n=2),
    ),
    (
        Gemm(
            13, 384, 576, "bfloat16", b_parts="192+128+64", epilogue="finish_norm+bias", constant_b=True, **NK
        ),
        wgmma(16, 32, 64, 4, early_steps=8, store=Store.PAIRS, **_EARLY),
    ),
    (
        Gemm(29, 256, 1024, "bfloat16", epilogue="finish_norm+swiglu", **_INT4),
        wgmma(32, 64, 128, 3, swap=1, cluster_k=2, **_EARLY),
    ),
    (
        Gemm(60, 520, 4160, "bfloat16", epilogue="finish_norm", out_dtype="float32", **NK),
        wgmma(24, 128, 64, 3, swap=1, consumers=2),
    ),
    (
        Gemm(64, 144, 192, "bfloat16", epilogue="finish_norm+swiglu+residual"),
        wgmma(128, 32, 64, 3),
    ),
]
# The first block of the cluster adds up every column.
NARROW_SPLITS = [
    (
        Gemm(5, 208, 1536, "bfloat16", epilogue="bias+swiglu", constant_b=True, **_INT4),
        wgmma(8, 64, 256, 2, swap=1, cluster_k=3, early_reads=1, early_steps=2, **_EARLY),
    ),
    (
        Gemm(13, 192, 1024, "bfloat16", epilogue="residual+start_norm", **NK),
        wgmma(16, 128, 64, 3, swap=1, consumers=2, cluster_k=4, store=Store.PAIRS, **_EARLY),
    ),
    (
        Gemm(7, 136, 4096, E4M3, out_dtype="bfloat16", **BLOCKS),
        wgmma(8, 64, 128, 2, swap=1, cluster_k=8, split_k=2, **_EARLY),
    ),
    (
        Gemm(20, 104, 640, "float16", b_dtype="mxfp4"),
        wgmma(24, 64, 128, 2, swap=1, cluster_k=2, early_reads=1, **_EARLY),
    ),
    (Gemm(30, 104, 640, epilogue="residual", **NK), wgmma(32, 24, 64, 3, cluster_k=2, **_EARLY)),
]
QUANTISERS = [
    Gemm(16, 2112, 1536, "bfloat16", a_prologue=NORM, constant_b=True, **QUANTISED | BLOCKS),
    Gemm(77, 576, 640, epilogue="swiglu", **QUANTISED | BLOCKS),
    Gemm(130, 208, 1003, "bfloat16", epilogue="col_scale+bias", **QUANTISED),
    Gemm(5, 72, 2**15, "bfloat16", a_prologue=f"residual+{NORM}", **QUANTISED),
]
WHOLE = mma(warp_m=16, k_steps=4, group_m=2)
SPLIT = mma(warp_m=16, warp_n=16, k_steps=2, stages=2, split_k=9)  # two lanes add up each element's slices


def workload(kind, m, n, k):
    """K grows to whole groups or blocks, where they have scales."""
    gemm = Gemm(m, n, k, **KINDS[kind])
    multiple = 128 if gemm.block_scales else gemm.group_size or 32
    return replace(gemm, k=k + -k % multiple) if gemm.is_quantised or gemm.block_scales else gemm


def mma_schedules(gemm, gpu):
    """The split one takes the small instruction where there is one."""
    family = FAMILIES["mma"]
    most = {name: max(choices) for name, choices in family.knobs(gemm, gpu).items()}
    shared = {name: most[name] for name in ("dependent_launch", "any_pitch")}
    schedules = [WHOLE.but(**shared), SPLIT.but(**shared, small_instruction=most["small_instruction"])]
    return [schedule for schedule in schedules if not any(family.violations(gemm, schedule, gpu))]


def wgmma_schedules(gemm, gpu):
    """The legal ones, with the most direct loaders."""
    gemm = replace(gemm, a_prologue="") if gemm.is_normalised else gemm
    gemm = gemm.after_quantiser
    if not all(loads := possible_loads(gemm)):
        return []
    direct = {"load_a": loads[0][0], "load_b": loads[1][0], "dependent_launch": 1}
    k = 128 // byte_width(gemm.dtype)
    tilings = _fused(gemm) if gemm.chain else _tilings(k)
    schedules = [each.but(**direct) for each in tilings]
    schedules += [each.but(load_a=Load.COPIES, load_b=loads[1][-1]) for each in tilings[:1] + tilings[-1:]]
    return [each for each in schedules if not any(WGMMA.violations(gemm, each, gpu))]


def _tilings(k):
    return [
        wgmma(48, 80, k, 3, store=Store.ELEMENTS, stream_k=1),
        wgmma(128, 64, k, 3, consumers=2, ping_pong=1, cluster_m=2),
        wgmma(128, 208, k, 3, consumers=2, cluster_n=2),
        wgmma(128, 64, 2 * k, 3, consumers=2, defer_store=1),
        wgmma(64, 64, k, 4, cluster_k=2, store=Store.PAIRS),
        wgmma(32, 32, k, 4, split_k=3),
        wgmma(32, 64, k, 4, cluster_k=2, low_latency=1, prefetch_b=1),
        wgmma(
            32, 128, k, 3, swap=1, consumers=2, cluster_k=4, store=Store.PAIRS, low_latency=1, prefetch_b=1
        ),
        wgmma(64, 32, k, 4, cluster_m=2, stagger=3),
        wgmma(16, 64, 4 * k, 3, swap=1, cluster_k=2),
        wgmma(16, 128, 2 * k, 3, swap=1, cluster_n=2, early_steps=4),
        wgmma(48, 128, k, 4, swap=1, consumers=2, cluster_m=2, stream_k=1),
        wgmma(32, 128, 2 * k, 3, swap=1, consumers=2, ping_pong=1),
        wgmma(16, 64, k, 4, swap=1, split_k=2, cluster_k=2),
        wgmma(32, 64, k, 3, swap=1, store=Store.PAIRS, residents=0),
    ]


def _fused(gemm):
    tile_n = gemm.width + -gemm.width % 16
    return [
        wgmma(64, tile_n, 64, 3, fused=1, store=Store.ELEMENTS),
        wgmma(128, tile_n, 64, 4, fused=1, consumers=2, cluster_m=2),
        wgmma(128, tile_n, 128, 2, fused=1, consumers=2, store=Store.PAIRS),
        wgmma(256, tile_n, 64, 3, fused=1, consumers=2),
    ]
