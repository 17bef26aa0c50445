"""Estimate readings that are missing or uncertain from the other sensors, under a Gaussian."""

from typing import NamedTuple

import numpy as np

from latentwatch.batch import Floats, Ints

NEGLIGIBLE = 0.2  # of a sensor's spread, given all the others

_MAX_CELLS = 2**21  # of the small systems that are solved at once


class Estimate(NamedTuple):
    values: Floats
    variance: Floats  # of each value's error; 0 where the reading is exact


def impute(centred: Floats, precision: Floats | None) -> Floats:
    """Replace each NaN by its expected value given the rest of its row."""
    return estimate(centred, None, precision).values if np.isnan(centred).any() else centred


def estimate(centred: Floats, reach: Floats | None, precision: Floats | None) -> Estimate:
    """The likeliest value of each NaN, and of each reading that may be off by its `reach`."""
    gaps = np.isnan(centred)
    values = np.where(gaps, 0, centred)
    # An error that is uniform within the reach has a third of its square as its variance.
    variance = np.where(gaps, np.inf, 0 if reach is None else reach * reach / 3)
    if precision is None:
        return Estimate(values, np.minimum(variance, 1))
    is_free = gaps if reach is None else 3 * variance * precision.diagonal() > NEGLIGIBLE**2
    counts = is_free.sum(axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        same_count = np.flatnonzero(counts == count)
        step = max(1, _MAX_CELLS // max(count**2, len(precision)))
        for rows in np.split(same_count, range(step, len(same_count), step)):
            places = np.nonzero(is_free[rows])[1].reshape(len(rows), count)
            cells = rows[:, None], places
            covariances = _covariances(places, 1 / variance[cells], precision)
            gradients = np.take_along_axis(values[rows] @ precision, places, 1)
            changes = -(gradients[:, None] @ covariances)[:, 0]
            furthest = np.sqrt(3 * variance[cells])
            values[cells] += changes.clip(-furthest, furthest)
            variance[cells] = covariances.diagonal(axis1=1, axis2=2)
    return Estimate(values, variance)


def _covariances(places: Ints, weights: Floats, precision: Floats) -> Floats:
    """Of the errors at `places`, for each row. Neighbouring rows are often alike, and share one."""
    is_new = np.ones(len(places), bool)
    is_new[1:] = ((places[1:] != places[:-1]) | (weights[1:] != weights[:-1])).any(axis=1)
    places, diagonal = places[is_new], np.arange(places.shape[1])
    systems = precision[places[:, :, None], places[:, None, :]]
    systems[:, diagonal, diagonal] += weights[is_new]
    inverses: Floats = np.linalg.inv(systems).astype(float, copy=False)
    return inverses if len(inverses) == 1 else inverses[np.cumsum(is_new) - 1]
