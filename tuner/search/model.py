"""The cost model: XGBoost with a ranking objective, on top of the analytic estimate.

A score starts as the estimate. One set of trees adds what other workloads taught; a second, which is cheap
to refit after every few measurements, adds what this workload teaches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xgboost

from tuner.search.features import Features

# Score for a factor of e in time. Under the pairwise loss, 10% faster then means odds of e to 1.
SCORE_PER_LOG_TIME = 10.0
TIE_LOG_TIME = 0.01  # times this close are noise, and teach nothing
MIN_SAMPLES = 4
HISTORY_TREES, OWN_TREES = 100, 30
_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 6,
    "lambdarank_normalization": False,
    "lambdarank_score_normalization": False,
    "eta": 0.2,
    "lambda": 4.0,
    "min_child_weight": 0.5,
    "colsample_bynode": 0.6,
    "max_bin": 64,
    "nthread": 1,  # the other cores are compiling
}


class Sample(NamedTuple):
    features: Features
    time_us: float


class CostModel:
    def __init__(self, history: Sequence[Sequence[Sample]], seed: int) -> None:
        """`history` holds the measurements of other workloads, a sequence for each."""
        self._seed = seed % 2**31
        self._boosters: list[xgboost.Booster] = []
        self._fit(history, HISTORY_TREES, depth=5)
        self._history_boosters = len(self._boosters)

    def refit(self, samples: Sequence[Sample]) -> None:
        """`samples` are all the measurements of the workload in hand."""
        del self._boosters[self._history_boosters :]
        self._fit([samples], OWN_TREES, depth=3)

    def scores(self, features: Sequence[Features]) -> np.ndarray:
        """Higher is faster."""
        scores = -SCORE_PER_LOG_TIME * np.log([each.estimate_us for each in features])
        if self._boosters:
            matrix = _matrix(features)
            for booster in self._boosters:
                scores = booster.inplace_predict(matrix, base_margin=scores, predict_type="margin")
        return scores

    def _fit(self, groups: Sequence[Sequence[Sample]], trees: int, depth: int) -> None:
        groups = [group for group in groups if len(group) >= MIN_SAMPLES]
        if not groups:
            return
        features = [sample.features for group in groups for sample in group]
        data = xgboost.DMatrix(
            _matrix(features),
            label=np.concatenate([_relevance(group) for group in groups]),
            group=[len(group) for group in groups],
            base_margin=self.scores(features),
            nthread=1,
        )
        self._boosters.append(
            xgboost.train({**_PARAMETERS, "max_depth": depth, "seed": self._seed}, data, trees)
        )


def _matrix(features: Sequence[Features]) -> np.ndarray:
    return np.array([each.values for each in features], dtype=np.float32)


def _relevance(group: Sequence[Sample]) -> np.ndarray:
    times = np.array([sample.time_us for sample in group])
    slowness = np.floor(np.log(times / times.min()) / TIE_LOG_TIME)
    return slowness.max() - slowness
