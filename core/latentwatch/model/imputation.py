"""Estimate missing readings from the others."""

import numpy as np

from latentwatch.batch import Floats

_MOST_CELLS = 2**21  # of the small systems that are solved at once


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
        alike = np.flatnonzero(counts == count)
        step = max(1, _MOST_CELLS // max(count**2, len(precision)))
        for rows in np.split(alike, range(step, len(alike), step)):
            places = np.nonzero(gaps[rows])[1].reshape(len(rows), count)
            pulls = np.take_along_axis(filled[rows] @ precision, places, 1)
            if (places == places[0]).all():  # the usual case: the same sensors are down
                estimates = np.linalg.solve(precision[np.ix_(places[0], places[0])], -pulls.T).T
            else:
                systems = precision[places[:, :, None], places[:, None, :]]
                estimates = np.linalg.solve(systems, -pulls[..., None])[..., 0]
            filled[rows[:, None], places] = estimates
    return filled
