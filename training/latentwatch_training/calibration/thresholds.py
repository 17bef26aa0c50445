"""Turn held-out scores into a threshold for every false-alarm rate."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Floats, Mask
from latentwatch.model.manifest import HIGHEST_RATE, LOWEST_RATE, Calibration
from latentwatch_training.data.statistics import effective_sample_size

RATES = np.append(np.geomspace(LOWEST_RATE, 0.1, 51), [0.2, 0.3, HIGHEST_RATE])
ANCHOR_RANK = 5  # quantiles above the fifth-highest score are extrapolated
TAIL_SHARE = 0.1  # of the scores, used to estimate the tail index
TAIL_ROWS = 100
MAX_TAIL_INDEX = 1.0  # so that a few faults among the held-out rows cannot inflate the threshold
MAX_AUTO_TAIL_INDEX = 0.5  # a mean of several terms has a lighter tail
MIN_THRESHOLD = 1e-9  # under this, an error is float32's rounding
MIN_PERIOD_ROWS = 100
STREAK_MARGIN = 1.12
STANDARD_ERRORS = 2.5  # the safety margin


def calibrate(scores: Floats, max_tail_index: float = MAX_TAIL_INDEX) -> Calibration:
    """Compute a threshold for each false-alarm rate, which is treated as an upper bound.

    `scores` must be in time order. A new normal row exceeds the k-th highest of n scores with
    probability k / (n + 1). Rarer rates are extrapolated with a power law, fitted by Hill's
    estimator. The rate and the level then get a margin that depends on the effective sample size.
    """
    logs = np.log(np.maximum(scores, MIN_THRESHOLD))
    descending, count = np.sort(logs)[::-1], len(logs)
    in_tail = logs > np.quantile(logs, 1 - TAIL_SHARE)
    samples, tail_samples = effective_sample_size(np.c_[logs, in_tail]).tolist()
    ranks = (count + 1) * RATES / (1 + STANDARD_ERRORS * _relative_error(RATES, tail_samples))

    tail = descending[: int(np.clip(TAIL_SHARE * count, 2 * ANCHOR_RANK, TAIL_ROWS)) + 1]
    tail_index = min(float(np.mean(tail[:-1] - tail[-1])), max_tail_index)
    anchor = min(ANCHOR_RANK, count)
    levels = np.interp(np.maximum(ranks, anchor), np.arange(1, count + 1), descending)
    levels += tail_index * np.log(np.maximum(anchor / ranks, 1))
    # The minimum margin stops rounding from pushing duplicate rows over the threshold.
    levels += max(STANDARD_ERRORS * logs.std() / np.sqrt(samples), 1e-4)
    return Calibration(tuple(RATES.tolist()), tuple(np.exp(levels).tolist()), tail_samples)


def calibrate_by_period(scores: Floats, periods: Sequence[Mask]) -> Calibration:
    """For the `auto` score: thresholds that also hold in each period of the history."""
    whole, *others = (
        calibrate(own, MAX_AUTO_TAIL_INDEX)
        for own in [scores, *(scores[x] for x in periods if x.sum() >= MIN_PERIOD_ROWS)]
    )

    levels = [x.thresholds for x in (whole, *others)]
    return replace(whole, thresholds=tuple(np.max(levels, axis=0).tolist()))


def against_streaks(calibration: Calibration, averaged: Calibration) -> Calibration:
    """Add a margin over the `averaged` part of a score, at the rates that page people.

    That part passes a threshold in streaks, and those open incidents.
    """
    margins = np.interp(np.log(RATES), np.log([0.001, 0.01]), [STREAK_MARGIN, 1])
    levels = np.maximum(calibration.thresholds, margins * averaged.thresholds)
    return replace(calibration, thresholds=tuple(levels.tolist()))


def likely_rates(calibration: Calibration, rate: float) -> tuple[float, float]:
    """The range in which the real false-alarm rate should lie, while nothing changes."""
    error = float(_relative_error(np.array(rate), calibration.independent_samples))
    return rate / (1 + 2 * STANDARD_ERRORS * error) ** 2, rate


def _relative_error(rates: Floats, samples: float) -> Floats:
    return 1 / np.sqrt(np.maximum(rates * samples, 1))
