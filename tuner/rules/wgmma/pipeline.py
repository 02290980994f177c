"""Lowers the emitted program: TVM's TIRx passes, less those that this program has no use for.

Common-subexpression elimination must stay out. It moves values to the host, where no plan supplies them.
"""

from collections.abc import Callable

from tvm import s_tir, tirx
from tvm.ir.transform import Pass, Sequential
from tvm.tirx import compilation_pipeline

PIPELINE = "tuner_wgmma"


def _pipeline() -> tuple[Pass, Callable[[], Pass], Callable[[], Pass]]:
    passes = [
        tirx.transform.LowerTIRx(),
        s_tir.transform.UnifyThreadBinding(),
        tirx.transform.StmtSimplify(),
        tirx.transform.LowerTIRxOpaque(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.StmtSimplify(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.MakePackedAPI(),  # marks the host's function as such
    ]
    return (
        Sequential(passes),
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    )


tirx.register_tir_pipeline(PIPELINE, _pipeline)
