"""Fit the linear maps that turn inputs into deviations, and cross-fit them for held-out values."""

from typing import NamedTuple

import numpy as np
import torch

from latentwatch.batch import Floats, Ints, Mask, Singles
from latentwatch.model.graph import Columns
from latentwatch.runs import Runs
from latentwatch_training.data.folds import FOLDS
from latentwatch_training.data.statistics import RIDGE, effective_sample_size, subsample
from latentwatch_training.networks.terms import Deviations, linear, summary

STILL_VARIANCE = 1e-6  # an input with less stood still, and is given a variance of one
MIN_UNIT = 0.01
TAIL, GAUSSIAN_TAIL = 0.995, 2.8  # a quantile of absolute values, and its value for a Gaussian
MIN_LIMIT = 3.0
FEW_SAMPLES = 10


class LinearMap(NamedTuple):
    """Deviations are `inputs @ weight + bias`."""

    weight: Singles
    bias: Singles
    held_out: Singles  # each row's deviations, by a fit that did not see its fold
    limits: Singles  # by fold
    responses: list[
        Singles
    ]  # for each of its inputs, what a unit of variance adds to a deviation's


def fit_map(inputs: Singles, numbers: Ints, prior: Floats, watched: Mask) -> LinearMap:
    """Regress each of the first inputs on all the others, by way of the inverse covariance.

    `prior` is added to the covariance. There is one deviation for each cell of `watched`, and it is
    zero where that is false.
    """
    moments = [_moments(inputs[numbers == fold]) for fold in range(FOLDS)]
    total, width = np.sum(moments, axis=0), len(watched)
    held_out = np.empty((len(inputs), width), np.float32)
    for fold, own in enumerate(moments):
        weight, bias = _regress(total - own, prior, width)
        held_out[numbers == fold] = inputs[numbers == fold] @ weight + bias
    weight, bias = _regress(total, prior, width)
    gain = (watched / unit(held_out, MIN_UNIT)).astype(np.float32)
    held_out *= gain
    weight, bias = weight * gain, bias * gain
    return LinearMap(weight, bias, held_out, limits(held_out, numbers), [np.square(weight)])


def held_out_terms(maps: dict[str, LinearMap], numbers: Ints) -> Columns:
    deviations = {name: torch.from_numpy(x.held_out) for name, x in maps.items()}
    own_limits = {name: torch.from_numpy(x.limits[numbers]) for name, x in maps.items()}
    return {name: column.numpy() for name, column in summary(deviations, own_limits).items()}


def to_modules(maps: dict[str, LinearMap]) -> dict[str, Deviations]:
    modules = {}
    for name, own in maps.items():
        parts = len(own.responses)
        layers = [linear(weight, own.bias / parts) for weight in np.split(own.weight, parts)]
        widening = [linear(response, 1 / parts) for response in own.responses]
        modules[name] = Deviations(layers, widening, own.limits[-1])
    return modules


def unit(values: Singles, floor: float) -> Floats:
    """Each column's spread about zero, or that of its tail if this is heavy."""
    is_still = values.std(axis=0) < floor / 10
    spread = np.sqrt(np.mean(values * values, axis=0, dtype=float) + floor**2 + is_still)
    tail = np.quantile(np.abs(subsample(values)), TAIL, axis=0) / GAUSSIAN_TAIL
    units: Floats = np.maximum(spread, tail)
    return units


def limits(deviations: Singles, numbers: Ints) -> Singles:
    """The largest of each deviation, so that a spiky sensor does not hide the others.

    There is a row for each fold, which leaves that fold out, and a last one for all rows.
    """
    largest = [
        np.abs(deviations[numbers == x]).max(axis=0, initial=MIN_LIMIT) for x in range(FOLDS)
    ]
    others = [largest[:fold] + largest[fold + 1 :] for fold in range(FOLDS + 1)]
    return np.array([np.max(own, axis=0) for own in others], np.float32)


def slow_covariance(scaled: Singles) -> Floats:
    """Extra covariance along directions of which the history holds few independent samples."""
    variances, axes = np.linalg.eigh(
        _covariance(_moments(scaled)) + RIDGE * np.eye(scaled.shape[1])
    )
    white = ((scaled - scaled.mean(axis=0)) @ (axes / np.sqrt(variances))).astype(np.float32)
    weights = np.full(len(white), 1 / max(2, len(white) // 20))
    start = np.zeros((1, white.shape[1]), np.float32)
    _, smooth = Runs(np.zeros(len(white), np.intp)).advance_average(white, weights, start)
    directions = np.linalg.eigh(smooth.T.astype(float) @ smooth).eigenvectors
    loadings = (axes * np.sqrt(variances)) @ directions
    samples = effective_sample_size(white @ directions)
    extra: Floats = (loadings * (FEW_SAMPLES / samples) ** 4) @ loadings.T
    return extra


def _moments(rows: Singles) -> Floats:
    """The sums of products, with a last column of ones for the plain sums and the count."""
    extended = np.concatenate([rows, np.ones((len(rows), 1))], axis=1)
    sums: Floats = extended.T @ extended
    return sums


def _covariance(moments: Floats) -> Floats:
    moments = moments / max(moments[-1, -1], 1)
    covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
    return covariance + np.diag(covariance.diagonal() < STILL_VARIANCE)


def _regress(moments: Floats, prior: Floats, width: int) -> tuple[Singles, Singles]:
    precision = np.linalg.inv(_covariance(moments) + prior)
    weight = (precision / np.sqrt(precision.diagonal()))[:, :width]
    bias = -moments[-1, :-1] / max(moments[-1, -1], 1) @ weight
    return weight.astype(np.float32), bias.astype(np.float32)
