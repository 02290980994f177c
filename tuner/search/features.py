"""What the model sees of a schedule. It comes from the decisions and the GPU, with no lowering.

Sizes are counted in tiles, bytes as shares of the GPU's memories and times as shares of the estimate, so
that what one GPU taught means something on another.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from tuner.floor import floor_us, math_floor_us
from tuner.hardware import Gpu, usable_multiprocessors
from tuner.plan import Schedule, ceil_div
from tuner.rules.experts.decisions import split
from tuner.rules.families import FAMILIES, family_of
from tuner.rules.family import Footprint
from tuner.search.estimate import LAUNCH_US, Estimate, between_links_us, estimate, links_of
from tuner.search.experts import as_batch
from tuner.workload import DTYPE_BITS, Gemm, byte_width

# Decisions that the footprint does not show. A family without one has a missing value.
_PLACES = {
    name: row.feature
    for family in FAMILIES.values()
    for name, row in family.decisions.table().items()
    if row.feature is not None
}
_OWN_DECISIONS = sorted(_PLACES, key=_PLACES.__getitem__)
_LINE_BYTES = 128


class Features(NamedTuple):
    estimate_us: float
    values: tuple[float, ...]
    tile: tuple[object, ...]  # equal for schedules that divide the work in the same way
    schedule: Schedule
    links: tuple["Features", ...] = ()  # those of an expert layer's products, which stand for its `values`


def features_of(gemm: Gemm, schedule: Schedule, gpu: Gpu, shape: Footprint | None = None) -> Features:
    """`shape` is the schedule's footprint, where the caller has it."""
    shape = shape or family_of(schedule).footprint(gemm, schedule, gpu)
    if gemm.is_expert_layer:
        return _of_a_layer(gemm, schedule, gpu, shape)
    gemm = gemm.after_quantiser  # the quantiser takes the same time under every schedule
    parts = estimate(gemm, shape, gpu)
    gemm = as_batch(gemm) if gemm.experts else gemm
    time_us, decisions = parts.time_us, schedule.as_dict()
    floor, workload = _of_workload(gemm, gpu)
    values = (
        *workload,
        list(FAMILIES).index(schedule.rule),
        *(decisions.get(name, math.nan) for name in _OWN_DECISIONS),
        *_of_footprint(gemm, shape, parts, gpu).values(),
        *_of_loads(gemm, shape, parts, gpu).values(),
        *_of_instruction(shape, parts, decisions).values(),
        *_of_grid(shape, parts, decisions, gpu).values(),
        *(value / time_us if name.endswith("_us") else value for name, value in parts._asdict().items()),
        time_us / floor,
        time_us / LAUNCH_US,
        parts.math_us / parts.memory_us,
        parts.inbound_us / parts.math_us,
    )
    tile = (
        shape.tile_m,
        shape.tile_n,
        shape.split_k,
        shape.cluster_k,
        decisions.get("ping_pong"),
        schedule.folds_norm,
    )
    return Features(time_us, values, (schedule.rule, *tile), schedule)


def _of_a_layer(gemm: Gemm, schedule: Schedule, gpu: Gpu, shape: Footprint) -> Features:
    products, shapes = zip(*links_of(gemm, shape), strict=True)
    links = tuple(map(_of_a_link, products, split(schedule), (gpu, gpu), shapes))
    time_us = sum(each.estimate_us for each in links) + between_links_us(gemm, shape, gpu)
    return Features(time_us, (), (*(each.tile for each in links), shape.sort_kernels > 0), schedule, links)


_of_a_link = functools.lru_cache(maxsize=4096)(features_of)  # many schedules of a layer share a product's


@functools.lru_cache(maxsize=1024)
def _of_workload(gemm: Gemm, gpu: Gpu) -> tuple[float, tuple[float, ...]]:
    """Returns the workload's floor and its features."""
    floor = floor_us(gemm, gpu)
    return floor, (
        floor / LAUNCH_US,
        math_floor_us(gemm, gpu) / floor,
        gemm.a.bytes / gpu.l2_bytes,
        gemm.joined.b.bytes / gpu.l2_bytes,
        gemm.c.bytes / gpu.l2_bytes,
        byte_width(gemm.dtype),
        byte_width(gemm.out_dtype),
        DTYPE_BITS[gemm.b_dtype],
        gemm.b_layout == "nk",
        gemm.a_layout == "mk",
        gemm.batch > 1,
        gemm.constant_b,
        gemm.promotes,
        len(gemm.formula().nodes),
        math.gcd(gemm.a.columns * byte_width(gemm.dtype), _LINE_BYTES),
        math.gcd(gemm.b.columns * byte_width(gemm.dtype), _LINE_BYTES),
        math.gcd(gemm.out_n * byte_width(gemm.out_dtype), _LINE_BYTES),
    )


def _of_footprint(gemm: Gemm, shape: Footprint, parts: Estimate, gpu: Gpu) -> dict[str, float]:
    limits, step_bytes = gpu.architecture, shape.tile_k * byte_width(gemm.dtype)
    cluster_rows = gemm.m / (shape.tile_m * shape.cluster_m)
    given = shape._asdict()
    del given["second"], given["sort_kernels"], given["mirrors"]
    return given | {
        "tile_k": step_bytes,
        "threads": shape.threads / limits.threads,
        "shared_bytes": shape.shared_bytes / limits.block_shared_bytes,
        "repacked_bytes": shape.repacked_bytes / gemm.bytes_moved,
        "tile_rows": gemm.m / shape.tile_m,
        "tile_columns": gemm.width / shape.tile_n,
        "accumulators": shape.tile_m * shape.tile_n / limits.registers,
        "pipeline_bytes": shape.stages * step_bytes,
        "pipeline_share": shape.stages / parts.steps,
        "band_rows": shape.group_m * shape.tile_m * shape.cluster_m,
        "cluster": shape.cluster_m * shape.cluster_n * shape.cluster_k,
        "output_alignment": math.gcd(shape.tile_n * byte_width(gemm.out_dtype), _LINE_BYTES),
        "blocks": parts.busy_share * parts.waves,
        "slices": shape.split_k * shape.cluster_k,
        "filled_rows": cluster_rows / math.ceil(cluster_rows),
    }


def _of_loads(gemm: Gemm, shape: Footprint, parts: Estimate, gpu: Gpu) -> dict[str, float]:
    """How the tiles' rows lie in the cache lines, and how much is on its way at once."""
    size, steps = byte_width(gemm.dtype), parts.steps * parts.waves
    a_bytes = size * (shape.tile_k if gemm.a_layout == "mk" else shape.tile_m)
    b_bytes = size * (shape.tile_k if gemm.b_layout == "nk" else shape.tile_n)
    lines = min(shape.tile_m, gemm.m) + min(shape.tile_n, gemm.n)
    stage = lines * shape.tile_k * size / gpu.architecture.block_shared_bytes
    in_flight = stage * min(shape.stages, steps)
    return {
        "a_width": math.gcd(a_bytes, _LINE_BYTES),
        "b_width": math.gcd(b_bytes, _LINE_BYTES),
        "a_alignment": math.gcd(a_bytes, gemm.a.columns * size, _LINE_BYTES),
        "b_alignment": math.gcd(b_bytes, gemm.b.columns * size, _LINE_BYTES),
        "stage": stage,
        "in_flight": in_flight,
        "in_flight_on_the_gpu": in_flight * min(parts.busy_share * parts.waves, 1),
        "steps": steps,
        "step_time": parts.time_us / steps / LAUNCH_US,
    }


def _of_instruction(shape: Footprint, parts: Estimate, decisions: Mapping[str, int]) -> dict[str, float]:
    rows, columns = (shape.tile_m, shape.tile_n)[:: -1 if decisions.get("swap") else 1]
    consumers = decisions.get("consumers", math.nan)
    busy = min(consumers, parts.waves) if decisions.get("ping_pong") else consumers
    return {"rows": rows, "columns": columns, "busy_consumers": busy}


def _of_grid(shape: Footprint, parts: Estimate, decisions: Mapping[str, int], gpu: Gpu) -> dict[str, float]:
    """How the launched blocks fill the GPU. The next kernel's start early only where they leave room."""
    usable = usable_multiprocessors(gpu.multiprocessors, shape.cluster_m * shape.cluster_n * shape.cluster_k)
    tiles = round(parts.busy_share * parts.waves * gpu.multiprocessors)
    residents = decisions.get("residents", 0) if shape.split_k * shape.cluster_k == 1 else 0
    grid = min(tiles, usable * residents) if residents else tiles
    places = parts.resident_blocks * usable
    last = (grid - 1) % places + 1
    early = shape.dependent_launch * min((places - last) / min(grid, places), 1)
    launch = LAUNCH_US / parts.time_us
    return {
        "grid": grid / gpu.multiprocessors,
        "tiles_of_a_block": ceil_div(tiles, grid),
        "rounds": ceil_div(grid, places),
        "last_round": last / places,
        "room": places / grid,
        "resident_threads": min(grid / gpu.multiprocessors, parts.resident_blocks) * shape.threads,
        "early_successors": early,
        "hidden_launch": early * launch,
        "exposed_launch": (1 - early) * launch,
    }
