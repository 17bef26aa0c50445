"""Weigh the terms of the `auto` score, and calibrate it, through the function that serves."""

from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Batch, Floats, Ints, Mask
from latentwatch.model.manifest import Blend
from latentwatch.model.model import Model
from latentwatch.model.scores import ScoredGroup, Scores
from latentwatch.model.state import History
from latentwatch_training.data.blocks import Blocks
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.statistics import thinned
from latentwatch_training.search import roc

USUAL = 0.95  # each term is measured against this quantile of its held-out values
MISS_FLOOR = 0.02  # of 1 - AUC; differences well under it are chance
NEAREST_WEIGHT, JUMP_WEIGHT = 1.5, 0.85
SEASONAL_WEIGHT = 0.5  # of the network, which cannot extrapolate to a season that it has not seen
SEASONAL_WINDOW = 3600  # seconds; a baseline this long comes from a history of days
SMALLEST_SCALE = 0.01  # of a sensor's spread, for its residuals and its jumps


def score_rows(model: Model, rows: TrainingRows) -> Scores:
    batch = Batch(rows.values, {"asset": rows.assets})
    return model.score_batch(batch, 0, History.of(rows.assets), rows.seconds)


def first_blend(rows: TrainingRows, inputs: Floats, normal: Mask, blocks: Blocks) -> Blend:
    """Weights of one, and each sensor's usual jump from the median of its last three readings."""
    order = rows.by_asset[normal[rows.by_asset]]
    places = np.flatnonzero(rows.slots[order][3:] == rows.slots[order][:-3])
    follows = rows.in_order and len(places) > len(order) / 2
    *earlier, latest = inputs[order[thinned(places) + np.arange(4)[:, None]]]
    jumps = latest - np.median(earlier, axis=0)
    usual = np.hypot(jumps.std(axis=0) if follows else 0, SMALLEST_SCALE * blocks.scale)
    return Blend(1, 1, 1, float(follows), 0, tuple(usual.tolist()))


def weighed(model: Model, rows: TrainingRows, blocks: Blocks, held_out: Ints) -> Blend:
    """A term counts for more the better it tells the permuted block from the validation block."""
    assert model.manifest.blend
    graph, blend, scores = model.graph, model.manifest.blend, score_rows(model, rows)
    names = [*graph.term_names, "jump"] if blend.jump else graph.term_names
    terms = [_column(scores, partial(_term, place))[held_out] for place in range(len(names))]
    normal, faulty = (
        graph.terms(blocks.centre + blocks.scale * x) for x in (blocks.validation, blocks.permuted)
    )
    miss = np.array([1 - roc.auc(*pair) + MISS_FLOOR for pair in zip(normal, faulty, strict=True)])
    merit = dict(zip(names, np.sqrt(miss.min() / miss).tolist(), strict=False))
    drift = model.manifest.conditioning.drift
    if drift and (drift.seconds or 0) >= SEASONAL_WINDOW:
        merit["reconstruction_error"] *= SEASONAL_WEIGHT
    if "nearest" in merit:  # the prototypes see most of what it does, and more
        merit["hotelling"] /= 2
    merit |= {"nearest": NEAREST_WEIGHT, "jump": JUMP_WEIGHT}
    weights = {
        name: merit[name] / max(float(np.quantile(term, USUAL)), 1e-6)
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
    """The factor that makes the median of recent scores pass a level as often as one score does."""
    scores = score_rows(model, rows)
    recent = _column(scores, lambda part: part.recent)[held_out]
    if np.mean(recent > 0) < 0.5:
        return 0.0
    return float(
        np.quantile(scores.score[held_out], USUAL) / np.quantile(recent[recent > 0], USUAL)
    )


def residual_scale(model: Model, inputs: Floats) -> tuple[float, ...]:
    inputs = thinned(inputs)
    residuals = (inputs - model.graph.expected(inputs)) / model.graph.scale
    own = np.sqrt(np.mean(residuals**2, axis=0) + SMALLEST_SCALE**2)
    # Halfway to the common one, or a precise sensor would be blamed for its neighbours' faults.
    return tuple(np.sqrt(own * own.mean()).tolist())


def _term(place: int, part: ScoredGroup) -> Floats | None:
    return part.terms[place] if place < len(part.terms) else None


def _column(scores: Scores, pick: Callable[[ScoredGroup], Floats | None]) -> Floats:
    column = np.zeros(len(scores))
    for part in scores.groups:
        if (values := pick(part)) is not None:
            column[part.rows] = values
    return column
