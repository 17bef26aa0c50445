"""The blocks of the sweep: calibration, validation, and the faulty ones made by permuting it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats
from latentwatch_training.recipe import Recipe
from latentwatch_training.rows import Rows

Scaled = NDArray[np.float32]

TRIAL_ROWS = 8000  # enough to tell AUCs apart; more would only slow the sweep
TRIAL_VALUES = 2_000_000
CONSTANT_SCALE = 1e-6  # of a constant sensor's value, so that any real change in it stands out


@dataclass(frozen=True)
class Blocks:
    centre: Floats
    scale: Floats
    calibration: Scaled
    held_out: Floats  # the whole validation block, in the sensors' own units
    validation: Scaled  # at most TRIAL_ROWS of it
    permuted: Scaled  # every column shuffled on its own
    one_column: Scaled  # validation rows, each with one value from `permuted`
    anomalies: Scaled


def make_blocks(rows: Rows, recipe: Recipe) -> Blocks:
    random = np.random.default_rng(recipe.seed)
    # Neighbours in time are near copies, so a random split would flatter the model.
    normal = rows.normal if rows.in_time_order else random.permutation(rows.normal)
    centre, scale = _scaling(normal, recipe)

    def scaled(values: Floats) -> Scaled:
        return ((values - centre) / scale).clip(-1e15, 1e15).astype(np.float32)

    def sample(values: Floats) -> Floats:
        return values[random.permutation(len(values))[:TRIAL_ROWS]]

    split = len(normal) - max(2, round(recipe.holdout * len(normal)))
    validation = scaled(sample(normal[split:]))
    copies = max(1, min(TRIAL_ROWS // len(validation), TRIAL_VALUES // validation.size))
    permuted = np.concatenate([random.permuted(validation, axis=0) for _ in range(copies)])
    one_column = np.tile(validation, (copies, 1))
    varying = np.flatnonzero(np.ptp(normal, axis=0))
    cells = np.arange(len(permuted)), random.choice(varying, len(permuted))
    one_column[cells] = permuted[cells]
    return Blocks(
        centre=centre,
        scale=scale,
        calibration=scaled(normal[:split]),
        held_out=normal[split:],
        validation=validation,
        permuted=permuted,
        one_column=one_column,
        anomalies=scaled(sample(rows.anomalies)),
    )


def _scaling(values: Floats, recipe: Recipe) -> tuple[Floats, Floats]:
    """Taken from both blocks: a sensor that first moves in validation must not swamp the rest.

    The points of an image or a spectrum share one unit, and so one scale.
    """
    axis = None if recipe.shape else 0
    low, span = values.min(axis), np.ptp(values, axis)
    centre, scale = (
        (low, span) if recipe.scaling == "minmax" else (values.mean(axis), values.std(axis))
    )
    floor = CONSTANT_SCALE * np.where(low == 0, 1, np.abs(low))
    ones = np.ones(values.shape[1])
    return np.where(span > 0, centre, low) * ones, np.where(span > 0, scale, floor) * ones
