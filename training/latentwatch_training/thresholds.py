"""Turn held-out scores into a threshold for every false-alarm rate."""

import numpy as np

from latentwatch.batch import Floats
from latentwatch.manifest import HIGHEST_RATE, LOWEST_RATE, Calibration

ANCHOR_RANK = 5  # above the fifth-highest score, a quantile rests on too few rows
TAIL_SHARE = 0.1  # of the scores, whose spread says how heavy the tail is
TAIL_ROWS = 200
HEAVIEST_TAIL = 1.0  # so that a few faults among the held-out rows cannot blind the model
SMALLEST_THRESHOLD = 1e-9  # under this, an error is float32's rounding


def calibrate(scores: Floats) -> Calibration:
    """A new normal row passes the k-th highest of n scores with chance k / (n + 1).

    Rarer rates than the data can show follow a power law, fitted to the highest scores by Hill's
    estimator. Real tails are mostly lighter, so the error is toward fewer alarms.
    """
    descending = np.sort(np.maximum(scores, SMALLEST_THRESHOLD))[::-1]
    count = len(descending)
    decades = np.log10(LOWEST_RATE), 0
    rates = np.logspace(*decades, 61)
    rates = np.append(rates[rates < HIGHEST_RATE], HIGHEST_RATE)
    ranks = rates * (count + 1)

    tail = np.log(descending[: int(np.clip(TAIL_SHARE * count, 2 * ANCHOR_RANK, TAIL_ROWS)) + 1])
    heaviness = min(float(np.mean(tail[:-1] - tail[-1])), HEAVIEST_TAIL)
    anchor = min(ANCHOR_RANK, count)
    beyond = np.maximum(anchor / ranks, 1) ** heaviness
    thresholds = beyond * np.interp(np.maximum(ranks, anchor), np.arange(1, count + 1), descending)
    # With duplicate rows a threshold equals their score, and rounding must not tip them over.
    return Calibration(tuple(rates.tolist()), tuple((thresholds * (1 + 1e-4)).tolist()))
