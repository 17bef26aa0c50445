"""Split the rows into calibration and validation sets, and make synthetic faults by permutation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats, Ints, Mask
from latentwatch.errors import LatentwatchError
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.recipe import Recipe

Scaled = NDArray[np.float32]

TRIAL_ROWS = 8000  # enough to compare AUCs; more would only slow the sweep
TRIAL_VALUES = 2_000_000
CONSTANT_SCALE = 1e-6  # times a constant sensor's value, so that any real change is flagged


@dataclass(frozen=True)
class Splits:
    centre: Floats
    scale: Floats
    fitted: Ints  # row indices of the calibration set
    held_out: Ints  # row indices of the validation set
    calibration: Scaled
    validation: Scaled  # at most TRIAL_ROWS of it
    permuted: Scaled  # every column shuffled on its own
    one_column: Scaled  # validation rows, each with one value from `permuted`
    anomalies: Scaled


def make_splits(rows: TrainingRows, inputs: Floats, normal: Mask, recipe: Recipe) -> Splits:
    """Split and scale `inputs`, which are the preprocessed and imputed rows."""
    random = np.random.default_rng(recipe.seed)
    # Split by time: neighbouring rows are nearly equal, so a random split would leak.
    order = rows.by_time if rows.in_order else random.permutation(len(inputs))
    order = order[normal[order]]
    centre, scale = _scaling(inputs[order], recipe)

    def scaled(some: Ints) -> Scaled:
        return ((inputs[some] - centre) / scale).clip(-1e15, 1e15).astype(np.float32)

    fitted, held_out = np.split(order, [len(order) - max(2, round(recipe.holdout * len(order)))])
    validation = scaled(random.permutation(held_out)[:TRIAL_ROWS])
    copies = max(1, min(TRIAL_ROWS // len(validation), TRIAL_VALUES // validation.size))
    permuted = np.concatenate([random.permuted(validation, axis=0) for _ in range(copies)])
    one_column = np.tile(validation, (copies, 1))
    varying = np.flatnonzero(np.ptp(inputs[order], axis=0))
    if not len(varying):
        raise LatentwatchError("every sensor is constant in the rows that look normal")
    cells = np.arange(len(permuted)), random.choice(varying, len(permuted))
    one_column[cells] = permuted[cells]
    return Splits(
        centre=centre,
        scale=scale,
        fitted=fitted,
        held_out=held_out,
        calibration=scaled(fitted),
        validation=validation,
        permuted=permuted,
        one_column=one_column,
        anomalies=scaled(random.permutation(np.flatnonzero(rows.marked))[:TRIAL_ROWS]),
    )


def _scaling(values: Floats, recipe: Recipe) -> tuple[Floats, Floats]:
    """The centre and scale of each sensor.

    They come from both sets, or a sensor that first moves in validation would dominate the error.
    The points of an image or a spectrum share one unit, and so one scale.
    """
    axis = None if recipe.shape else 0
    low, span = values.min(axis), np.ptp(values, axis)
    centre, scale = (
        (low, span) if recipe.scaling == "minmax" else (values.mean(axis), values.std(axis))
    )
    floor = CONSTANT_SCALE * np.where(low == 0, 1, np.abs(low))
    ones = np.ones(values.shape[1])
    varies = span > 1e-12 * np.abs(low)  # by more than rounding
    return np.where(varies, centre, low) * ones, np.where(varies, scale, floor) * ones
