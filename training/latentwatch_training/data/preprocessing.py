"""Decide what each asset's past should take off its records: counters, own level, drift."""

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Floats, Mask
from latentwatch.errors import LatentwatchError, listing
from latentwatch.model.alignment import AssetClock
from latentwatch.model.manifest import AssetBaseline, Conditioning, Drift
from latentwatch.model.preprocessing import BUCKETS, Preprocessor
from latentwatch.model.state import History
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.statistics import filled, independent_samples, tamed
from latentwatch_training.recipe import Recipe

GAP_PERIODS = 10  # a silence of this many usual periods makes the last records stale
RESETS = 0.02  # the most of a counter's changes that may be falls
FEWEST_RISES = 20
FEWEST_SAMPLES = 10  # independent ones, without which a history has not shown a sensor's range
STEADY_SAMPLES = 50  # for a relation between drifting sensors, since two trends always agree
BETWEEN_QUARTERS = 0.5  # of a sensor's variance; with more, later parts differ from earlier ones
FEWEST_ROWS = 200  # of an asset, to tell drift from chance
LONGEST_WINDOW = 4 * 3600  # seconds
WINDOWS_IN_HISTORY = 20
SMALLEST_BUCKET = 4
DRIFT_WEIGHT = 0.5
COLD_CAUTION = 3.0  # with no baseline, a reading must be this much further out to count the same


def plan_conditioning(rows: TrainingRows, recipe: Recipe) -> tuple[Conditioning, list[str]]:
    """The plan, and what it means in plain words."""
    plan, notices = Conditioning(fleet=bool(rows.slots.any() and "" not in rows.assets)), []
    if len(rows.pauses):
        usual, rare = np.quantile(rows.pauses, [0.5, 0.99])
        plan = replace(plan, period=float(usual), max_gap=float(max(GAP_PERIODS * usual, 2 * rare)))
    if rows.in_order and not recipe.shape and (counters := _find_counters(rows, recipe)):
        plan = replace(plan, counters=counters)
        notices.append(
            f"Running totals are watched by their step for each row: {listing(counters)}."
        )
    if recipe.asset_baseline:
        plan = replace(plan, asset_baseline=_asset_baseline(rows, plan, recipe.asset_baseline))
        notices.append(
            f"Each asset is judged against its own first {recipe.asset_baseline} records."
        )
    if recipe.window and not len(rows.pauses):
        raise LatentwatchError("--baseline needs times; name their column with --time-column")
    # Wear is what an asset's own baseline is there to show, and a trailing one would hide it.
    by_itself = recipe.baseline == "auto" and recipe.blends and not recipe.asset_baseline
    if (recipe.window or (by_itself and rows.in_order)) and (drift := _drift(rows, plan, recipe)):
        plan = replace(plan, drift=drift)
        window = _duration(drift.seconds) if drift.seconds else f"{BUCKETS * drift.bucket} rows"
        why = "As asked" if recipe.window else "Later parts of the history drift from earlier ones"
        notices.append(
            f"{why}, so these are judged against their own last {window}: "
            f"{listing(drift.sensors, 10)}. That hides slow wear in them, and a lasting shift is "
            "flagged only at first; --baseline off keeps both in view."
        )
    return plan, notices


def for_serving(plan: Conditioning) -> Conditioning:
    """A history that has not shown a sensor's range has not shown how fast it can move, either."""
    return replace(plan, drift=replace(plan.drift, weight=DRIFT_WEIGHT)) if plan.drift else plan


def conditioned(rows: TrainingRows, plan: Conditioning) -> tuple[Floats, Mask]:
    """The rows as the network will see them, and which had all the history that they need."""
    order = rows.by_asset
    history, clock = History.of(rows.assets), AssetClock(plan.max_gap)
    timeline = clock.advance(history, rows.slots[order], rows.seconds[order])
    preprocessor = Preprocessor(plan, rows.survey.columns.sensors)
    inputs, warm = preprocessor.apply(rows.values[order], timeline)
    back = np.argsort(order)
    return inputs[back], warm[back]


def _find_counters(rows: TrainingRows, recipe: Recipe) -> tuple[str, ...]:
    """A running total rises or stands, and falls only when it starts again from near the bottom."""
    values = rows.values[rows.by_asset]
    steps = np.diff(values, axis=0)
    steps[np.diff(rows.slots[rows.by_asset]) != 0] = np.nan
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    resets = ((steps < 0) & (values[1:] <= values[:-1] / 2)).sum(axis=0)
    counts = (
        (rises >= FEWEST_RISES) & (falls - resets <= RESETS / 4 * rises) & (resets <= rises / 5)
    )
    counts &= np.fmin.reduce(values) >= 0
    sensors = rows.survey.columns.sensors
    return tuple(
        n for n, found in zip(sensors, counts, strict=True) if found or n in recipe.counters
    )


def _asset_baseline(rows: TrainingRows, plan: Conditioning, records: int) -> AssetBaseline:
    values = tamed(filled(conditioned(rows, plan)[0]))
    level, spread = values.mean(axis=0), values.std(axis=0)
    within = _less_asset_means(values, rows).std(axis=0)
    shrink = np.divide(within, spread, out=np.ones_like(spread), where=spread > 1e-12 * abs(level))
    shrink = np.where(shrink < 0.9, shrink / 2, shrink)  # a new asset may lie beyond the known ones
    return AssetBaseline(records, *(tuple(x.tolist()) for x in (level, 10 * spread, shrink)))


def _drift(rows: TrainingRows, plan: Conditioning, recipe: Recipe) -> Drift | None:
    per_asset = len(rows.values) / (rows.slots.max() + 1)
    if per_asset < FEWEST_ROWS and not recipe.window:
        return None
    values = tamed(filled(conditioned(rows, plan)[0]))
    level, spread = values.mean(axis=0), values.std(axis=0)
    varying = np.flatnonzero(spread > 1e-12 * np.abs(level))
    scaled = (values - level)[:, varying] / spread[varying]
    drifts = np.ones(len(varying), bool) if recipe.window else _drifts(scaled, rows, FEWEST_SAMPLES)
    if not drifts.any():
        return None
    scaled, chosen = scaled[:, drifts], varying[drifts]
    # Sensors that follow one slow cause drift together. The relations between them stay in view.
    directions = np.linalg.eigh(scaled.T @ scaled).eigenvectors.T
    if not recipe.window:
        directions = directions[_drifts(scaled @ directions.T, rows, STEADY_SAMPLES)]
    if not len(directions):
        return None

    period, window = plan.period, per_asset / WINDOWS_IN_HISTORY  # seconds, and rows
    if period:
        window = recipe.window / period if recipe.window else min(window, LONGEST_WINDOW / period)
    if window > per_asset / 2:
        raise LatentwatchError("--baseline is over half as long as the history; give a shorter one")
    bucket = max(1 if recipe.window else SMALLEST_BUCKET, round(window / BUCKETS))
    along = (scaled @ directions.T)[rows.by_asset]
    lag = min(3 * bucket, len(along) // 2)
    shrink = (along[lag:] - along[:-lag]).std(axis=0) / np.maximum(along.std(axis=0), 1e-12)
    return Drift(
        sensors=tuple(rows.survey.columns.sensors[place] for place in chosen.tolist()),
        bucket=bucket,
        seconds=period and BUCKETS * bucket * period,
        level=tuple(level[chosen].tolist()),
        spread=tuple(spread[chosen].tolist()),
        directions=tuple(map(tuple, directions.tolist())),
        shrink=tuple((np.minimum(shrink, 1) / COLD_CAUTION).tolist()),
    )


def _drifts(values: Floats, rows: TrainingRows, fewest_samples: int) -> Mask:
    values = _less_asset_means(values, rows)
    quarters = np.array([part.mean(axis=0) for part in np.array_split(values[rows.by_time], 4)])
    apart = quarters.var(axis=0) > BETWEEN_QUARTERS * values.var(axis=0)
    drifts: Mask = apart | (independent_samples(values[rows.by_asset]) < fewest_samples)
    return drifts


def _less_asset_means(values: Floats, rows: TrainingRows) -> Floats:
    sums = np.array([np.bincount(rows.slots, column) for column in values.T])
    centred: Floats = values - (sums / np.bincount(rows.slots)).T[rows.slots]
    return centred


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
    return f"{seconds / length:.3g} {name}"
