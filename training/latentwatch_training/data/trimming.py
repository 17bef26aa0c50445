"""Find unlabelled faults, to exclude them from fitting and calibration."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from latentwatch.batch import Floats, Ints, Mask
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.statistics import subsample, whitening, winsorise

BULK, EDGE = 0.8, 0.94  # score quantiles that are assumed to be free of faults
CLEAN_SHARE = 2e-4  # the maximum share trimmed from clean data with a power-law tail
LIGHT_TAIL = 1.8  # a sensor's 99th percentile of deviations over its 90th; a Gaussian has 1.57
FAR = 3.2  # times that 90th percentile, which is 5.3 standard deviations
MIN_CUTOFF = 2.0  # times the score at the EDGE quantile
NEIGHBOURS = 7  # rows in the rolling median that finds weak but sustained faults
MARGIN = 4  # rows also trimmed on each side of a sustained fault
ROUNDS = 3
# Trim isolated outliers less before fitting: they harm a fit little, unlike a threshold.
ISOLATED_LENIENCY = 5.0
ROUTINE_DAYS, ROUTINE_SHARE = 4, 0.5
SLOT = 600  # seconds of the day
SLOTS_A_DAY = 86_400 // SLOT


@dataclass(frozen=True)
class Period:
    asset: str
    first: int  # in the user's data, from 0
    last: int
    start: float  # seconds
    end: float
    rows: int


def find_faults(rows: TrainingRows, inputs: Floats, candidates: Mask) -> Mask:
    """Find outliers by Hotelling's distance, with an iteratively trimmed (robust) covariance."""
    sample = subsample(inputs[candidates])
    low, high = np.quantile(sample, [1 - EDGE, EDGE], axis=0)
    # Skip nearly constant sensors: their rare normal states would look like faults.
    moving = high - low > 1e-12 * np.abs(low)
    if not moving.any():
        return np.zeros(len(inputs), bool)
    scaled = (inputs[:, moving] - np.median(sample[:, moving], axis=0)) / (high - low)[moving] * 3
    bulk = winsorise(subsample(scaled[candidates]))
    inliers = bulk
    for _ in range(ROUNDS):
        distances = _distances(bulk, inliers)
        inliers = bulk[distances <= np.quantile(distances, EDGE)]
    # The trimmed covariance is too small, so estimate it again from all but the outliers.
    for _ in range(2):
        faulty = find_outliers(rows, _distances(scaled, inliers), candidates, ISOLATED_LENIENCY)
        faulty |= find_far_readings(rows, _deviations(scaled, inliers), candidates)
        inliers = subsample(scaled[candidates & ~faulty])
    return faulty


def find_outliers(
    rows: TrainingRows,
    scores: Floats,
    candidates: Mask,
    leniency: float = 1,
    sustained: bool = True,
) -> Mask:
    """The candidates whose score, or its rolling median, is far beyond the expected tail."""
    faulty = scores > _cutoff(scores[candidates]) * leniency
    if sustained and rows.in_order and len(scores) > 10 * NEIGHBOURS:
        order = rows.by_asset
        medians = rolling_median(scores[order])
        lasts = medians > _cutoff(medians[candidates[order]])
        faulty[order] |= np.convolve(lasts, np.ones(2 * MARGIN + 1), "same") > 0
    return faulty & candidates & ~_routine(rows, faulty)


def rolling_median(scores: Floats) -> Floats:
    padded = np.pad(scores, NEIGHBOURS // 2, "reflect")
    medians: Floats = np.median(sliding_window_view(padded, NEIGHBOURS), axis=1)
    return medians


def find_far_readings(rows: TrainingRows, deviations: Floats, candidates: Mask) -> Mask:
    """The candidates in which one sensor is far off, unless it or most are spiky by nature.

    Among many sensors, one such reading adds too little to a row's distance to stand out.
    """
    sizes = np.abs(deviations)
    sizes /= np.maximum(np.quantile(subsample(sizes[candidates]), 0.9, axis=0), 1e-12)
    # A far reading moves the other sensors' deviations too, and must not count in their tails.
    worst = sizes.max(axis=1, keepdims=True)
    sizes[(worst > FAR) & (sizes < worst)] = 0
    tails = np.quantile(subsample(sizes[candidates]), 0.99, axis=0)
    is_light = np.maximum(tails, np.median(tails)) < LIGHT_TAIL
    far: Mask = np.any(sizes[:, is_light] > FAR, axis=1)
    return far & candidates & ~_routine(rows, far)


def _routine(rows: TrainingRows, outliers: Mask) -> Mask:
    """Rows at a time of day that has outliers on most days, such as a wash or a backup."""
    timed = ~np.isnan(rows.seconds)
    slots = (np.where(timed, rows.seconds, 0) // SLOT).astype(int)

    def days(some: Mask) -> Ints:
        return np.bincount(np.unique(slots[some & timed]) % SLOTS_A_DAY, minlength=SLOTS_A_DAY)

    routine = days(outliers) >= np.maximum(ROUTINE_DAYS, ROUTINE_SHARE * days(timed))
    routine |= np.roll(routine, 1) | np.roll(routine, -1)
    # With a row or two a day, every row is at the same time of day.
    daily = routine[slots % len(routine)] & timed
    routine_rows: Mask = daily & (daily.mean() < 0.25)
    return routine_rows


def as_periods(rows: TrainingRows, faulty: Mask) -> list[Period]:
    """Runs of trimmed rows, longest first."""
    order = rows.by_asset
    indices = np.flatnonzero(faulty[order])
    is_other_asset = np.diff(rows.slots[order[indices]]) != 0
    apart = is_other_asset | (np.diff(indices) > (MARGIN if rows.in_order else 0))
    periods = []
    for run in np.split(order[indices], np.flatnonzero(apart) + 1) if len(indices) else []:
        ends = run[[0, -1]]
        first, last = rows.numbers[ends].tolist()
        start, end = rows.seconds[ends].tolist()
        periods.append(Period(rows.assets[run[0]], first, last, start, end, len(run)))
    return sorted(periods, key=lambda period: -period.rows)


def _distances(values: Floats, reference: Floats) -> Floats:
    distances: Floats = np.square((values - reference.mean(axis=0)) @ whitening(reference)).sum(1)
    return distances


def _deviations(values: Floats, reference: Floats) -> Floats:
    """Each reading's distance from what the other sensors predict, in units of the usual one."""
    matrix = whitening(reference)
    precision = matrix @ matrix.T
    scaled: Floats = (values - reference.mean(axis=0)) @ (precision / np.sqrt(precision.diagonal()))
    return scaled


def _cutoff(scores: Floats) -> float:
    """The outlier cutoff, from a power law through two quantiles. A heavy tail raises it."""
    bulk, edge = np.maximum(np.quantile(scores, [BULK, EDGE]), 1e-12)
    tail_index = np.log(edge / bulk) / np.log((1 - BULK) / (1 - EDGE))
    return float(edge * max(((1 - EDGE) / CLEAN_SHARE) ** min(tail_index, 10), MIN_CUTOFF))
