"""Split-K. Partial sums are always added in the order of their slices, so results repeat bit for bit."""

import functools
import operator

from tvm.tirx.script import builder as T

from tuner.intrinsics import hopper, wgmma
from tuner.intrinsics.emit import Value, assign, ptx, register, registers, u32, when
from tuner.rules.wgmma.block import Block
from tuner.rules.wgmma.launch import SUM_THREADS
from tuner.rules.wgmma.layout import WARP_THREADS, Layout
from tuner.workload import byte_width

_GROUP = 4  # accumulators in one 16-byte store
_GROUP_BYTES = 16
_CONVERSIONS = {"float16": "cvt.rn.f16.f32", "bfloat16": "cvt.rn.bf16.f32"}


def sum_in_cluster(block: Block, accumulators: list[list[Value]]) -> list[list[Value]]:
    """Each block sends every other that one's share of the columns, and sums its own. Returns those sums.

    A thread's values go to the same thread of the receiver, through the memory of its finished ring.
    """
    layout = block.layout
    blocks, share = layout.decisions.cluster_k, layout.store_columns // 2
    groups = [(rows, first) for rows in accumulators for first in range(0, share, _GROUP)]
    plane_bytes = layout.storing_warps * WARP_THREADS * _GROUP_BYTES
    mine = register(
        "mine", block.shared + u32((block.warp * WARP_THREADS + block.lane) * _GROUP_BYTES), "uint32"
    )

    hopper.cluster_barrier()
    with when(block.warp < layout.storing_warps):
        for receiver in range(blocks):
            target = hopper.in_block(mine + u32(block.rank * plane_bytes), receiver)
            barrier = hopper.in_block(block.sums_barrier, receiver)
            for index, (rows, first) in enumerate(groups):
                values = rows[receiver * share + first :][:_GROUP]
                hopper.send(layout.instruction, target + u32(index * blocks * plane_bytes), values, barrier)
        hopper.await_sent(block.sums_barrier)
        for index, (rows, first) in enumerate(groups):
            parts = [registers("part", _GROUP, layout.instruction.accumulator) for _ in range(blocks)]
            for sender, part in enumerate(parts):
                ptx("ld.shared.v4.b32", *part, mine + u32((index * blocks + sender) * plane_bytes))
            for offset, terms in enumerate(zip(*parts, strict=True)):
                assign(rows[first + offset], functools.reduce(operator.add, terms))
    return [rows[:share] for rows in accumulators]


def emit_workspace_sum(layout: Layout) -> None:
    """The second kernel's signature and body: a thread adds up one element's slices."""
    workspace, slice_bytes, partial_pitch, c, c_pitch = (
        T.arg(name, T.int64()) for name in ("workspace", "slice_bytes", "partial_pitch", "c", "c_pitch")
    )
    n, elements = T.arg("n", T.int32()), T.arg("elements", T.int32())
    T.device_entry()
    index = T.cta_id([T.ceildiv(elements, SUM_THREADS)]) * SUM_THREADS + T.thread_id([SUM_THREADS])
    row, column = (part.astype("int64") for part in (T.truncdiv(index, n), T.truncmod(index, n)))
    source = register("source", workspace + row * partial_pitch + column * wgmma.ACCUMULATOR_BYTES, "int64")
    hopper.await_predecessor()
    with when(index < elements):
        parts = registers("parts", layout.decisions.split_k, layout.instruction.accumulator)
        for number, part in enumerate(parts):
            hopper.load_global(layout.instruction, part, source + slice_bytes * number)
        total = register("total", functools.reduce(operator.add, parts), layout.instruction.accumulator)
        size = byte_width(layout.out_dtype)
        (bits,) = registers("bits", 1, f"uint{8 * size}")
        ptx(_CONVERSIONS.get(layout.out_dtype, "mov.b32"), bits, total)
        hopper.store_global(c + row * c_pitch + column * size, [bits], size, 1)
