"""How a search spends its trials, which depends on how many it has."""

from typing import NamedTuple

FEW_TRIALS = 32
TRIALS_TO_A_CLIMB = 3


class Tactics(NamedTuple):
    # Cores may stay idle, or a search would have chosen every candidate before the first result.
    trials_to_a_slot: int = 4
    least_batch: int = 4
    climbed_tiles: int = 0  # the leading ones, whose other decisions the model settles before any trial
    tries_every_family: bool = True


USUAL = Tactics()
BRIEF = Tactics(tries_every_family=False)


def tactics_for(trials: int) -> Tactics:
    """With few trials, there are too few rounds to breed the model's best, or to learn from large batches."""
    if trials > FEW_TRIALS:
        return USUAL
    return Tactics(trials_to_a_slot=8, least_batch=2, climbed_tiles=trials // TRIALS_TO_A_CLIMB)
