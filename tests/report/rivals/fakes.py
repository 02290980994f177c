"""NumPy stands in for our kernels, the reference for the rivals, and a count of calls for the clock."""

from dataclasses import replace
from types import SimpleNamespace

from tuner.hardware import H100
from tuner.report.rivals import data
from tuner.workload import Gemm

PLAIN = Gemm(5, 256, 256, "bfloat16", b_layout="nk")
INT4, MXFP4 = replace(PLAIN, b_dtype="int4", group_size=128), replace(PLAIN, b_dtype="mxfp4")
FLOAT8 = {"b_dtype": "e4m3", "block_scales": True, "quantise_a": True}
LAYER = replace(PLAIN, experts=4, top_k=2, chain=256, epilogue="swiglu")
GPT_OSS = replace(LAYER, b_dtype="mxfp4", epilogue="bias+clamped_swiglu")
BLOCKS = Gemm(5, 192, 256, "e4m3", b_layout="nk", out_dtype="bfloat16", block_scales=True)


class Host:
    """A replay calls again. A turn takes the time that the contenders have added to `spent`."""

    device, copy_gb_per_s, spent = "cpu", 1000, 0
    gpu = replace(H100, l2_bytes=20_000)

    def captured(self, function):
        result = function()
        return SimpleNamespace(replay=lambda: result.copy_(function()), run=function), result

    def turns_us(self, graphs, replays=1):
        def turn(graph):
            Host.spent = 0
            graph.run()
            return Host.spent

        return list(map(turn, graphs))

    def synchronise(self):
        pass

    release = synchronise


def exact(us=0, change=lambda result: result):
    def contender(gemm, *products):
        def call(given):
            Host.spent += us
            return change(data.expected(gemm, products, given).bfloat16())

        return call

    return contender
