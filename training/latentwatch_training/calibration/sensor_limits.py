"""How each sensor behaved in training, for the service to tell drift and a stuck sensor by."""

import numpy as np

from latentwatch.incidents.sensor_faults import EVERY, advance_repeats
from latentwatch.runs import Runs
from latentwatch_training.data.blocks import Blocks
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.statistics import thinned

FEWEST_STUCK_LOOKS = 6
STUCK_MARGIN = 3  # times the longest standstill in training
STILL_SHARE = 0.5  # a sensor that repeats itself this often is a state, and cannot be stuck


def usual_range(blocks: Blocks) -> tuple[tuple[float, float], ...]:
    scaled = thinned(np.concatenate([blocks.calibration, blocks.validation]).astype(float))
    low, high = np.quantile(scaled, [0.005, 0.995], axis=0) + np.array([[-0.01], [0.01]])
    ends = ((blocks.centre + blocks.scale * end).tolist() for end in (low, high))
    return tuple(zip(*ends, strict=True))


def stuck_looks(rows: TrainingRows) -> tuple[int, ...]:
    order = rows.by_asset[::EVERY]
    looks, shape = rows.values[order], (rows.slots.max() + 1, rows.values.shape[1])
    counts = advance_repeats(looks, Runs(rows.slots[order]), np.zeros(shape), np.zeros(shape, int))
    counts[np.isnan(looks)] = 0
    limits = np.maximum(FEWEST_STUCK_LOOKS, STUCK_MARGIN * (counts.max(axis=0) + 1))
    return tuple(np.where(np.mean(counts > 0, axis=0) > STILL_SHARE, 0, limits).tolist())
