"""Impute missing readings from the other sensors, and correct those that are uncertain."""

import numpy as np

from latentwatch.batch import Floats

NEGLIGIBLE = 0.2  # of a sensor's spread, given all the others

_MAX_CELLS = 2**21  # of the small systems that are solved at once


def impute(centred: Floats, precision: Floats | None) -> Floats:
    """Replace each NaN by its expected value given the rest of its row, under a Gaussian."""
    gaps = np.isnan(centred)
    if not gaps.any():
        return centred
    filled = np.where(gaps, 0, centred)
    if precision is None:
        return filled
    counts = gaps.sum(axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        same_count = np.flatnonzero(counts == count)
        step = max(1, _MAX_CELLS // max(count**2, len(precision)))
        for rows in np.split(same_count, range(step, len(same_count), step)):
            missing = np.nonzero(gaps[rows])[1].reshape(len(rows), count)
            gradients = np.take_along_axis(filled[rows] @ precision, missing, 1)
            if (missing == missing[0]).all():  # the usual case: the same sensors are down
                estimates = np.linalg.solve(
                    precision[np.ix_(missing[0], missing[0])], -gradients.T
                ).T
            else:
                systems = precision[missing[:, :, None], missing[:, None, :]]
                estimates = np.linalg.solve(systems, -gradients[..., None])[..., 0]
            filled[rows[:, None], missing] = estimates
    return filled


def corrections(centred: Floats, reach: Floats, precision: Floats) -> Floats:
    """The likeliest change to each reading whose true value lies within its `reach`."""
    gaps = np.isnan(centred)
    is_free = gaps | (reach * np.sqrt(precision.diagonal()) > NEGLIGIBLE)
    changes, some = np.zeros(centred.shape), np.flatnonzero(is_free.any(axis=0))
    chosen = np.flatnonzero((is_free & ~gaps).any(axis=1))
    step, diagonal = max(1, _MAX_CELLS // max(len(some) ** 2, 1)), np.arange(len(some))
    for rows in np.split(chosen, range(step, len(chosen), step)) if len(chosen) else ():
        cells = np.ix_(rows, some)
        free = is_free[cells]
        systems = precision[np.ix_(some, some)] * (free[:, :, None] & free[:, None, :])
        # An error that is uniform within the reach has a third of its square as its variance.
        weights = np.where(gaps[cells], 0, 3 / np.where(free & ~gaps[cells], reach[cells], 1) ** 2)
        systems[:, diagonal, diagonal] += weights
        gradients = np.where(gaps[rows], 0, centred[rows]) @ precision[:, some] * free
        changes[cells] = np.linalg.solve(systems, -gradients[..., None])[..., 0]
    return changes.clip(-reach, reach)
