"""Tunes one workload: by measuring where there is a card, and by the model alone where there is none."""

from collections.abc import Callable, Sequence

from tuner.database import Failure, Record, Status
from tuner.jobs import Jobs
from tuner.plan import Schedule
from tuner.search.budget import Budget
from tuner.search.evolution import Evolution
from tuner.search.explore import Explorer, is_over
from tuner.search.final import FINAL_SHARE, hold_final, race_seconds
from tuner.search.ledger import Ledger
from tuner.search.model import CostModel, Prior
from tuner.search.safe import SafeKernel
from tuner.search.shipped import prior_for_predicting, prior_for_searching
from tuner.search.space import Space

MOST_PREDICTED_BUILDS = 32  # under a heavy prologue, most tiles spill


class ShapeSearch:
    def __init__(
        self,
        space: Space,
        ledger: Ledger,
        jobs: Jobs,
        budget: Budget,
        seed: int,
        nearby: Callable[[], Sequence[Schedule]] = tuple,
    ) -> None:
        """`nearby` finds the winners of similar workloads. It is slow in a large database."""
        self._space, self._ledger, self._jobs, self._budget, self._seed = space, ledger, jobs, budget, seed
        self._nearby = nearby

    def measure(self, trials: int, progressed: Callable[[], None]) -> Record | None:
        """Measures until the workload has `trials` current trials, no gain is left, or its share is spent."""
        ledger, budget = self._ledger, self._budget
        if not budget.run_left_s:
            return ledger.best_record(Status.MEASURED)
        race_s = min(race_seconds(ledger), FINAL_SHARE * budget.shape_left_s)
        safe, kernels = SafeKernel(ledger, self._jobs), {}
        if not is_over(ledger, trials):
            evolution = self._evolution(prior_for_searching(ledger.gpu))
            winners = ledger.earlier_winners(), self._nearby()
            explorer = Explorer(ledger, self._jobs, trials, evolution, *winners)
            explorer.run(lambda: budget.is_spent(race_s, may_borrow=not ledger.times_us()), progressed)
            kernels = explorer.kernels
        hold_final(ledger, self._jobs, kernels, race_s, budget)
        record = ledger.best_record(Status.MEASURED)
        if record is not None and not budget.interrupted:
            safe.keep()
        return record

    def predict(self) -> Record | None:
        """Compiles the model's best pick that builds cleanly, unless a measured record stands already."""
        ledger = self._ledger
        standing = ledger.best_record(Status.MEASURED) or ledger.best_record(Status.PREDICTED)
        if (standing is not None and standing.status is Status.MEASURED) or not self._budget.run_left_s:
            return standing
        evolution = self._evolution(prior_for_predicting(ledger.gpu))
        evolution.adopt(self._nearby(), 0)
        for schedule in evolution.fallbacks()[:MOST_PREDICTED_BUILDS]:
            if standing is not None and standing.schedule == schedule and ledger.is_current(standing):
                break
            kernel = self._jobs.build(ledger.gemm, schedule).result()
            if isinstance(kernel, Failure):
                ledger.add(schedule, kernel)
                continue
            environment = ledger.environments[schedule.rule]
            record = Record(ledger.gemm, ledger.gpu, schedule, environment, Status.PREDICTED, kernel)
            ledger.replace_records(Status.PREDICTED, [record], ledger.rules)
            return record
        return standing

    def _evolution(self, prior: Prior | None) -> Evolution:
        model = CostModel(self._ledger.history(), self._seed, prior)
        return Evolution(self._space, model, self._space.random(self._seed))
