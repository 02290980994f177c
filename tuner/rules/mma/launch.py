"""How a schedule's kernels are launched, and which calls they serve."""

from collections.abc import Iterator

from tuner.intrinsics.mma import LANES
from tuner.plan import Call, Guard, Launch, Plan, Scalar, aligned, ceil_div
from tuner.rules.mma.geometry import ACCUMULATOR_BYTES, SUM_THREADS, Geometry
from tuner.rules.mma.legality import largest_m
from tuner.workload import byte_width

# TVM names kernels after their function and their order, and a buffer's address after the buffer.
PRODUCT_ENTRY = "main_kernel"
SUM_ENTRY = "main_kernel_1"
WORKSPACE = "partials"
_ARGUMENTS = (
    Scalar("a_ptr", Call.a, bits=64),
    Scalar("b_ptr", Call.b, bits=64),
    Scalar("c_ptr", Call.c, bits=64),
    Scalar(f"{WORKSPACE}_ptr", Call.workspace, bits=64),
    Scalar("m", Call.m),
)


def plan(geometry: Geometry) -> Plan:
    row_tiles = ceil_div(Call.m, geometry.tile_m)
    tiles = row_tiles * geometry.column_tiles
    product = Launch(
        PRODUCT_ENTRY,
        grid=(tiles, 1, geometry.slices),
        block=(LANES, geometry.decisions.warps, 1),
        arguments=_ARGUMENTS,
        shared_bytes=geometry.shared_bytes,
        dependent=bool(geometry.decisions.dependent_launch),
    )
    guards = tuple(_guards(geometry))
    if geometry.slices == 1:
        return Plan((product,), guards)
    elements = SUM_THREADS // geometry.sum_lanes
    total = Launch(
        SUM_ENTRY,
        grid=(tiles * (geometry.tile_m * geometry.tile_n // elements), 1, 1),
        block=(geometry.sum_lanes, elements, 1) if geometry.sum_lanes > 1 else (elements, 1, 1),
        arguments=_ARGUMENTS,
        dependent=product.dependent,
    )
    return Plan((product, total), guards, row_tiles * (geometry.partials_per_row_tile * ACCUMULATOR_BYTES))


def _guards(geometry: Geometry) -> Iterator[Guard]:
    gemm, most_rows = geometry.gemm, largest_m(geometry)
    yield Guard(Call.n.equals(gemm.n), f"N = {gemm.n}")
    yield Guard(Call.k.equals(gemm.k), f"K = {gemm.k}")
    yield Guard(Call.m.at_most(most_rows), f"M to be at most {most_rows}")
    for name, address, pitch, row_length, width, dtype in (
        ("A", Call.a, Call.a_pitch, gemm.k, geometry.a_width, gemm.dtype),
        ("B", Call.b, Call.b_pitch, gemm.b_row_length, geometry.b_width, gemm.b_dtype),
        ("C", Call.c, Call.c_pitch, gemm.n, geometry.c_width, gemm.out_dtype),
    ):
        yield Guard(pitch.equals(row_length), f"{name}'s rows {row_length} elements apart")
        yield from aligned(name, address, pitch * byte_width(dtype), width * byte_width(dtype))
