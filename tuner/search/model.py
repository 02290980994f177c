"""The cost model: XGBoost with a ranking objective, on top of the analytic estimate.

A score starts as the estimate. The shipped trees add what the project's own trials taught, a second set what
the user's other workloads did, and a third, which is cheap to refit, what this workload teaches.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xgboost

from tuner.plan import Schedule
from tuner.search.features import Features
from tuner.search.objective import SCORE_PER_LOG_TIME, Gaps

MIN_SAMPLES = 4
HISTORY_TREES, OWN_TREES = 100, 30
HISTORY_TREES_AFTER_PRIOR = 40
# A search ranks thousands of schedules, and would find wherever the prior's trees are wildly wrong.
LARGEST_CORRECTION = 0.6 * SCORE_PER_LOG_TIME
_PARAMETERS = {
    "eta": 0.2,
    "lambda": 10.0,
    "min_child_weight": 0.5,
    "colsample_bynode": 0.6,
    "max_bin": 64,
    "nthread": 1,  # the other cores are compiling
}


Choice = tuple[str, str, int]  # a rule family, one of its decisions, and a value


def choices_in(schedules: Iterable[Schedule]) -> set[Choice]:
    return {(each.rule, name, value) for each in set(schedules) for name, value in each.decisions}


class Sample(NamedTuple):
    features: Features
    time_us: float


class Prior(NamedTuple):
    """Trees that were fitted beforehand, and the share of their correction that counts."""

    trees: xgboost.Booster
    weight: float
    seen: frozenset[Choice] = frozenset()

    def corrections(self, matrix: np.ndarray) -> np.ndarray:
        margins = self.trees.inplace_predict(matrix, base_margin=np.zeros(len(matrix)), predict_type="margin")
        return self.weight * np.clip(margins, -LARGEST_CORRECTION, LARGEST_CORRECTION)


class CostModel:
    def __init__(self, history: Sequence[Sequence[Sample]], seed: int, prior: Prior | None = None) -> None:
        """`history` holds the measurements of other workloads, a sequence for each."""
        self._seed, self._prior = seed % 2**31, prior
        self._boosters: list[xgboost.Booster] = []
        self._fit(history, HISTORY_TREES if prior is None else HISTORY_TREES_AFTER_PRIOR, depth=5)
        self._history_boosters = len(self._boosters)
        self.seen = choices_in(sample.features.schedule for group in history for sample in group)
        self.seen |= prior.seen if prior is not None else set()

    def copy(self) -> "CostModel":
        """One that another workload can refit."""
        twin = copy.copy(self)
        twin._boosters = self._boosters[: self._history_boosters]
        return twin

    def refit(self, samples: Sequence[Sample]) -> None:
        """`samples` are all the measurements of the workload in hand."""
        del self._boosters[self._history_boosters :]
        self._fit([samples], OWN_TREES, depth=3)

    def scores(self, features: Sequence[Features]) -> np.ndarray:
        """Higher is faster."""
        return self._scores(features, _matrix(features))

    def next_trees(
        self, groups: Sequence[Sequence[Sample]], trees: int, settings: Mapping[str, object]
    ) -> xgboost.Booster:
        """Trees that correct its scores, from the times within each group. `settings` are XGBoost's."""
        features = [sample.features for group in groups for sample in group]
        matrix = _matrix(features)
        data = xgboost.DMatrix(matrix, base_margin=self._scores(features, matrix), nthread=1)
        gaps = Gaps([[sample.time_us for sample in group] for group in groups])
        return xgboost.train({**_PARAMETERS, **settings, "seed": self._seed}, data, trees, obj=gaps)

    def _scores(self, features: Sequence[Features], matrix: np.ndarray) -> np.ndarray:
        scores = -SCORE_PER_LOG_TIME * np.log([each.estimate_us for each in features])
        if self._prior is not None:
            scores += self._prior.corrections(matrix)
        for booster in self._boosters:
            scores = booster.inplace_predict(matrix, base_margin=scores, predict_type="margin")
        return scores

    def _fit(self, groups: Sequence[Sequence[Sample]], trees: int, depth: int) -> None:
        if groups := [group for group in groups if len(group) >= MIN_SAMPLES]:
            self._boosters.append(self.next_trees(groups, trees, {"max_depth": depth}))


def _matrix(features: Sequence[Features]) -> np.ndarray:
    return np.array([each.values for each in features], dtype=np.float32)
