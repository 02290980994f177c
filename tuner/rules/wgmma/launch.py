"""The launch of a wgmma kernel. Sizes and pitches are all run-time values."""

from tuner.intrinsics import tma, wgmma
from tuner.plan import Argument, Call, Expr, Guard, Launch, Plan, Scalar, TensorMap, aligned, ceil_div
from tuner.rules.wgmma.layout import Layout, OperandTile
from tuner.rules.wgmma.tile_order import MAX_TILES, launch_values, parameter_bits

FUNCTION_NAME = "wgmma_gemm"
# Tiles and clusters overhang a matrix, and their 32-bit coordinates must not wrap.
MAX_SIZE = 2**31 - 1024


def launch_plan(layout: Layout) -> Plan:
    order = launch_values(layout.decisions)
    b_sizes = (Call.k, Call.n) if layout.b.k_contiguous else (Call.n, Call.k)
    c_box = (layout.store_width // layout.out_bytes, wgmma.WARP_ROWS)
    c_pitch = Call.c_pitch * layout.out_bytes
    arguments: tuple[Argument, ...] = (
        _input_map("a_map", Call.a, (Call.k, Call.m), Call.a_pitch, layout.a),
        _input_map("b_map", Call.b, b_sizes, Call.b_pitch, layout.b),
        TensorMap("c_map", Call.c, layout.out_bytes, (Call.n, Call.m), (c_pitch,), c_box, layout.store_width),
        Scalar("k_steps", ceil_div(Call.k, layout.decisions.tile_k)),
        *(Scalar(name, value, parameter_bits(name)) for name, value in order._asdict().items()),
    )
    launch = Launch(
        entry=f"{FUNCTION_NAME}_kernel",
        grid=(order.clusters * layout.cluster, 1, 1),
        block=(layout.threads, 1, 1),
        arguments=arguments,
        shared_bytes=layout.shared_bytes,
        cluster=layout.cluster,
        dependent=bool(layout.decisions.dependent_launch),
    )
    guards = (
        *aligned("a", Call.a, Call.a_pitch * layout.a.element_bytes, tma.ALIGNMENT_BYTES),
        *aligned("b", Call.b, Call.b_pitch * layout.b.element_bytes, tma.ALIGNMENT_BYTES),
        *aligned("the output", Call.c, c_pitch, tma.ALIGNMENT_BYTES),
        Guard(order.tiles.at_most(MAX_TILES), f"at most {MAX_TILES} tiles"),
    )
    return Plan((launch,), guards)


def _input_map(
    name: str, address: Expr, sizes: tuple[Expr, Expr], pitch: Expr, tile: OperandTile
) -> TensorMap:
    return TensorMap(
        name, address, tile.element_bytes, sizes, (pitch * tile.element_bytes,), tile.box, tile.width
    )
