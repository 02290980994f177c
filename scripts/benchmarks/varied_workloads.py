"""Seeded workloads for training the cost model, and others, with no (N, K) in common, for evaluating it."""

import math
import zlib
from random import Random

from tuner.floor import floor_us
from tuner.hardware import H100
from tuner.workload import Gemm

LONGEST_FLOOR_US = 400  # a longer call would take a measurement past its usual 15 ms
HELD_OUT_EVERY = 4
# Each kind's columns, and the multiple and the remainder of its N and K. One kind shares wgmma kernels.
KINDS = (
    ({"dtype": "bfloat16", "b_layout": "nk"}, 64, 0),
    ({"dtype": "float16"}, 8, 0),
    ({"dtype": "int8", "b_layout": "nk"}, 128, 0),
    ({"dtype": "bfloat16", "b_layout": "nk", "constant_b": True}, 128, 0),
    ({"dtype": "float8_e4m3fn", "b_layout": "nk", "out_dtype": "bfloat16"}, 128, 0),
    ({"dtype": "bfloat16", "b_layout": "nk", "epilogue": "bias+gelu_tanh"}, 64, 0),
    ({"dtype": "float16", "batch": 2}, 32, 0),
    ({"dtype": "float16"}, 2, 1),
    ({"dtype": "bfloat16", "a_layout": "km", "out_dtype": "float32"}, 64, 0),
    ({"dtype": "int8", "b_layout": "nk", "out_dtype": "bfloat16", "epilogue": "row_scale+col_scale"}, 128, 0),
)
# The ranges of M, N and K.
DECODING = (1, 128), (1024, 32768), (1024, 16384)
MIDDLING = (128, 2048), (256, 8192), (256, 8192)
LARGE = (2048, 8192), (2048, 8192), (1024, 8192)
DEEP = (8, 512), (32, 1024), (4096, 65536)
SHALLOW = (512, 32768), (64, 4096), (64, 512)
REGIMES = DECODING, MIDDLING, LARGE, DEEP, SHALLOW

_LINEAR = {"dtype": "bfloat16", "b_layout": "nk"}
_BLOCKS = {"b_dtype": "float8_e4m3fn", "block_scales": True, "quantise_a": True}
_SERVED = {"constant_b": True, "a_prologue": "rms_norm+col_scale(bfloat16)", "epilogue": "swiglu"}
_QUANTISED = (
    {"b_dtype": "int4", "group_size": 128},
    {"dtype": "float8_e4m3fn", "out_dtype": "bfloat16", "block_scales": True},
    {"b_dtype": "mxfp4"},
    _BLOCKS | {"constant_b": True},
    {"b_dtype": "uint4", "group_size": 128, "zero_points": True} | _SERVED,
    _SERVED,
)
_LAYER = {"experts": 2, "epilogue": "swiglu"}
_EXPERTS = _LAYER, _LAYER | _BLOCKS, _LAYER | _QUANTISED[0], _LAYER | _QUANTISED[2]
_FEW_TOKENS, _MANY_TOKENS = (((low, high), (256, 4096), (1024, 4096)) for low, high in ((1, 64), (64, 4096)))
# Each set's kinds and regimes.
SETS = {
    "dense": (KINDS, REGIMES),
    "quantised": (
        [(_LINEAR | each, 128, 0) for each in _QUANTISED],
        (DECODING, MIDDLING, DECODING, LARGE, DECODING),
    ),
    "experts": ([(_LINEAR | each, 256, 0) for each in _EXPERTS], (_FEW_TOKENS, _MANY_TOKENS, _FEW_TOKENS)),
}


def is_held_out(gemm):
    """By (N, K) alone, so that no seed's training workloads meet another seed's pools."""
    return zlib.crc32(f"{gemm.n} {gemm.k}".encode()) % HELD_OUT_EVERY == 0


def varied_workloads(count, seed, is_wanted, kinds=KINDS, regimes=REGIMES):
    """Those of one kind come together. A larger count keeps the workloads of a smaller one."""
    by_kind = [[] for _ in kinds]
    for number in range(count):
        lap, kind = divmod(number, len(kinds))
        random, regime = Random(f"{seed} {number}"), regimes[(lap + kind) % len(regimes)]
        while True:
            gemm = _drawn(*kinds[kind], regime, random)
            if floor_us(gemm, H100) <= LONGEST_FLOOR_US and is_wanted(gemm) and gemm not in by_kind[kind]:
                break
        by_kind[kind].append(gemm)
    return [gemm for gemms in by_kind for gemm in gemms]


def _drawn(columns, multiple, remainder, regime, random):
    def size(low, high):
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    m, n, k = (size(*limits) for limits in regime)
    n, k = (math.ceil(each / multiple) * multiple + remainder for each in (n, k))
    if columns.get("a_layout") == "km" or random.random() < 0.5:
        m = math.ceil(m / 8) * 8
    if "experts" in columns:
        return Gemm(m, n, k, **columns | {"experts": size(8, 128), "top_k": size(2, 8), "chain": k})
    return Gemm(m, n, k, **columns | ({"batch": size(2, 128)} if "batch" in columns else {}))
