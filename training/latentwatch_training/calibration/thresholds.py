"""Turn held-out scores into a threshold for every false-alarm rate."""

import numpy as np

from latentwatch.batch import Floats
from latentwatch.model.manifest import HIGHEST_RATE, LOWEST_RATE, Calibration
from latentwatch_training.data.statistics import independent_samples

RATES = np.append(np.geomspace(LOWEST_RATE, 0.1, 51), [0.2, 0.3, HIGHEST_RATE])
ANCHOR_RANK = 5  # above the fifth-highest score, a quantile rests on too few rows
TAIL_SHARE = 0.1  # of the scores, whose spread says how heavy the tail is
TAIL_ROWS = 100
HEAVIEST_TAIL = 1.0  # so that a few faults among the held-out rows cannot blind the model
SMALLEST_THRESHOLD = 1e-9  # under this, an error is float32's rounding
CAUTION = 2.5  # standard errors


def calibrate(scores: Floats) -> Calibration:
    """Each rate is an upper bound. `scores` are in time order, so their memory can be seen.

    A new normal row passes the k-th highest of n scores with chance k / (n + 1). Rarer rates than
    the rows can show follow a power law, fitted to the highest scores by Hill's estimator. Both
    the rate and the level are then moved by their standard errors, which grow as the block holds
    fewer independent samples.
    """
    logs = np.log(np.maximum(scores, SMALLEST_THRESHOLD))
    descending, count = np.sort(logs)[::-1], len(logs)
    in_tail = logs > np.quantile(logs, 1 - TAIL_SHARE)
    samples, tail_samples = independent_samples(np.c_[logs, in_tail]).tolist()
    ranks = (count + 1) * RATES / (1 + CAUTION * _relative_error(RATES, tail_samples))

    tail = descending[: int(np.clip(TAIL_SHARE * count, 2 * ANCHOR_RANK, TAIL_ROWS)) + 1]
    heaviness = min(float(np.mean(tail[:-1] - tail[-1])), HEAVIEST_TAIL)
    anchor = min(ANCHOR_RANK, count)
    levels = np.interp(np.maximum(ranks, anchor), np.arange(1, count + 1), descending)
    levels += heaviness * np.log(np.maximum(anchor / ranks, 1))
    # The least margin keeps rounding from tipping duplicate rows over a threshold equal to them.
    levels += max(CAUTION * logs.std() / np.sqrt(samples), 1e-4)
    return Calibration(tuple(RATES.tolist()), tuple(np.exp(levels).tolist()), tail_samples)


def likely_rates(calibration: Calibration, rate: float) -> tuple[float, float]:
    """The range in which the real false-alarm rate should lie, while nothing changes."""
    error = float(_relative_error(np.array(rate), calibration.independent_samples))
    return rate / (1 + 2 * CAUTION * error) ** 2, rate


def _relative_error(rates: Floats, samples: float) -> Floats:
    return 1 / np.sqrt(np.maximum(rates * samples, 1))
