"""Fit the `auto` score around a network of the chosen size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import nn

from latentwatch.batch import Floats, Ints, Mask, Singles
from latentwatch.feeds.types import Rate
from latentwatch.model.manifest import Calibration, Resolution, Scoring
from latentwatch.model.mixer import Mixer
from latentwatch_training.calibration.cross_fitting import cross_fit
from latentwatch_training.calibration.mixing import fit_scoring
from latentwatch_training.calibration.resolution import fit_resolution
from latentwatch_training.calibration.thresholds import against_streaks, calibrate_by_period
from latentwatch_training.data.folds import Folds
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.trimming import find_outliers, rolling_median
from latentwatch_training.networks.refitting import fit_folds
from latentwatch_training.networks.terms import AutoTerms
from latentwatch_training.recipe import Recipe

LONE = 1.73  # times the scores around it


@dataclass(frozen=True)
class AutoFit:
    network: nn.Module
    terms: AutoTerms
    scoring: Scoring
    resolution: Resolution | None
    faulty: Ints  # further rows that look like faults
    judged: Ints  # the rows that have a held-out score, by asset
    scores: Floats
    calibration: Calibration


def fit_auto_score(
    size: int,
    rows: TrainingRows,
    folds: Folds,
    scale: Floats,
    rate: Rate,
    recipe: Recipe,
    advance: Callable[[float], None],
) -> AutoFit:
    sensors, own_rate = rows.profile.columns.sensors, rate if rows.in_order else None
    watched = np.array([name not in recipe.context for name in sensors])
    networks = fit_folds(size, folds, recipe, advance)
    found, faulty = cross_fit(networks, folds, watched, own_rate), folds.rows[:0]
    # The network finds faults that linear distances miss. In a series, such rows are as often a new
    # period, which the threshold must allow for, so only lone outliers are left out of it, below.
    trims_rows = recipe.trim and not rows.in_order
    if trims_rows and (far := _outliers(rows, folds.rows, found.worst)).any():
        faulty, folds = folds.rows[far], folds.without(far)
        found = cross_fit(networks, folds, watched, own_rate)

    judged, terms = folds.without(~found.judged), found.terms
    if recipe.trim and rows.in_order:
        _, scores = fit_scoring(terms, found.series, judged.periods())
        lone = _outliers(rows, judged.rows, scores**2) & (scores > LONE * rolling_median(scores))
        if found.series:
            lone |= _outliers(rows, judged.rows, terms["jump_total"])
        judged, terms = judged.without(lone), {name: x[~lone] for name, x in terms.items()}
    periods = judged.periods()
    scoring, scores = fit_scoring(terms, found.series, periods)
    calibration = calibrate_by_period(scores, periods)
    if series := scoring.series:
        averaged = calibrate_by_period(Mixer(series.steady[:1])(terms), periods)
        calibration = against_streaks(calibration, averaged)
    resolution = fit_resolution(rows.values[folds.rows], scale, found.sensitivity)
    parts = scoring, resolution, faulty, judged.rows, scores, calibration
    return AutoFit(networks[-1], found.module, *parts)


def _outliers(rows: TrainingRows, some: Ints, values: Floats | Singles) -> Mask:
    scores, candidates = np.zeros(len(rows.values)), np.zeros(len(rows.values), bool)
    scores[some], candidates[some] = values, True
    return find_outliers(rows, scores, candidates, sustained=False)[some]
