"""The training pipeline: select rows, split, sweep, choose, export and calibrate."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from latentwatch.batch import Batch, Floats
from latentwatch.errors import LatentwatchError
from latentwatch.formats.local_time import Times
from latentwatch.model.manifest import Calibration, Conditioning, Manifest
from latentwatch.model.model import Model
from latentwatch.state import History
from latentwatch_training import export
from latentwatch_training.calibration.auto_score import AutoFit, fit_auto_score
from latentwatch_training.calibration.mixing import HIGH
from latentwatch_training.calibration.sensor_limits import residual_scale, stuck_limits, usual_range
from latentwatch_training.calibration.thresholds import MIN_THRESHOLD, calibrate
from latentwatch_training.data.folds import Folds
from latentwatch_training.data.preprocessing import for_serving, plan_conditioning, preprocess
from latentwatch_training.data.rows import MIN_ROWS, TrainingRows, select_rows
from latentwatch_training.data.splits import Splits, make_splits
from latentwatch_training.data.statistics import fill_missing, whitening
from latentwatch_training.data.trimming import Period, as_periods, find_faults
from latentwatch_training.networks.device import choose_device, repeatable
from latentwatch_training.recipe import Recipe
from latentwatch_training.search import bottleneck
from latentwatch_training.search.bottleneck import Progress, Trial, choose
from latentwatch_training.search.hidden import Grid, best_layers, sweep_layers

log = logging.getLogger("latentwatch")


@dataclass(frozen=True)
class TrainingRun:
    """A trained model, with the results that its report shows."""

    model: Model
    recipe: Recipe  # with the device that was used
    rows: TrainingRows
    notices: list[str]  # what was decided about the data, in plain words
    trimmed: list[Period]
    trials: list[Trial]
    pca: list[Trial]
    chosen: Trial
    grid: Grid | None  # if the hidden layers were swept
    scores: dict[str, Floats]  # the model's scores on each split


def run_training(data: object, recipe: Recipe, progress: Progress = lambda *_: None) -> TrainingRun:
    recipe = replace(recipe, device=choose_device(recipe))
    rows = select_rows(data, recipe)
    plan, decisions = plan_conditioning(rows, recipe)
    notices = [*rows.notices, *decisions]
    for notice in notices:
        log.warning("%s", notice)
    inputs, warm = preprocess(rows, plan)
    inputs, candidates = (
        fill_missing(inputs, from_other_sensors=not recipe.shape),
        warm & ~rows.marked,
    )
    if candidates.sum() < MIN_ROWS / 2:
        raise LatentwatchError("too few rows have a baseline; give longer runs without gaps")
    trims = recipe.trim and recipe.blends
    faulty = find_faults(rows, inputs, candidates) if trims else np.zeros(len(inputs), bool)
    normal = candidates & ~faulty
    splits = make_splits(rows, inputs, normal, recipe)

    with repeatable(recipe):
        recipe, trials, pca, grid = _sweep(splits, recipe, progress)
        chosen, auto = choose(trials, len(splits.centre)), None
        if recipe.blends:
            folds = Folds.of(rows, inputs, normal, splits)
            advance = partial(progress, f"Training size {chosen.size} on all rows")
            auto = fit_auto_score(
                chosen.size, rows, folds, splits.scale, plan.rate, recipe, advance
            )
            faulty[auto.faulty] = True
        progress("Exporting and calibrating", 0)
        network, terms = (auto.network, auto.terms) if auto else (chosen.network, None)
        module = export.Exported(network, splits, recipe.loss, terms)
        graph = export.to_graph(module.cpu())

    manifest = _manifest(rows, splits, recipe, trials, chosen, plan, auto)
    model = export.to_model(graph, manifest)
    export.check(model, module, inputs[splits.held_out])
    batch, history = Batch(rows.values, {"asset": rows.assets}), History.of(rows.assets)
    scores = model.score_batch(batch, 0, history, Times(rows.seconds)).score
    held_out, calibration = _calibration(scores, rows, splits, auto)
    kept = splits.held_out[~faulty[splits.held_out]]
    manifest = msgspec.structs.replace(
        manifest,
        calibration=calibration,
        threshold=calibration.threshold(recipe.false_alarm_rate),
        median_score=max(float(np.median(held_out)), MIN_THRESHOLD),
        residual_scale=residual_scale(model.graph, inputs[kept]),
    )
    model = export.to_model(graph, manifest)
    progress("Exporting and calibrating", 1)

    trimmed = as_periods(rows, faulty)
    if trimmed:
        notices.append(
            f"Trimmed {faulty.sum():,} of {len(faulty):,} rows, which look like faults; the report "
            "lists their periods. If they are normal, train with --no-trim."
        )
        log.warning("%s", notices[-1])
    permuted = splits.centre + splits.scale * splits.permuted[: len(splits.held_out)]
    by_split = {"validation": held_out, "labelled anomalies": scores[rows.marked]}
    if not plan.counters and not plan.drift and not plan.asset_baseline:
        by_split["permuted"] = model.score_batch(Batch(permuted, {}), 0, None).score
    by_split = {name: values for name, values in by_split.items() if len(values)}
    return TrainingRun(model, recipe, rows, notices, trimmed, trials, pca, chosen, grid, by_split)


def _calibration(
    scores: Floats, rows: TrainingRows, splits: Splits, auto: AutoFit | None
) -> tuple[Floats, Calibration]:
    """The held-out scores and their thresholds. `scores` are the model's own, of all rows."""
    if auto is None:
        held_out = scores[rows.by_asset[np.isin(rows.by_asset, splits.held_out)]]
        return held_out, calibrate(held_out)
    # The network that serves is not one of those that gave the held-out scores, and may be worse.
    factor = max(
        1.0, float(np.nanquantile(scores[auto.judged], HIGH) / np.quantile(auto.scores, HIGH))
    )
    thresholds = tuple(factor * x for x in auto.calibration.thresholds)
    return factor * auto.scores, msgspec.structs.replace(auto.calibration, thresholds=thresholds)


def _sweep(
    splits: Splits, recipe: Recipe, progress: Progress
) -> tuple[Recipe, list[Trial], list[Trial], Grid | None]:
    """Run the sweeps. Returns the best recipe, its trials, PCA's trials and the layer grid."""
    if recipe.network == "pca":
        trials = bottleneck.sweep_pca(splits, recipe, recipe.bottleneck)
        return recipe, trials, trials, None
    trials = bottleneck.sweep_autoencoder(splits, recipe, progress)
    grid = sweep_layers(splits, recipe, trials, progress) if recipe.sweep_hidden else None
    size = choose(trials, len(splits.centre)).size
    if grid and (layers := best_layers(grid, size)) != recipe.layers:
        recipe = replace(recipe, hidden=layers)
        trials = bottleneck.sweep_autoencoder(splits, recipe, progress)
    pca = bottleneck.sweep_pca(splits, recipe)
    swept = {trial.size for trial in trials if trial.size < len(splits.centre)}
    if lacking := swept - {trial.size for trial in pca}:
        pca += bottleneck.sweep_pca(splits, recipe, list(lacking))
    return recipe, trials, sorted(pca, key=lambda trial: trial.size), grid


def _manifest(
    rows: TrainingRows,
    splits: Splits,
    recipe: Recipe,
    trials: list[Trial],
    chosen: Trial,
    plan: Conditioning,
    auto: AutoFit | None,
) -> Manifest:
    sensors, calibration = rows.profile.columns.sensors, splits.calibration.astype(float)
    ranges = splits.centre + splits.scale * np.array([calibration.min(0), calibration.max(0)])
    return Manifest(
        **rows.profile.columns.names(),
        centre=tuple(splits.centre.tolist()),
        scale=tuple(splits.scale.tolist()),
        network=recipe.kind,
        bottleneck=chosen.size,
        hidden=recipe.layers,
        loss=recipe.loss,
        score_kind="auto" if auto else "reconstruction",
        conditioning=plan if auto else for_serving(plan),
        scoring=auto.scoring if auto else None,
        resolution=auto.resolution if auto else None,
        context={name: tuple(ranges[:, sensors.index(name)].tolist()) for name in recipe.context},
        residual_scale=(),
        usual_range=usual_range(splits),
        stuck_looks=stuck_limits(rows),
        median_score=0.0,
        recipe=recipe.for_retraining(),
        whitening=b"" if recipe.shape else whitening(calibration).astype("<f4").tobytes(),
        threshold=0.0,
        false_alarm_rate=recipe.false_alarm_rate,
        calibration=Calibration((), (), 0),
        sweep=tuple(trial.point for trial in trials),
        calibration_rows=len(splits.calibration),
        validation_rows=len(splits.held_out),
        seed=recipe.seed,
    )
