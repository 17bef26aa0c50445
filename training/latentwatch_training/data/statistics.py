"""Estimates that hold up on real histories: with gaps, wild values and slow signals."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats
from latentwatch.model.imputation import impute

Kind = TypeVar("Kind", bound=np.generic)

RIDGE = 1e-4  # of a sensor's variance: no relation is trusted beyond this
SAMPLE_ROWS = 20_000
FILL_ROUNDS = 8
WILD_RANGES = 3.0  # beyond the central range, by this many times its width


def tamed(values: Floats) -> Floats:
    """With wild values pulled in, so that one 7999 cannot set a sensor's spread."""
    low, high = np.nanquantile(thinned(values), [0.05, 0.95], axis=0)
    reach = np.where(high > low, WILD_RANGES * (high - low), np.inf)
    return values.clip(low - reach, high + reach)


def thinned(values: NDArray[Kind], most: int = SAMPLE_ROWS) -> NDArray[Kind]:
    """At most so many rows, at random so that no cycle and no asset is favoured."""
    if len(values) <= most:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), most, replace=False))]


def whitening(scaled: Floats) -> Floats:
    """W, for which |(x - mean) W| squared is Hotelling's distance."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(scaled.T)))
    matrix: Floats = axes / np.sqrt(np.maximum(variances, 0) + RIDGE)
    return matrix


def filled(values: Floats, by_others: bool = False) -> Floats:
    """With each gap set to its sensor's mean, or estimated from the rest of its row."""
    gaps = np.isnan(values)
    if not gaps.any():
        return values
    known = tamed(np.where(gaps.all(axis=0), 0, values))
    centre, spread = np.nanmean(known, axis=0), np.nanstd(known, axis=0)
    spread[spread == 0] = 1
    scaled, precision = (known - centre) / spread, None
    sample = thinned(scaled, 5000)
    for _ in range(FILL_ROUNDS if by_others else 0):
        matrix = whitening(impute(sample, precision))
        precision = matrix @ matrix.T
    return np.where(gaps, centre + spread * impute(scaled, precision), values)


def independent_samples(series: Floats) -> Floats:
    """For each column, how many independent draws would fix its mean as well as it does."""
    length = len(series)
    if length > SAMPLE_ROWS:  # means of neighbours keep all that is slow
        size = length // SAMPLE_ROWS + 1
        means = series[: length // size * size].reshape(-1, size, series.shape[1]).mean(axis=1)
        gain = series.var(axis=0) / np.maximum(means.var(axis=0), 1e-300)
        complete: Floats = np.clip(independent_samples(means) * gain, 1, length)
        return complete
    spectrum = np.abs(np.fft.rfft(series - series.mean(axis=0), 2 * length, axis=0)) ** 2
    covariance = np.fft.irfft(spectrum, axis=0)[:length]
    correlation = covariance / np.maximum(covariance[0], 1e-300)
    memory = 2 * np.sum(correlation * np.logical_and.accumulate(correlation > 0), axis=0) - 1
    samples: Floats = length / np.maximum(memory, 1)
    return samples
