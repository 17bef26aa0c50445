"""Find, for each sensor, the finest rounding that would disturb the score."""

import numpy as np

from latentwatch.batch import Floats
from latentwatch.model.manifest import Resolution
from latentwatch.model.rounding import digits_step, is_multiple
from latentwatch_training.data.statistics import subsample

DISTURBING = 0.1  # the variance that rounding may add to a deviation
MAX_CHANCE = 0.2  # a step that more of the training readings are multiples of is their own
MIN_CHANCE = 1e-4
MARGIN = 2.0  # of surprise, above the most that a training row has


def fit_resolution(readings: Floats, scale: Floats, sensitivity: Floats) -> Resolution | None:
    """`sensitivity` is the variance that a deviation gains from a unit of each scaled reading's."""
    readings = subsample(readings)
    largest = np.fmax(np.fmax.reduce(np.abs(readings)), 1e-300)
    coarsest = np.maximum(digits_step(largest), scale)
    disturbing = scale * np.sqrt(12 * DISTURBING / np.maximum(sensitivity, 1e-12))
    step = 10.0 ** np.ceil(np.log10(disturbing))
    counts = np.maximum(np.sum(~np.isnan(readings), axis=0), 1)
    while True:
        are_round = is_multiple(readings, step, largest)
        chance, is_possible = are_round.sum(axis=0) / counts, step < 1.001 * coarsest
        if not (is_own := is_possible & (chance > MAX_CHANCE)).any():
            break
        step[is_own] *= 10
    if not len(places := np.flatnonzero(is_possible)):
        return None
    surprise = -np.log10(np.maximum(chance[places], MIN_CHANCE))
    usual = float(np.max(are_round[:, places] @ surprise)) + MARGIN
    steps, magnitudes = tuple(step[places].tolist()), tuple(largest[places].tolist())
    return Resolution(tuple(places.tolist()), steps, magnitudes, tuple(surprise.tolist()), usual)
