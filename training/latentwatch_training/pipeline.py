"""Training from end to end: rows, blocks, sweep, choice, export, threshold."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import onnx
import torch

from latentwatch.batch import Batch, Floats, Ints, Mask
from latentwatch.errors import LatentwatchError
from latentwatch.model.manifest import Blend, Calibration, Conditioning, Manifest
from latentwatch.model.model import Model
from latentwatch_training import export
from latentwatch_training.calibration.blending import (
    first_blend,
    persistence,
    residual_scale,
    score_rows,
    weighed,
)
from latentwatch_training.calibration.sensor_limits import stuck_looks, usual_range
from latentwatch_training.calibration.thresholds import SMALLEST_THRESHOLD, calibrate
from latentwatch_training.data.blocks import Blocks, make_blocks
from latentwatch_training.data.preprocessing import conditioned, for_serving, plan_conditioning
from latentwatch_training.data.rows import FEWEST_ROWS, TrainingRows, select_rows
from latentwatch_training.data.statistics import filled, whitening
from latentwatch_training.data.trimming import Period, as_periods, find_faults, stand_out
from latentwatch_training.networks.terms import further_terms
from latentwatch_training.recipe import Recipe
from latentwatch_training.search.bottleneck import (
    Progress,
    Trial,
    choose,
    sweep_autoencoder,
    sweep_pca,
)
from latentwatch_training.search.hidden import Grid, best_layers, sweep_layers

log = logging.getLogger("latentwatch")


@dataclass(frozen=True)
class TrainingRun:
    """A model, and the evidence for it."""

    model: Model
    recipe: Recipe  # with the device that was used
    rows: TrainingRows
    notices: list[str]  # what was decided about the data, in plain words
    trimmed: list[Period]
    trials: list[Trial]
    pca: list[Trial]
    chosen: Trial
    grid: Grid | None  # if the hidden layers were swept
    scores: dict[str, Floats]  # of each block, by the model itself


def run_training(data: object, recipe: Recipe, progress: Progress = lambda *_: None) -> TrainingRun:
    recipe = replace(recipe, device="cuda" if _use_cuda(recipe) else "cpu")
    rows = select_rows(data, recipe)
    plan, decisions = plan_conditioning(rows, recipe)
    notices = [*rows.notices, *decisions]
    for notice in notices:
        log.warning("%s", notice)
    inputs, warm = conditioned(rows, plan)
    inputs, candidates = filled(inputs, by_others=not recipe.shape), warm & ~rows.marked
    if candidates.sum() < FEWEST_ROWS / 2:
        raise LatentwatchError("too few rows have a baseline to go by; give longer unbroken runs")
    trims = recipe.trim and recipe.blends
    faulty = find_faults(rows, inputs, candidates) if trims else np.zeros(len(inputs), bool)
    blocks = make_blocks(rows, inputs, candidates & ~faulty, recipe)

    with _repeatable(recipe.seed):
        recipe, trials, pca, grid = _sweep(blocks, recipe, progress)
        chosen = choose(trials, len(blocks.centre))
        progress("Exporting and calibrating", 0)
        blend = first_blend(rows, inputs, candidates & ~faulty, blocks) if recipe.blends else None
        manifest = _manifest(rows, blocks, recipe, trials, chosen, for_serving(plan), blend)
        module = export.Exported(
            chosen.network, blocks, recipe.loss, further_terms(blocks, manifest)
        )
        graph = export.to_graph(module.cpu())

    model = export.to_model(graph, manifest)
    export.check(model, module, inputs[blocks.held_out])
    model, faulty, scores, kept = _calibrated(model, graph, rows, inputs, blocks, faulty, trims)
    progress("Exporting and calibrating", 1)

    trimmed = as_periods(rows, faulty)
    if trimmed:
        notices.append(
            f"Trimmed {faulty.sum():,} of {len(faulty):,} rows, which look like faults; the report "
            "lists their periods. If they are normal, train with --no-trim."
        )
        log.warning("%s", notices[-1])
    permuted = blocks.centre + blocks.scale * blocks.permuted[: len(kept)]
    by_block = {"validation": scores[kept], "labelled anomalies": scores[rows.marked]}
    if not plan.counters and not plan.drift and not plan.asset_baseline:
        by_block["permuted"] = model.score_batch(Batch(permuted, {}), 0, None).score
    by_block = {name: values for name, values in by_block.items() if len(values)}
    return TrainingRun(model, recipe, rows, notices, trimmed, trials, pca, chosen, grid, by_block)


def _calibrated(
    model: Model,
    graph: onnx.ModelProto,
    rows: TrainingRows,
    inputs: Floats,
    blocks: Blocks,
    faulty: Mask,
    trims: bool,
) -> tuple[Model, Mask, Floats, Ints]:
    """The finished model, all the trimmed rows, every row's score, and the validation rows.

    Each figure comes from the very function that will serve, so the model is sealed after each.
    """

    def revised(**changes: object) -> Model:
        return export.to_model(graph, msgspec.structs.replace(model.manifest, **changes))

    held_out = np.zeros(len(inputs), bool)
    held_out[blocks.held_out] = True
    if model.manifest.blend:
        model = revised(blend=(blend := weighed(model, rows, blocks, blocks.held_out)))
        if trims:  # the network sees faults that a linear rule does not
            faulty = faulty | stand_out(rows, score_rows(model, rows).score, held_out)
        factor = persistence(model, rows, np.flatnonzero(held_out & ~faulty))
        model = revised(blend=msgspec.structs.replace(blend, persistence=factor))
    kept = rows.by_asset[(held_out & ~faulty)[rows.by_asset]]
    scores = score_rows(model, rows).score
    calibration = calibrate(scores[kept])
    model = revised(
        calibration=calibration,
        threshold=calibration.threshold(model.manifest.false_alarm_rate),
        median_score=max(float(np.median(scores[kept])), SMALLEST_THRESHOLD),
        residual_scale=residual_scale(model, inputs[kept]),
    )
    return model, faulty, scores, kept


def _sweep(
    blocks: Blocks, recipe: Recipe, progress: Progress
) -> tuple[Recipe, list[Trial], list[Trial], Grid | None]:
    """The recipe with the hidden layers that won, their trials, PCA's, and the other layers'."""
    if recipe.network == "pca":
        trials = sweep_pca(blocks, recipe, recipe.bottleneck)
        return recipe, trials, trials, None
    trials = sweep_autoencoder(blocks, recipe, progress)
    grid = sweep_layers(blocks, recipe, trials, progress) if recipe.sweep_hidden else None
    size = choose(trials, len(blocks.centre)).point.bottleneck
    if grid and (layers := best_layers(grid, size)) != recipe.layers:
        recipe = replace(recipe, hidden=layers)
        trials = sweep_autoencoder(blocks, recipe, progress)
    pca = sweep_pca(blocks, recipe)
    swept = {
        trial.point.bottleneck for trial in trials if trial.point.bottleneck < len(blocks.centre)
    }
    if lacking := swept - {trial.point.bottleneck for trial in pca}:
        pca += sweep_pca(blocks, recipe, list(lacking))
    return recipe, trials, sorted(pca, key=lambda trial: trial.point.bottleneck), grid


def _use_cuda(recipe: Recipe) -> bool:
    if recipe.device == "cuda" and not torch.cuda.is_available():
        cause = "torch sees no GPU" if torch.version.cuda else "this torch is a CPU build"
        raise LatentwatchError(f"CUDA cannot be used: {cause}; use --device cpu")
    return recipe.device != "cpu" and torch.cuda.is_available()


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """The same result for a seed, with the caller's random state left as it was."""
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        torch.manual_seed(seed)
        yield


def _manifest(
    rows: TrainingRows,
    blocks: Blocks,
    recipe: Recipe,
    trials: list[Trial],
    chosen: Trial,
    plan: Conditioning,
    blend: Blend | None,
) -> Manifest:
    sensors, calibration = rows.survey.columns.sensors, blocks.calibration.astype(float)
    ranges = blocks.centre + blocks.scale * np.array([calibration.min(0), calibration.max(0)])
    return Manifest(
        **rows.survey.columns.names(),
        centre=tuple(blocks.centre.tolist()),
        scale=tuple(blocks.scale.tolist()),
        network=recipe.kind,
        bottleneck=chosen.point.bottleneck,
        hidden=recipe.layers,
        loss=recipe.loss,
        score_kind="auto" if blend else "reconstruction",
        conditioning=plan,
        blend=blend,
        context={name: tuple(ranges[:, sensors.index(name)].tolist()) for name in recipe.context},
        residual_scale=(),
        usual_range=usual_range(blocks),
        stuck_looks=stuck_looks(rows),
        median_score=0.0,
        recipe=recipe.lasting(),
        whitening=b"" if recipe.shape else whitening(calibration).astype("<f4").tobytes(),
        threshold=0.0,
        false_alarm_rate=recipe.false_alarm_rate,
        calibration=Calibration((), (), 0),
        sweep=tuple(trial.point for trial in trials),
        calibration_rows=len(blocks.calibration),
        validation_rows=len(blocks.held_out),
        seed=recipe.seed,
    )
