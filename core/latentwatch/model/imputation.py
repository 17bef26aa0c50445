"""Impute missing readings from the other sensors."""

import numpy as np

from latentwatch.batch import Floats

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
