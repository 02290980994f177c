"""Times block FP8, int4 and MXFP4 layers beside DeepGEMM, cuBLASLt, Marlin, Machete and Humming."""

import sys

from scripts.benchmarks.rivals import command
from scripts.benchmarks.rivals.targets import Target
from tuner.report.rivals.lineup import format_of

LISTS = ("llm-w4a16", "block-fp8", "block-fp8-from-bf16", "mxfp4")
WORST = 0.97
QUICK = {(16, 6144, 4096), (128, 6144, 4096), (16, 2112, 7168), (4096, 2112, 7168), (16, 5760, 2880)}


def target(title, kind, sizes, ratio, quantise_a=False):
    def covers(gemm):
        return (format_of(gemm), gemm.quantise_a) == (kind, quantise_a) and gemm.m in sizes

    return Target(title, covers, ratio, WORST)


TARGETS = (
    target("Block FP8, M ≤ 128", "block FP8", range(129), 1.3),
    target("The same from 16-bit activations, M ≤ 16", "block FP8", range(17), 1.5, quantise_a=True),
    target("Block FP8, M = 4,096", "block FP8", [4096], 1.02),
    target("int4, M ≤ 16", "integers", range(17), 1.5),
    target("int4, M ≥ 128", "integers", range(128, 2**31), 1.15),
    target("MXFP4, M ≤ 128", "MXFP4", range(129), 1.3),
)


def main(words=None):
    return command.main(__doc__, LISTS, lambda gemm: (gemm.m, gemm.n, gemm.k) in QUICK, TARGETS, words)


if __name__ == "__main__":
    sys.exit(main())
