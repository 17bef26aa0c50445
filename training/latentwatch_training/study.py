"""Training from end to end: rows, blocks, sweep, choice, export, threshold."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec
import torch

from latentwatch.batch import Floats
from latentwatch.errors import LatentwatchError
from latentwatch.manifest import Calibration, Manifest
from latentwatch.model import Model
from latentwatch.tables import as_table
from latentwatch_training import export
from latentwatch_training.blocks import Blocks, make_blocks
from latentwatch_training.layers import Grid, best_layers, sweep_layers
from latentwatch_training.recipe import Recipe
from latentwatch_training.rows import Rows, select_rows
from latentwatch_training.sweep import Progress, Trial, choose, sweep_autoencoder, sweep_pca
from latentwatch_training.thresholds import calibrate

log = logging.getLogger("latentwatch")


@dataclass(frozen=True)
class Study:
    """A model, and the evidence for it."""

    model: Model
    recipe: Recipe  # with the device that was used
    rows: Rows
    trials: list[Trial]
    pca: list[Trial]
    chosen: Trial
    grid: Grid | None  # if the hidden layers were swept
    scores: dict[str, Floats]  # of each block, by the model itself


def run_study(data: object, recipe: Recipe, progress: Progress = lambda *_: None) -> Study:
    recipe = replace(recipe, device="cuda" if _use_cuda(recipe) else "cpu")
    rows = select_rows(as_table(data), recipe)
    for notice in rows.notices:
        log.warning("%s", notice)
    blocks = make_blocks(rows, recipe)

    with _repeatable():
        if recipe.network == "pca":
            trials = pca = sweep_pca(blocks, recipe, recipe.bottleneck)
        else:
            trials, pca = sweep_autoencoder(blocks, recipe, progress), sweep_pca(blocks, recipe)
        chosen = choose(trials, len(blocks.centre))
        grid = sweep_layers(blocks, recipe, trials, progress) if recipe.sweep_hidden else None
        if grid and (layers := best_layers(grid, chosen.point.bottleneck)) != recipe.layers:
            recipe = replace(recipe, hidden=layers)
            trials = sweep_autoencoder(blocks, recipe, progress)
            chosen = choose(trials, len(blocks.centre))
        progress("Exporting to ONNX", 0)
        scorer = export.Scorer(chosen.network, blocks.centre, blocks.scale, recipe.loss).cpu()
        graph = export.to_graph(scorer)

    # The threshold comes from the very function that will serve, so the model is sealed twice.
    manifest = _manifest(rows, blocks, recipe, trials, chosen)
    uncalibrated = export.to_model(graph, manifest)
    export.check(uncalibrated, scorer, blocks.held_out)
    scores = uncalibrated.errors(blocks.held_out)
    calibration = calibrate(scores)
    threshold = calibration.threshold(recipe.false_alarm_rate)
    manifest = msgspec.structs.replace(manifest, calibration=calibration, threshold=threshold)
    progress("Exporting to ONNX", 1)
    model = export.to_model(graph, manifest)
    faulty = {"permuted": blocks.permuted[: len(scores)], "labelled anomalies": blocks.anomalies}
    by_block = {"validation": scores} | {
        name: model.errors(blocks.centre + blocks.scale * block)
        for name, block in faulty.items()
        if len(block)
    }
    return Study(model, recipe, rows, trials, pca, chosen, grid, by_block)


def _use_cuda(recipe: Recipe) -> bool:
    if recipe.device == "cuda" and not torch.cuda.is_available():
        cause = "torch sees no GPU" if torch.version.cuda else "this torch is a CPU build"
        raise LatentwatchError(f"CUDA cannot be used: {cause}; use --device cpu")
    return recipe.device != "cpu" and torch.cuda.is_available()


@contextmanager
def _repeatable() -> Iterator[None]:
    """The same result for a seed, with the caller's random state left as it was."""
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        yield


def _manifest(
    rows: Rows, blocks: Blocks, recipe: Recipe, trials: list[Trial], chosen: Trial
) -> Manifest:
    return Manifest(
        **msgspec.structs.asdict(rows.survey.columns),
        centre=tuple(blocks.centre.tolist()),
        scale=tuple(blocks.scale.tolist()),
        network=recipe.kind,
        bottleneck=chosen.point.bottleneck,
        hidden=recipe.layers,
        loss=recipe.loss,
        score_kind="reconstruction",
        threshold=0.0,
        false_alarm_rate=recipe.false_alarm_rate,
        calibration=Calibration((), ()),
        sweep=tuple(trial.point for trial in trials),
        calibration_rows=len(blocks.calibration),
        validation_rows=len(blocks.held_out),
        seed=recipe.seed,
    )
