"""Takes a list through its searches: first a record for every shape, then the gains that matter most."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tuner.api.lanes import Crew, Lane, lanes_of, spread
from tuner.api.result import Result
from tuner.database import Database
from tuner.database.listing import enter_in_order, winning_schedules
from tuner.search.agenda import LEAST_SEARCH_S, LONG_LIST, Agenda, Standing, most_needed_first
from tuner.search.brief import BriefSearch, Offer, Scout
from tuner.search.budget import Budget
from tuner.search.explore import is_over
from tuner.search.ledger import Ledger
from tuner.search.nearby import Winners
from tuner.search.shape import ShapeSearch
from tuner.workload import Gemm
from tuner.workload.gemm import MAX_COUNT

if TYPE_CHECKING:
    from tuner.api.run import Run

SHAPES_AHEAD = 2  # whose candidates are chosen and built while the card works on a brief search


class Passes:
    """`spared` is how many shapes' shares of the budget to leave for later."""

    def __init__(
        self, run: "Run", gemms: Sequence[Gemm], database: Database, crew: Crew, spared: int
    ) -> None:
        self._run, self._database, self._crew, self._gpu = run, database, crew, run.machine.gpu
        self._gemms = _merged(gemms)
        self._refusals = {gemm: run.refusal(gemm) for gemm in self._gemms}
        self._able = [gemm for gemm in self._gemms if not self._refusals[gemm]]
        share = len(self._able) / (len(self._able) + spared) if self._able else 1.0
        self._budget = run.budget.part(share * run.budget.run_left_s)
        self._is_thorough = run.settings.budget_s is not None
        self._winners = Winners(winning_schedules(database, self._gpu))
        self._standings: dict[Gemm, Standing] = {}
        self._results: dict[Gemm, Result] = {}

    def results(self, singled_out: Collection[Gemm]) -> dict[Gemm, Result]:
        """Those in `singled_out` get a whole search however many M share their (N, K)."""
        run, count = self._run, len(self._able)
        is_pressed = count > LONG_LIST or (count > 1 and math.isfinite(self._budget.run_left_s))
        if count > 1 and ((run.measures and is_pressed) or lanes_of(self._crew) > 1):
            enter_in_order(self._database, self._able, self._gpu)
        if not (run.measures and is_pressed):
            self._each(self._gemms, "", self._search_in_full)
            return self._results
        order = [*(g for g in self._gemms if self._refusals[g]), *most_needed_first(self._able, self._gpu)]
        self._shapes_left = {gemm: len(order) - index for index, gemm in enumerate(order)}
        run.listener.began("First records", len(order))
        spread(order, self._search_briefly, self._database, self._crew, run.budget)
        standings = {gemm: self._standings[gemm] for gemm in order if gemm in self._standings}
        agenda = Agenda(standings, self._gpu, self._is_thorough, singled_out)
        if self._budget.shape_left_s:
            self._each(agenda.searches, "Whole searches", partial(self._improve, agenda))
        if agenda.offers and run.budget.run_left_s:
            run.listener.began("Shared winners", len(agenda.offers))
            spread(agenda.offers.items(), self._offer, self._database, self._crew, run.budget)
        return self._results

    def _each(self, gemms: Sequence[Gemm], title: str, tune: Callable[[Gemm, Lane], None]) -> None:
        def work(drawn: Iterator[Gemm], lane: Lane) -> None:
            for gemm in drawn:
                tune(gemm, lane)

        self._run.listener.began(title, len(gemms))
        spread(gemms, work, self._database, self._crew, self._run.budget)

    def _search_in_full(self, gemm: Gemm, lane: Lane, budget: Budget | None = None) -> None:
        if (ledger := self._opened(gemm, lane)) is None:
            return
        run, nearby = self._run, partial(self._winners.near, ledger.space)
        search = ShapeSearch(
            ledger.space, ledger, lane.jobs, budget or self._budget, run.settings.seed, nearby
        )
        measure = partial(search.measure, run.settings.trials, partial(self._progressed, ledger))
        self._progressed(ledger)
        result = run.concluded(ledger, measure if run.measures else search.predict)
        if not run.is_handed_over(result, lane):
            self._finish(result)

    def _improve(self, agenda: Agenda, gemm: Gemm, lane: Lane) -> None:
        left_s = self._budget.shape_left_s
        if left_s >= LEAST_SEARCH_S / 2 or (left_s and self._results[gemm].schedule is None):
            seconds = agenda.seconds_for(gemm, left_s * lanes_of(self._crew))
            self._search_in_full(gemm, lane, self._budget.part(seconds))

    def _search_briefly(self, drawn: Iterator[Gemm], lane: Lane) -> None:
        run, started = self._run, deque[tuple[Ledger, BriefSearch]]()
        trials = run.settings.trials
        with Scout(lane.jobs, run.settings.seed) as scout:
            for gemm in drawn:
                if not run.budget.run_left_s:
                    self._search_in_full(gemm, lane)  # which only looks for a record now
                elif (ledger := self._opened(gemm, lane)) is not None:
                    nearby = partial(self._winners.near, ledger.space)
                    search = BriefSearch(ledger, lane.jobs, scout, trials, nearby, self._is_thorough)
                    started.append((ledger, search))
                # A lane that drew ahead near the end would leave other cards idle.
                is_plenty = lanes_of(self._crew) == 1 or self._shapes_left[gemm] > lanes_of(self._crew)
                while len(started) > SHAPES_AHEAD * bool(is_plenty and run.budget.run_left_s):
                    self._finish_brief(*started.popleft(), lane)
            while started:
                self._finish_brief(*started.popleft(), lane)

    def _finish_brief(self, ledger: Ledger, search: BriefSearch, lane: Lane) -> None:
        run, gemm = self._run, ledger.gemm
        budget = self._budget.part(self._budget.shape_left_s * lanes_of(self._crew) / self._shapes_left[gemm])
        self._progressed(ledger)
        result = run.concluded(ledger, partial(search.finish, budget, partial(self._progressed, ledger)))
        if run.is_handed_over(result, lane):
            return
        self._standings[gemm] = Standing(
            result.time_us, ledger.measured, is_over(ledger, run.settings.trials)
        )
        self._finish(result)

    def _offer(self, drawn: Iterator[tuple[Gemm, Gemm]], lane: Lane) -> None:
        run, started = self._run, deque[tuple[Ledger, Offer]]()
        for gemm, leader in drawn:
            if (winner := self._results[leader].schedule) is not None and run.budget.run_left_s:
                ledger = run.ledger_of(gemm, lane)
                started.append((ledger, Offer(ledger, lane.jobs, winner, run.settings.trials)))
            if len(started) > lane.jobs.build_slots:
                self._finish_offer(*started.popleft())
        while started:
            self._finish_offer(*started.popleft())

    def _finish_offer(self, ledger: Ledger, offer: Offer) -> None:
        """If nothing comes of it, the first record stands."""
        self._progressed(ledger)
        result = self._run.concluded(ledger, partial(offer.finish, self._run.budget))
        self._finish(self._results[ledger.gemm] if result.schedule is None else result)

    def _opened(self, gemm: Gemm, lane: Lane) -> Ledger | None:
        """None if it is unsupported, which is then its result."""
        if reason := self._refusals[gemm] or self._run.obstacle(gemm):
            self._finish(Result(gemm=gemm, gpu=self._gpu.name, status="unsupported", reason=reason))
            return None
        return self._run.ledger_of(gemm, lane)

    def _progressed(self, ledger: Ledger) -> None:
        best_us = min(ledger.times_us().values(), default=None)
        self._run.listener.progressed(ledger.gemm, ledger.measured, best_us)

    def _finish(self, result: Result) -> None:
        if result.status == "measured" and result.schedule is not None:
            self._winners.add(result.gemm, result.schedule)
        self._results[result.gemm] = result
        self._run.listener.finished(result)


def _merged(gemms: Sequence[Gemm]) -> list[Gemm]:
    """Each once, with the sum of its counts."""
    counts: Counter[Gemm] = Counter()
    for gemm in gemms:
        counts[gemm] += gemm.count
    return [g if g.count == count else replace(g, count=min(count, MAX_COUNT)) for g, count in counts.items()]
