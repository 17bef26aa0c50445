"""Statistics that are robust to missing values, outliers and autocorrelation."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats
from latentwatch.model.imputation import impute

Kind = TypeVar("Kind", bound=np.generic)

RIDGE = 1e-4  # added to the eigenvalues of the scaled covariance, to regularise it
SAMPLE_ROWS = 20_000
IMPUTATION_ROUNDS = 8
WINSOR_RANGES = 3.0  # clip at this many widths of the 5-95% range beyond that range


def winsorise(values: Floats) -> Floats:
    """Clip extreme values, so that one error code such as 7999 cannot inflate the variance."""
    low, high = np.nanquantile(subsample(values), [0.05, 0.95], axis=0)
    margin = np.where(high > low, WINSOR_RANGES * (high - low), np.inf)
    return values.clip(low - margin, high + margin)


def subsample(values: NDArray[Kind], limit: int = SAMPLE_ROWS) -> NDArray[Kind]:
    """At most `limit` rows, in order. They are random, so no cycle or asset is favoured."""
    if len(values) <= limit:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), limit, replace=False))]


def whitening(scaled: Floats) -> Floats:
    """The whitening matrix W: |(x - mean) W| squared is Hotelling's T-squared."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(scaled.T)))
    matrix: Floats = axes / np.sqrt(np.maximum(variances, 0) + RIDGE)
    return matrix


def fill_missing(values: Floats, from_other_sensors: bool = False) -> Floats:
    """Impute missing values with the sensor's mean, or from the other sensors in the row."""
    gaps = np.isnan(values)
    if not gaps.any():
        return values
    known = winsorise(np.where(gaps.all(axis=0), 0, values))
    centre, spread = np.nanmean(known, axis=0), np.nanstd(known, axis=0)
    spread[spread == 0] = 1
    scaled, precision = (known - centre) / spread, None
    sample = subsample(scaled, 5000)
    for _ in range(IMPUTATION_ROUNDS if from_other_sensors else 0):
        matrix = whitening(impute(sample, precision))
        precision = matrix @ matrix.T
    return np.where(gaps, centre + spread * impute(scaled, precision), values)


def effective_sample_size(series: Floats) -> Floats:
    """The effective sample size of each column, from its autocorrelation."""
    length = len(series)
    if length > SAMPLE_ROWS:  # downsample by averaging, which keeps the slow components
        size = length // SAMPLE_ROWS + 1
        means = series[: length // size * size].reshape(-1, size, series.shape[1]).mean(axis=1)
        gain = series.var(axis=0) / np.maximum(means.var(axis=0), 1e-300)
        complete: Floats = np.clip(effective_sample_size(means) * gain, 1, length)
        return complete
    spectrum = np.abs(np.fft.rfft(series - series.mean(axis=0), 2 * length, axis=0)) ** 2
    covariance = np.fft.irfft(spectrum, axis=0)[:length]
    correlation = covariance / np.maximum(covariance[0], 1e-300)
    correlation_time = (
        2 * np.sum(correlation * np.logical_and.accumulate(correlation > 0), axis=0) - 1
    )
    samples: Floats = length / np.maximum(correlation_time, 1)
    return samples
