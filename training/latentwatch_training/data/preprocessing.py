"""Plan the preprocessing: counter differencing, per-asset centring and detrending."""

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Floats, Mask
from latentwatch.errors import LatentwatchError, listing
from latentwatch.model.manifest import AssetBaseline, Conditioning, Drift
from latentwatch.model.preprocessing import BUCKETS, Preprocessor
from latentwatch.model.timeline import LineClock
from latentwatch.runs import Runs
from latentwatch.state import History
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.statistics import effective_sample_size, fill_missing, winsorise
from latentwatch_training.recipe import Recipe

GAP_PERIODS = 10  # after a gap of this many sampling periods, an asset's last records are stale
MAX_FALL_SHARE = 0.005  # a counter's falls that are not resets, relative to its rises
MIN_RISES = 20
MIN_SAMPLES = 10  # a sensor with a smaller effective sample size counts as drifting
MIN_DIRECTION_SAMPLES = 50  # the same for a direction; higher, as any two trends correlate
BETWEEN_QUARTERS = 0.5  # a sensor drifts if its quarters' means hold this share of its variance
MIN_ROWS = 200  # per asset, to detect drift
MAX_WINDOW = 4 * 3600  # seconds
WINDOWS_IN_HISTORY = 20
MIN_BUCKET = 4
DRIFT_WEIGHT = 0.5
COLD_START_FACTOR = 3.0  # deviations are divided by this until an asset has a baseline


def plan_conditioning(rows: TrainingRows, recipe: Recipe) -> tuple[Conditioning, list[str]]:
    """The preprocessing plan, and notices that explain it to the user."""
    plan, notices = Conditioning(fleet=bool(rows.slots.any() and "" not in rows.assets)), []
    if len(rows.pauses):
        short, usual, long = np.quantile(rows.pauses, [0.01, 0.5, 0.99]).tolist()
        max_gap = max(GAP_PERIODS * usual, 2 * long)
        plan = replace(plan, period=usual, max_gap=max_gap, intervals=(short, long))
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
    # A per-asset baseline is meant to show wear, which detrending would hide.
    automatic = recipe.baseline == "auto" and recipe.blends and not recipe.asset_baseline
    if (recipe.window or (automatic and rows.in_order)) and (
        drift := _plan_detrending(rows, plan, recipe)
    ):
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
    """Halve the weight of drifting sensors: a short history understates how fast they move."""
    return replace(plan, drift=replace(plan.drift, weight=DRIFT_WEIGHT)) if plan.drift else plan


def preprocess(rows: TrainingRows, plan: Conditioning) -> tuple[Floats, Mask]:
    """The network's inputs, and which rows had enough history to be fully preprocessed."""
    order = rows.by_asset
    history, runs, steps = History.of(rows.assets), Runs(rows.slots[order]), np.ones_like(order)
    timeline = LineClock(plan.rate).advance(history, runs, rows.seconds[order], steps, False)
    preprocessor = Preprocessor(plan, rows.profile.columns.sensors)
    inputs, warm = preprocessor.apply(rows.values[order], timeline)
    back = np.argsort(order)
    return inputs[back], warm[back]


def _find_counters(rows: TrainingRows, recipe: Recipe) -> tuple[str, ...]:
    """Find counters: sensors that almost never fall, except when they reset."""
    values = rows.values[rows.by_asset]
    steps = np.diff(values, axis=0)
    steps[np.diff(rows.slots[rows.by_asset]) != 0] = np.nan
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    resets = ((steps < 0) & (values[1:] <= values[:-1] / 2)).sum(axis=0)
    found = (rises >= MIN_RISES) & (falls - resets <= MAX_FALL_SHARE * rises)
    found &= (resets <= rises / 5) & (np.fmin.reduce(values) >= 0)
    sensors = rows.profile.columns.sensors
    return tuple(name for i, name in enumerate(sensors) if found[i] or name in recipe.counters)


def _asset_baseline(rows: TrainingRows, plan: Conditioning, records: int) -> AssetBaseline:
    values = winsorise(fill_missing(preprocess(rows, plan)[0]))
    level, spread = values.mean(axis=0), values.std(axis=0)
    within = _subtract_asset_means(values, rows).std(axis=0)
    shrink = np.divide(within, spread, out=np.ones_like(spread), where=spread > 1e-12 * abs(level))
    shrink = np.where(shrink < 0.9, shrink / 2, shrink)  # a new asset may lie beyond the known ones
    return AssetBaseline(records, *(tuple(x.tolist()) for x in (level, 10 * spread, shrink)))


def _plan_detrending(rows: TrainingRows, plan: Conditioning, recipe: Recipe) -> Drift | None:
    per_asset = len(rows.values) / (rows.slots.max() + 1)
    if per_asset < MIN_ROWS and not recipe.window:
        return None
    values = winsorise(fill_missing(preprocess(rows, plan)[0]))
    level, spread = values.mean(axis=0), values.std(axis=0)
    varying = np.flatnonzero(spread > 1e-12 * np.abs(level))
    scaled = (values - level)[:, varying] / spread[varying]
    drifts = (
        np.ones(len(varying), bool) if recipe.window else _is_drifting(scaled, rows, MIN_SAMPLES)
    )
    if not drifts.any():
        return None
    scaled, chosen = scaled[:, drifts], varying[drifts]
    # Detrend only the principal directions that drift, so that the others still show faults.
    directions = np.linalg.eigh(scaled.T @ scaled).eigenvectors.T
    if not recipe.window:
        directions = directions[_is_drifting(scaled @ directions.T, rows, MIN_DIRECTION_SAMPLES)]
    if not len(directions):
        return None

    period, window = plan.period, per_asset / WINDOWS_IN_HISTORY  # seconds, and rows
    if period:
        window = recipe.window / period if recipe.window else min(window, MAX_WINDOW / period)
    if window > per_asset / 2:
        raise LatentwatchError("--baseline is over half as long as the history; give a shorter one")
    bucket = max(1 if recipe.window else MIN_BUCKET, round(window / BUCKETS))
    along = (scaled @ directions.T)[rows.by_asset]
    lag = min(3 * bucket, len(along) // 2)
    shrink = (along[lag:] - along[:-lag]).std(axis=0) / np.maximum(along.std(axis=0), 1e-12)
    return Drift(
        sensors=tuple(rows.profile.columns.sensors[index] for index in chosen.tolist()),
        bucket=bucket,
        seconds=period and BUCKETS * bucket * period,
        level=tuple(level[chosen].tolist()),
        spread=tuple(spread[chosen].tolist()),
        directions=tuple(map(tuple, directions.tolist())),
        shrink=tuple((np.minimum(shrink, 1) / COLD_START_FACTOR).tolist()),
    )


def _is_drifting(values: Floats, rows: TrainingRows, min_samples: int) -> Mask:
    values = _subtract_asset_means(values, rows)
    quarters = np.array([part.mean(axis=0) for part in np.array_split(values[rows.by_time], 4)])
    apart = quarters.var(axis=0) > BETWEEN_QUARTERS * values.var(axis=0)
    drifts: Mask = apart | (effective_sample_size(values[rows.by_asset]) < min_samples)
    return drifts


def _subtract_asset_means(values: Floats, rows: TrainingRows) -> Floats:
    sums = np.array([np.bincount(rows.slots, column) for column in values.T])
    centred: Floats = values - (sums / np.bincount(rows.slots)).T[rows.slots]
    return centred


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
    return f"{seconds / length:.3g} {name}"
