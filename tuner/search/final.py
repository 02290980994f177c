"""The final: the fastest trials and the standing records are checked in full and timed together."""

from collections.abc import Mapping
from dataclasses import replace

from tuner.database import Failure, Record, Status
from tuner.jobs import Jobs
from tuner.measure.floor import math_floor_us
from tuner.plan import Kernel, Schedule
from tuner.search.ledger import Ledger

FINALISTS = 8
FINALIST_MARGIN = 1.15  # over the fastest trial; a short timing is not wrong by more
RACE_S = 0.2
# Past this much math a call, the card meets its power limit, and its clock takes a while to settle.
POWER_LIMITED_US = 10.0
POWER_LIMITED_RACE_S = 1.5


def race_seconds(ledger: Ledger) -> float:
    return POWER_LIMITED_RACE_S if math_floor_us(ledger.gemm, ledger.gpu) > POWER_LIMITED_US else RACE_S


def hold_final(ledger: Ledger, jobs: Jobs, built: Mapping[Schedule, Kernel], seconds: float) -> None:
    """Stores each family's winner, unless the records already reflect every trial.

    A finalist that fails becomes a failed trial. If a family loses all of its finalists, the next come up.
    """
    while any(_is_due(ledger, rule) for rule in ledger.rules):
        entrants = _entrants(ledger, jobs, built)
        results = jobs.final(ledger.gemm, [entrant.kernel for entrant in entrants], seconds).result()
        timed = []
        for entrant, result in zip(entrants, results, strict=True):
            if isinstance(result, Failure):
                ledger.add(entrant.schedule, result, entrant.environment)
            else:
                timed.append(replace(entrant, time_us=result))
        winners = {
            each.schedule.rule: each for each in sorted(timed, key=lambda each: each.rank, reverse=True)
        }
        for rule in winners.keys() & ledger.rules:
            winners[rule] = replace(winners[rule], trials=len(ledger.times_us(rule)))
        ledger.replace_records(Status.MEASURED, list(winners.values()))


def _is_due(ledger: Ledger, rule: str) -> bool:
    trials = len(ledger.times_us(rule))
    records = [record for record in ledger.records(Status.MEASURED) if record.schedule.rule == rule]
    return trials > 0 and not any(ledger.is_current(record) and record.trials == trials for record in records)


def _entrants(ledger: Ledger, jobs: Jobs, built: Mapping[Schedule, Kernel]) -> list[Record]:
    """A stale record gives way to its family's current trials, among which its schedule was tried first."""
    standing = ledger.records(Status.MEASURED)
    entrants = {
        r.schedule: r for r in standing if ledger.is_current(r) or not ledger.times_us(r.schedule.rule)
    }
    challengers = [schedule for schedule in _finalists(ledger) if schedule not in entrants]
    builds = {
        schedule: jobs.build(ledger.gemm, schedule) for schedule in challengers if schedule not in built
    }
    for schedule in challengers:
        kernel = built[schedule] if schedule in built else builds[schedule].result()
        if isinstance(kernel, Failure):
            ledger.add(schedule, kernel)
        else:
            environment = ledger.environments[schedule.rule]
            entrants[schedule] = Record(
                ledger.gemm, ledger.gpu, schedule, environment, Status.MEASURED, kernel
            )
    return list(entrants.values())


def _finalists(ledger: Ledger) -> list[Schedule]:
    times = ledger.times_us()
    ranked = sorted(times, key=times.__getitem__)
    close = [
        schedule for schedule in ranked[:FINALISTS] if times[schedule] <= FINALIST_MARGIN * times[ranked[0]]
    ]
    family_leaders = {schedule.rule: schedule for schedule in reversed(ranked)}
    return list(dict.fromkeys([*close, *family_leaders.values()]))
