"""Hotelling's T-squared, and PCA's T-squared and Q, with latentwatch's smoothing and threshold."""

import numpy as np

from latentwatch.model.lasting import BREADTH
from latentwatch.model.recent_past import recent_median
from latentwatch.runs import Runs
from latentwatch_training.calibration.thresholds import calibrate
from latentwatch_training.data.statistics import RIDGE

EXPLAINED = 0.9  # of the variance, by PCA's components
HOLDOUT = 0.3


def hotelling(squares, variances, _):
    return (squares / (variances + RIDGE)).sum(axis=1)


def pca_t2(squares, variances, kept):
    return hotelling(squares[:, :kept], variances[:kept], kept)


def pca_q(squares, _, kept):
    return squares[:, kept:].sum(axis=1)


def smoothed(scores):
    """The geometric mean of each score and of the moving average of their medians of three."""
    logs = np.log(scores + 1e-9).astype(np.float32)[:, None]
    runs, rows = Runs(np.zeros(len(logs), int)), np.arange(len(logs))
    medians = recent_median(logs, rows < 2, runs, np.zeros((1, 2, 1), np.float32))
    weights = 1 / np.minimum(rows + 1, BREADTH)
    _, averages = runs.advance_average(medians, weights, np.zeros((1, 1), np.float32))
    return np.exp((logs + averages)[:, 0].astype(float) / 2)


def fit(statistic, rate, table):
    sensors = [name for name in table.columns if name != "time"]
    history = table.select(sensors).to_numpy().astype(float)
    centre, spread = np.nanmean(history, axis=0), np.nanstd(history, axis=0)

    def scaled(values):
        return np.nan_to_num((values - centre) / np.where(spread > 1e-12, spread, 1))

    def fitted_to(values):
        variances, axes = (x[..., ::-1] for x in np.linalg.eigh(np.cov(scaled(values).T)))
        kept = np.searchsorted(np.cumsum(variances), EXPLAINED * variances.sum()) + 1

        def score(rows):
            scores = statistic((scaled(rows) @ axes) ** 2, variances, min(kept, len(axes) - 1))
            return smoothed(scores) if "time" in table.columns else scores

        return score

    first, last = np.split(history, [round((1 - HOLDOUT) * len(history))])
    score = fitted_to(first)
    threshold = calibrate(score(last)).threshold(rate)
    return lambda rows: ((s := score(rows.select(sensors).to_numpy())), s > threshold)
