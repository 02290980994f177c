"""How a search ends: with a descent over the leader's neighbours, until none of them gains.

All of it follows from the ledger, so a later run with the same limit comes to the same end.
"""

import math
from typing import NamedTuple

from tuner.plan import Schedule
from tuner.search.ledger import Ledger

LEAST_GAIN = 0.005  # a smaller one is within a short timing's noise
PATIENCE_SHARE, LEAST_PATIENCE = 3 / 8, 32  # of the limit: so many trials without a gain start the descent
LAST_SHARE = 1 / 8  # of the limit, which goes to the descent in any case
HOPELESS = 1.15  # a neighbour's estimate over the leader's


class Lead(NamedTuple):
    schedule: Schedule | None  # the last that gained
    trials_since: int


def lead_of(ledger: Ledger) -> Lead:
    counted = {trial.schedule for trial in ledger.counted()}
    times_us = ledger.ranked_us()
    leader, to_beat_us, since = None, math.inf, 0
    for schedule in ledger.trials:
        since += schedule in counted
        if times_us.get(schedule, math.inf) < to_beat_us:
            leader, to_beat_us, since = schedule, (1 - LEAST_GAIN) * times_us[schedule], 0
    return Lead(leader, since)


def is_stalled(lead: Lead, trials: int) -> bool:
    return lead.schedule is not None and lead.trials_since >= max(PATIENCE_SHARE * trials, LEAST_PATIENCE)


def untried_neighbours(ledger: Ledger, lead: Lead) -> list[Schedule]:
    """Those that stand a chance."""
    if lead.schedule is None:
        return []
    limit_us = HOPELESS * ledger.space.estimate_us(lead.schedule)
    untried = (each for each in ledger.space.neighbours(lead.schedule) if each not in ledger.trials)
    return [each for each in untried if ledger.space.estimate_us(each) <= limit_us]


def has_converged(ledger: Ledger, trials: int) -> bool:
    lead = lead_of(ledger)
    return is_stalled(lead, trials) and not untried_neighbours(ledger, lead)
