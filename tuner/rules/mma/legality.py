"""Which schedules can be built and launched, and why the others cannot."""

from collections.abc import Iterator

from tuner.hardware import Gpu
from tuner.intrinsics.mma import mmas_for
from tuner.plan import Schedule, ceil_div
from tuner.rules.mma.decisions import Decisions
from tuner.rules.mma.geometry import Geometry
from tuner.rules.mma.resources import MAX_REGISTERS, registers
from tuner.workload import FLOAT8, Gemm

INT32_MAX = 2**31 - 1
MAX_THREADS = 256  # with more, ptxas spills in order to fit a second block
MAX_COPIES = 64  # of one thread for one stage. They are unrolled, so more take over a second to compile.


def refusals(gemm: Gemm, gpu: Gpu) -> Iterator[str]:
    if not mmas_for(gemm):
        yield f"mma.sync has no row for {gemm.dtype} × {gemm.b_dtype} summed in {gemm.compute_dtype}"
    if gemm.dtype in FLOAT8 and not gpu.has("float8"):
        yield (
            f"{gpu.arch} has no float8 tensor cores: use int8, float16 or bfloat16 inputs, "
            "or a GPU of sm_89 or later, such as an L40S or an H100"
        )
    if gemm.sums_in_order and gpu.has("wgmma"):
        yield "batch invariance needs one instruction at every M, which on Hopper is wgmma"
    if gemm.chain is not None:
        yield "the mma rule runs a chain only as two products"
    if gemm.splits_norm:
        yield "only wgmma splits a norm between two products: put rms_norm in the second's a_prologue"


def violations(gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
    reasons = [*refusals(gemm, gpu), *Decisions.malformations(schedule)]
    yield from reasons
    if not reasons:
        geometry = Geometry(gemm, Decisions.of(schedule))
        yield from _beyond_the_gpu(geometry, gpu)
        yield from _beyond_the_shape(geometry)


def largest_m(geometry: Geometry) -> int:
    """The most rows for which blocks, and partial sums, can be numbered in 32 bits."""
    per_row_tile = geometry.partials_per_row_tile if geometry.slices > 1 else geometry.column_tiles
    return geometry.scheduler.largest_m(INT32_MAX // per_row_tile)


def most_tiles(geometry: Geometry) -> int:
    """The most tiles of a whole batch for which blocks and slices can be numbered in 32 bits."""
    return INT32_MAX // (geometry.blocks_per_tile * geometry.slices)


def _beyond_the_gpu(geometry: Geometry, gpu: Gpu) -> Iterator[str]:
    limits = gpu.architecture
    if geometry.decisions.dependent_launch and not gpu.has("dependent_launch"):
        yield f"{gpu.arch} has no dependent launch"
    if geometry.threads > MAX_THREADS:
        yield f"needs {geometry.threads} threads; the most is {MAX_THREADS}"
    if geometry.shared_bytes > limits.block_shared_bytes:
        yield f"needs {geometry.shared_bytes} B of shared memory; {gpu.arch} has {limits.block_shared_bytes}"
    if (needed := registers(geometry)) > MAX_REGISTERS:
        yield f"needs about {needed} registers a thread; there are {MAX_REGISTERS}"
    if geometry.copies > MAX_COPIES:
        yield f"needs {geometry.copies} copies a thread for one stage; the most is {MAX_COPIES}"


def _beyond_the_shape(geometry: Geometry) -> Iterator[str]:
    decisions = geometry.decisions
    if decisions.small_instruction >= len(mmas_for(geometry.gemm)):
        yield f"mma.sync has only one size for {geometry.gemm.dtype}"
    if geometry.gemm.sums_in_order and (decisions.split_k > 1 or decisions.small_instruction):
        yield "batch invariance allows no split of K, and one size of instruction"
    if decisions.split_k > geometry.k_tiles:
        yield f"cannot cut {geometry.k_tiles} tiles of K into {decisions.split_k} slices"
    if geometry.slices * geometry.slice_tiles * geometry.tile_k - 1 > INT32_MAX:
        yield "pads K beyond 32 bits"
    tiles = geometry.gemm.batch * ceil_div(geometry.gemm.m, geometry.tile_m) * geometry.column_tiles
    if (
        geometry.gemm.m > largest_m(geometry)
        or decisions.group_m * geometry.column_tiles > INT32_MAX
        or tiles > most_tiles(geometry)
    ):
        yield f"needs more than {INT32_MAX} blocks or partial sums"
