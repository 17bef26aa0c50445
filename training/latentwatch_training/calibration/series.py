"""Fit the part of the `auto` score that needs an asset's recent past, using the serving code."""

from typing import NamedTuple

import numpy as np
import torch

from latentwatch.batch import Floats, Ints, Mask, Singles
from latentwatch.feeds.types import Rate
from latentwatch.model.graph import Columns
from latentwatch.model.lasting import BREADTHS, Lasting, worst_shift
from latentwatch.model.manifest import Dynamics, Series
from latentwatch.model.recent_past import SLOW, RecentPast, log_roughness
from latentwatch.runs import median_of_three
from latentwatch_training.calibration.deviations import (
    LinearMap,
    fit_map,
    held_out_terms,
    limits,
    unit,
)
from latentwatch_training.data.folds import FOLDS, Folds
from latentwatch_training.data.statistics import RIDGE
from latentwatch_training.networks.terms import trend_inputs

MAX_SENSORS = 800  # the trend's map has nine times their square in cells
MIN_STEADY_ROWS = 15  # in each fold
MIN_JUMP, MIN_STEP, MIN_SHIFT = 0.01, 0.001, 0.0035
MIN_MOVES = 0.1  # a sensor that changes in a smaller share of rows has no roughness
MIN_ROUGHNESS = 0.1  # the spread of its logarithm is taken to be at least this
MARGIN = 5.0  # spreads beyond the training range, so that a gross fault is soon forgotten
TREND_RIDGE = 0.03


class SeriesFit(NamedTuple):
    maps: dict[str, LinearMap]
    series: Series  # its mixes are still empty
    terms: Columns  # held out, for the steady rows
    is_steady: Mask


def fit_series(
    maps: dict[str, LinearMap], folds: Folds, watched: Mask, rate: Rate, slow: Floats
) -> SeriesFit | None:
    """Add to the `maps` of single rows. None if too few rows come at a steady rate, or too wide."""
    timeline = folds.timeline(rate)
    following = np.flatnonzero((timeline.ages >= SLOW) & (timeline.stretch == 1))
    if len(following) < len(folds.rows) / 2 or len(watched) > MAX_SENSORS:
        return None
    dynamics = _dynamics(folds, following)
    past, steady = RecentPast(dynamics).advance(folds.scaled, None, timeline)
    numbers, past = folds.numbers[steady], {name: x[steady] for name, x in past.items()}
    if np.bincount(numbers, minlength=FOLDS).min() < MIN_STEADY_ROWS:
        return None

    outputs = {"relation": maps["relation"].held_out}
    maps = {name: x._replace(held_out=x.held_out[steady]) for name, x in maps.items()}
    maps |= _maps(folds.scaled[steady], past, numbers, watched, slow, dynamics)
    terms = held_out_terms(maps, numbers)
    for name in BREADTHS:
        outputs[name] = np.zeros(len(steady), np.float32)
        outputs[name][steady] = terms[name]
    usual = tuple(float(np.median(terms[name])) for name in BREADTHS)
    shifts, breadths = Lasting(len(watched), usual).advance(outputs, steady, timeline)
    shift_unit = unit(shifts[steady], MIN_SHIFT).astype(np.float32)
    shift_limits = limits(shifts[steady] / shift_unit, numbers) * shift_unit
    terms |= {name: column[steady] for name, column in breadths.items()}
    terms["shift"] = worst_shift(shifts[steady], shift_limits[numbers])

    logs = log_roughness(past["roughness"])
    ends = logs.min(axis=0, initial=-MIN_ROUGHNESS), logs.max(axis=0, initial=MIN_ROUGHNESS)
    smoothest, roughest, shift_limit = (tuple(x.tolist()) for x in (*ends, shift_limits[-1]))
    series = Series(dynamics, shift_limit, (smoothest, roughest), usual, (), ())
    return SeriesFit(maps, series, terms, steady)


def _dynamics(folds: Folds, rows: Ints) -> Dynamics:
    """Each of `rows` follows three others."""
    now, a, b, c = (folds.scaled[rows - lag] for lag in range(4))
    steps = np.abs(now - a)
    step = (steps.mean(axis=0) + MIN_STEP) * (np.mean(steps > 1e-6, axis=0) >= MIN_MOVES)
    spike = np.abs(now - median_of_three(now, a, b)).max(axis=0)
    jump = np.hypot((now - median_of_three(a, b, c)).std(axis=0), MIN_JUMP)
    columns = spike, step, jump, folds.range[0] - MARGIN, folds.range[1] + MARGIN
    return Dynamics(*(tuple(column.tolist()) for column in columns))


def _maps(
    scaled: Singles, past: Columns, numbers: Ints, watched: Mask, slow: Floats, dynamics: Dynamics
) -> dict[str, LinearMap]:
    width = len(watched)
    # With few rows for each sensor, the averages get less say in the forecast.
    prior = np.diag(np.repeat([RIDGE, RIDGE + width / len(scaled)], width)) + np.tile(slow, (2, 2))
    forecast = fit_map(np.hstack([scaled, past["fast"]]), numbers, prior, watched)

    averages = (torch.from_numpy(past[name]) for name in ("fast", "slow", "roughness"))
    inputs = trend_inputs(*averages).numpy()
    spreads = np.r_[np.ones(2 * width), inputs[:, -width:].std(axis=0).clip(MIN_ROUGHNESS)]
    trend = fit_map(inputs, numbers, np.diag(TREND_RIDGE * spreads**2), np.tile(watched, 3))
    of_fast, of_slow, _ = np.split(trend.responses[0], 3)

    is_constant = np.ptp(scaled, axis=0) == 0
    gains = (watched / np.hypot(dynamics.jump, is_constant)).astype(np.float32)
    jumps = (scaled - past["median"]) * gains
    jump = LinearMap(np.diag(gains), 0 * gains, jumps, limits(jumps, numbers), [np.diag(gains**2)])
    return {
        "forecast": forecast._replace(responses=np.split(forecast.responses[0], 2)),
        "trend": trend._replace(responses=[of_fast + of_slow]),
        "jump": jump,
    }
