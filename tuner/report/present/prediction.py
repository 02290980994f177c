"""The cost model's predictions against measured times."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from tuner.search.evaluation import ESTIMATE, MODEL, Verdict

_INCHES = 9.6, 5.0


def prediction_plot(verdicts: Sequence[Verdict]) -> Figure:
    """A ranking has no scale, so each time is shown over the median of its pool."""
    figure = Figure(figsize=_INCHES, layout="constrained", facecolor="white")
    measured = _relative([np.array(list(verdict.pool.times_us.values())) for verdict in verdicts])
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, method in zip(panels, (MODEL, ESTIMATE), strict=True):
        predicted = _relative([verdict.predicted[method] for verdict in verdicts])
        axes.scatter(measured, predicted, s=5, alpha=0.25, linewidths=0, rasterized=True)
        axes.axline((1, 1), (2, 2), color="black", linewidth=0.7)
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.set(title=method, xlabel="measured time / its pool's median")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    panels[0].set_ylabel("predicted time / its pool's median")
    figure.suptitle(f"{len(measured):,} schedules of {len(verdicts)} workloads whose (N, K) was held out")
    return figure


def _relative(pools: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([times / np.median(times) for times in pools])
