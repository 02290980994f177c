"""What a short timing misses at the power limit: the energy that a tiling spends on fetching.

The costs are shares of a sustained time, for each element that is moved for one multiply-add.
"""

from tuner.measure.floor import is_power_limited
from tuner.plan import Schedule
from tuner.rules.families import family_of
from tuner.search.space import Space

SENDING_COST = 1.5  # by the L2, once for a whole cluster
RECEIVING_COST = 5.5  # into a block's shared memory


def heat_handicap(space: Space, schedule: Schedule) -> float:
    """A light one, for a heat whose leaders then race under the limit."""
    return _handicap(space, schedule, receiving_cost=0)


def sustained_handicap(space: Space, schedule: Schedule) -> float:
    """The whole of it, for a choice that no such race follows."""
    return _handicap(space, schedule, RECEIVING_COST)


def _handicap(space: Space, schedule: Schedule, receiving_cost: float) -> float:
    if not is_power_limited(space.gemm, space.gpu):
        return 1.0
    shape = family_of(schedule).footprint(space.gemm, schedule, space.gpu)
    sent = 1 / (shape.tile_m * shape.cluster_m) + 1 / (shape.tile_n * shape.cluster_n)
    return 1 + SENDING_COST * sent + receiving_cost * (1 / shape.tile_m + 1 / shape.tile_n)
