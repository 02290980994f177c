"""The order in which clusters take tiles: down a band of `group_m` rows of tiles, then one column on.

Sizes are run-time values, so one binary serves every shape. The launch supplies reciprocals, which keep
divisions out of the time before a kernel's first load.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.plan import Call, ceil_div, minimum
from tuner.rules.wgmma.layout import Decisions

RECIPROCAL_BITS = 42
# A quotient is exact while dividend × divisor < 2^42, and neither exceeds the number of tiles.
MAX_TILES = 2**21 - 1


class TileOrder(NamedTuple):
    """Kernel parameters, as launch expressions or as the kernel's variables. A tile here is a cluster's."""

    tiles: Any
    clusters: Any
    band_tiles: Any
    band_reciprocal: Any
    height: Any
    height_reciprocal: Any
    last_band: Any
    last_height: Any
    last_reciprocal: Any


def parameter_bits(name: str) -> int:
    return 64 if name.endswith("reciprocal") else 32


def launch_values(decisions: Decisions) -> TileOrder:
    rows = ceil_div(Call.m, decisions.tile_m * decisions.cluster_m)
    columns = ceil_div(Call.n, decisions.tile_n * decisions.cluster_n)
    height = minimum(rows, decisions.group_m)
    last_height = (rows - 1) % decisions.group_m + 1
    resident_clusters = (
        Call.multiprocessors * decisions.residents // (decisions.cluster_m * decisions.cluster_n)
    )
    one = 2**RECIPROCAL_BITS
    return TileOrder(
        tiles=rows * columns,
        clusters=minimum(rows * columns, resident_clusters) if decisions.persistent else rows * columns,
        band_tiles=height * columns,
        band_reciprocal=one // (height * columns) + 1,
        height=height,
        height_reciprocal=one // height + 1,
        last_band=(rows - 1) // decisions.group_m,
        last_height=last_height,
        last_reciprocal=one // last_height + 1,
    )


def tile_position(
    index: Any, order: TileOrder, divide: Callable[[Any, Any], Any], select: Callable[[Any, Any, Any], Any]
) -> tuple[Any, Any]:
    """The row and column of tile `index`. `divide` takes a dividend and the divisor's reciprocal."""
    band = divide(index, order.band_reciprocal)
    within = index - band * order.band_tiles
    is_full = band < order.last_band
    column = divide(within, select(is_full, order.height_reciprocal, order.last_reciprocal))
    return band * order.height + within - column * select(is_full, order.height, order.last_height), column
