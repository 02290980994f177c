"""The launch of a wgmma kernel. Sizes and pitches are all run-time values."""

from collections.abc import Iterator

from tuner.intrinsics import tma, wgmma
from tuner.plan import Argument, Call, Expr, Guard, Launch, Plan, Scalar, TensorMap, aligned, ceil_div
from tuner.rules.wgmma.layout import Layout, OperandTile, Store
from tuner.rules.wgmma.tile_order import MAX_TILES, launch_values, parameter_bits
from tuner.workload import byte_width

PRODUCT_NAME, SUM_NAME = "wgmma_gemm", "wgmma_sum"
SUM_THREADS = 128
# Tiles, clusters and slices overhang a matrix, and their 32-bit coordinates must not wrap.
MAX_SIZE = 2**31 - 2**19
MAX_SPLIT_ELEMENTS = 2**24  # of the output, which a split multiplies in the workspace


def launch_plan(layout: Layout) -> Plan:
    if layout.decisions.split_k == 1:
        return Plan((_product(layout),), tuple(_guards(layout)))
    partials = _Partials(layout)
    total = Launch(
        entry=f"{SUM_NAME}_kernel",
        grid=(ceil_div(Call.m * Call.n, SUM_THREADS), 1, 1),
        block=(SUM_THREADS, 1, 1),
        arguments=(
            Scalar("workspace", Call.workspace, 64),
            Scalar("slice_bytes", partials.slice_rows * partials.pitch_bytes, 64),
            Scalar("partial_pitch", partials.pitch_bytes, 64),
            Scalar("elements", Call.m * Call.n),
            *_output_scalars(layout),
        ),
        dependent=bool(layout.decisions.dependent_launch),
    )
    return Plan((_product(layout), total), tuple(_guards(layout)), partials.rows * partials.pitch_bytes)


class _Partials:
    """The workspace: each slice's sums under the last one's, padded to whole tiles so that none overlap."""

    def __init__(self, layout: Layout) -> None:
        height = layout.decisions.tile_m * layout.decisions.cluster_m
        self.slice_rows = ceil_div(Call.m, height) * height
        self.rows = self.slice_rows * layout.decisions.split_k
        self.pitch_bytes = (
            ceil_div(Call.n * wgmma.ACCUMULATOR_BYTES, tma.ALIGNMENT_BYTES) * tma.ALIGNMENT_BYTES
        )


def _product(layout: Layout) -> Launch:
    decisions, order, partials = layout.decisions, launch_values(layout.decisions), _Partials(layout)
    b_sizes = (Call.k, Call.n) if layout.b.k_contiguous else (Call.n, Call.k)
    if decisions.split_k > 1:
        address, rows, pitch_bytes = Call.workspace, partials.rows, partials.pitch_bytes
    else:
        address, rows, pitch_bytes = Call.c, Call.m, Call.c_pitch * layout.store_bytes
    box = (layout.store_width // layout.store_bytes, wgmma.WARP_ROWS)
    arguments: tuple[Argument, ...] = (
        _input_map("a_map", Call.a, (Call.k, Call.m), Call.a_pitch, layout.a),
        _input_map("b_map", Call.b, b_sizes, Call.b_pitch, layout.b),
        TensorMap(
            "c_map", address, layout.store_bytes, (Call.n, rows), (pitch_bytes,), box, layout.store_width
        ),
        # Every slice takes as many steps. Those past the end of K multiply TMA's zeros.
        Scalar("k_steps", ceil_div(Call.k, decisions.tile_k * decisions.slices)),
        Scalar("slice_rows", partials.slice_rows),
        *_output_scalars(layout),
        *(Scalar(name, value, parameter_bits(name)) for name, value in order._asdict().items()),
    )
    return Launch(
        entry=f"{PRODUCT_NAME}_kernel",
        grid=(order.clusters * layout.cluster, decisions.split_k, 1),
        block=(layout.threads, 1, 1),
        arguments=arguments,
        shared_bytes=layout.shared_bytes,
        cluster=layout.cluster,
        dependent=bool(decisions.dependent_launch),
    )


def _output_scalars(layout: Layout) -> tuple[Scalar, ...]:
    pitch_bytes = Call.c_pitch * byte_width(layout.out_dtype)
    return (
        Scalar("c", Call.c, 64),
        Scalar("c_pitch", pitch_bytes, 64),
        Scalar("m", Call.m),
        Scalar("n", Call.n),
    )


def _input_map(
    name: str, address: Expr, sizes: tuple[Expr, Expr], pitch: Expr, tile: OperandTile
) -> TensorMap:
    return TensorMap(
        name, address, tile.element_bytes, sizes, (pitch * tile.element_bytes,), tile.box, tile.width
    )


def _guards(layout: Layout) -> Iterator[Guard]:
    yield from aligned("a", Call.a, Call.a_pitch * layout.a.element_bytes, tma.ALIGNMENT_BYTES)
    yield from aligned("b", Call.b, Call.b_pitch * layout.b.element_bytes, tma.ALIGNMENT_BYTES)
    yield from aligned(
        "the output", Call.c, Call.c_pitch * byte_width(layout.out_dtype), layout.out_alignment
    )
    yield Guard(launch_values(layout.decisions).tiles.at_most(MAX_TILES), f"at most {MAX_TILES} tiles")
    if layout.store is Store.PAIRS:
        yield Guard((Call.n % 2).equals(0), "N to be even")
    if layout.decisions.split_k > 1:
        yield Guard((Call.m * Call.n).at_most(MAX_SPLIT_ELEMENTS), f"at most {MAX_SPLIT_ELEMENTS} outputs")
