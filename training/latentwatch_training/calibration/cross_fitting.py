"""Fit the `auto` score's terms, and give each training row its terms as if it were new."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from latentwatch.batch import Floats, Mask, Singles
from latentwatch.feeds.types import Rate
from latentwatch.model.graph import Columns
from latentwatch.model.manifest import Series
from latentwatch_training.calibration.deviations import (
    fit_map,
    held_out_terms,
    slow_covariance,
    to_modules,
)
from latentwatch_training.calibration.series import fit_series
from latentwatch_training.data.folds import FOLDS, Folds
from latentwatch_training.data.statistics import RIDGE, subsample
from latentwatch_training.networks.terms import AutoTerms, Nearest

RESIDUAL_RIDGE = 0.01  # of each residual's variance
PROBES, NUDGE = 32, 0.1  # rows and scaled units, for the network's response to one reading


@dataclass(frozen=True)
class CrossFit:
    module: AutoTerms
    series: Series | None  # its mixes are still empty
    terms: Columns  # held out, for the rows that are `judged`
    judged: Mask
    worst: Singles  # each row's largest squared deviation, with no history
    sensitivity: Floats  # by sensor: the most that a unit of its variance adds to a deviation's


@torch.no_grad()
def cross_fit(
    networks: Sequence[nn.Module], folds: Folds, watched: Mask, rate: Rate | None
) -> CrossFit:
    """Only the `watched` sensors have deviations. `rate` is None for rows that have no order."""
    scaled, numbers, residuals = folds.scaled, folds.numbers, np.empty_like(folds.scaled)
    for fold in range(FOLDS):
        residuals[numbers == fold] = _residuals(networks[fold], scaled[numbers == fold])
    ridges = RIDGE + RESIDUAL_RIDGE * residuals.var(axis=0)
    relation = fit_map(residuals, numbers, np.diag(ridges), watched)
    slow = slow_covariance(scaled) if rate else np.zeros((len(watched), len(watched)))
    maps = {
        "relation": relation._replace(responses=[_response(networks[-1], scaled, relation.weight)]),
        "linear": fit_map(scaled, numbers, slow + RIDGE * np.eye(len(watched)), watched),
    }
    worst = np.max([np.square(x.held_out).max(axis=1) for x in maps.values()], axis=0)

    if rate and (fitted := fit_series(maps, folds, watched, rate, slow)):
        maps, series, terms, judged = fitted
        module = AutoTerms(to_modules(maps))
    else:
        rows, nearest = torch.from_numpy(scaled), torch.empty(len(scaled))
        for own in torch.from_numpy(numbers == np.arange(FOLDS)[:, None]):
            nearest[own] = Nearest(rows[~own])(rows[own], torch.zeros(1))
        terms = held_out_terms(maps, numbers) | {"nearest": nearest.numpy()}
        module = AutoTerms(to_modules(maps), Nearest(rows))
        series, judged = None, np.ones(len(scaled), bool)
    sensitivity = np.max([x.responses[0].max(axis=1) for x in maps.values()], axis=0)
    return CrossFit(module, series, terms, judged, worst, sensitivity)


def _residuals(network: nn.Module, scaled: Singles) -> Singles:
    parts = torch.split(torch.from_numpy(scaled), 4096)
    return torch.cat([part - network(part) for part in parts]).numpy()


def _response(network: nn.Module, scaled: Singles, weight: Singles) -> Singles:
    """(sensors, deviations): the mean squared slope of each deviation along each reading."""
    nudges, total = NUDGE * np.eye(len(weight), dtype=np.float32), np.zeros_like(weight)
    for row in (probes := subsample(scaled, PROBES)):
        changes = _residuals(network, row + nudges) - _residuals(network, row[None])
        total += np.square(changes @ weight / NUDGE) / len(probes)
    return total
