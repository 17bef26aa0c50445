"""Fit the weights of the `auto` score's terms, using the serving code."""

from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Batch, Floats, Ints, Mask
from latentwatch.formats.local_time import Times
from latentwatch.model.manifest import Blend
from latentwatch.model.model import Model
from latentwatch.model.scores import ScoredGroup, Scores
from latentwatch.state import History
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.splits import Splits
from latentwatch_training.data.statistics import subsample
from latentwatch_training.search import roc

REFERENCE_QUANTILE = 0.95  # each term is normalised by this quantile of its held-out values
MISS_FLOOR = 0.02  # added to 1 - AUC, since much smaller differences are noise
NEAREST_WEIGHT, JUMP_WEIGHT = 1.5, 0.85
SEASONAL_WEIGHT = 0.5  # of the network, which cannot extrapolate to a season that it has not seen
SEASONAL_WINDOW = 3600  # seconds; a baseline this long comes from a history of days
MIN_SCALE = 0.01  # of a sensor's spread, for its residuals and its jumps


def score_rows(model: Model, rows: TrainingRows) -> Scores:
    batch = Batch(rows.values, {"asset": rows.assets})
    return model.score_batch(batch, 0, History.of(rows.assets), Times(rows.seconds))


def initial_blend(rows: TrainingRows, inputs: Floats, normal: Mask, splits: Splits) -> Blend:
    """Unit weights, and each sensor's typical jump from the median of its last 3 readings."""
    order = rows.by_asset[normal[rows.by_asset]]
    indices = np.flatnonzero(rows.slots[order][3:] == rows.slots[order][:-3])
    is_sequential = rows.in_order and len(indices) > len(order) / 2
    *earlier, latest = inputs[order[subsample(indices) + np.arange(4)[:, None]]]
    jumps = latest - np.median(earlier, axis=0)
    usual = np.hypot(jumps.std(axis=0) if is_sequential else 0, MIN_SCALE * splits.scale)
    return Blend(1, 1, 1, float(is_sequential), 0, tuple(usual.tolist()))


def fit_weights(model: Model, rows: TrainingRows, splits: Splits, held_out: Ints) -> Blend:
    """Weight each term by how well it separates permuted rows from validation rows."""
    assert model.manifest.blend
    graph, blend, scores = model.graph, model.manifest.blend, score_rows(model, rows)
    names = [*graph.term_names, "jump"] if blend.jump else graph.term_names
    terms = [_column(scores, partial(_term, index))[held_out] for index in range(len(names))]
    normal, faulty = (
        graph.terms(splits.centre + splits.scale * x) for x in (splits.validation, splits.permuted)
    )
    miss = np.array([1 - roc.auc(*pair) + MISS_FLOOR for pair in zip(normal, faulty, strict=True)])
    importance = dict(zip(names, np.sqrt(miss.min() / miss).tolist(), strict=False))
    drift = model.manifest.conditioning.drift
    if drift and (drift.seconds or 0) >= SEASONAL_WINDOW:
        importance["reconstruction_error"] *= SEASONAL_WEIGHT
    if "nearest" in importance:  # the two terms largely overlap
        importance["hotelling"] /= 2
    importance |= {"nearest": NEAREST_WEIGHT, "jump": JUMP_WEIGHT}
    weights = {
        name: importance[name] / max(_reference(term), 1e-6)
        for name, term in zip(names, terms, strict=True)
    }
    return replace(
        blend,
        reconstruction=weights["reconstruction_error"],
        hotelling=weights["hotelling"],
        nearest=weights.get("nearest", 0),
        jump=weights.get("jump", 0),
    )


def persistence(model: Model, rows: TrainingRows, held_out: Ints) -> float:
    """The factor that scales the rolling median of scores to the same quantile as the scores."""
    scores = score_rows(model, rows)
    recent = _column(scores, lambda part: part.recent)[held_out]
    if np.mean(recent > 0) < 0.5:
        return 0.0
    return _reference(scores.score[held_out]) / _reference(recent[recent > 0])


def residual_scale(model: Model, inputs: Floats) -> tuple[float, ...]:
    inputs = subsample(inputs)
    residuals = (inputs - model.graph.expected(inputs)) / model.graph.scale
    own = np.sqrt(np.mean(residuals**2, axis=0) + MIN_SCALE**2)
    # Shrink towards the mean, or a precise sensor would be blamed for other sensors' faults.
    return tuple(np.sqrt(own * own.mean()).tolist())


def _reference(values: Floats) -> float:
    return float(np.quantile(values, REFERENCE_QUANTILE))


def _term(index: int, part: ScoredGroup) -> Floats | None:
    return part.terms[index] if index < len(part.terms) else None


def _column(scores: Scores, pick: Callable[[ScoredGroup], Floats | None]) -> Floats:
    column = np.zeros(scores.rows)
    for part in scores.groups:
        if (values := pick(part)) is not None:
            column[part.rows] = values
    return column if scores.row_of is None else column[scores.row_of]
