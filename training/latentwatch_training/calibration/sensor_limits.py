"""Per-sensor limits for drift, stuck sensors and blame."""

import numpy as np

from latentwatch.batch import Floats
from latentwatch.incidents.sensor_faults import advance_repeats
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import SAMPLED_EVERY
from latentwatch.runs import Runs
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.splits import Splits
from latentwatch_training.data.statistics import subsample

MIN_RESIDUAL = 0.01  # of a sensor's spread
MIN_STUCK_SAMPLES = 6
STUCK_MARGIN = 3  # times the longest run of equal samples in training
MAX_REPEAT_SHARE = 0.5  # a sensor that repeats more often is a state, and is never stuck


def usual_range(splits: Splits) -> tuple[tuple[float, float], ...]:
    scaled = subsample(np.concatenate([splits.calibration, splits.validation]).astype(float))
    low, high = np.quantile(scaled, [0.005, 0.995], axis=0) + np.array([[-0.01], [0.01]])
    ends = ((splits.centre + splits.scale * end).tolist() for end in (low, high))
    return tuple(zip(*ends, strict=True))


def stuck_limits(rows: TrainingRows) -> tuple[int, ...]:
    order = rows.by_asset[::SAMPLED_EVERY]
    samples, shape = rows.values[order], (rows.slots.max() + 1, rows.values.shape[1])
    counts = advance_repeats(
        samples, Runs(rows.slots[order]), np.zeros(shape), np.zeros(shape, int)
    )
    counts[np.isnan(samples)] = 0
    limits = np.maximum(MIN_STUCK_SAMPLES, STUCK_MARGIN * (counts.max(axis=0) + 1))
    return tuple(np.where(np.mean(counts > 0, axis=0) > MAX_REPEAT_SHARE, 0, limits).tolist())


def residual_scale(graph: Graph, inputs: Floats) -> tuple[float, ...]:
    inputs = subsample(inputs)
    residuals = (inputs - graph.expected(inputs)) / graph.scale
    own = np.sqrt(np.mean(residuals**2, axis=0) + MIN_RESIDUAL**2)
    # Shrink towards the mean, or a precise sensor would be blamed for other sensors' faults.
    return tuple(np.sqrt(own * own.mean()).tolist())
