"""Sweep the hidden layers too, and measure how much each choice matters beside the bottleneck."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from latentwatch_training.data.splits import Splits
from latentwatch_training.recipe import Recipe
from latentwatch_training.search.bottleneck import Progress, Trial, choose, sweep_autoencoder

Layers = tuple[int, ...]
Grid = Mapping[Layers, Sequence[Trial]]  # every shape of hidden layers, at the same sizes

DEPTHS = (1, 2, 3)
WIDTHS = (0.5, 1, 2)  # times the first hidden layer's
SIZES = 4


def sweep_layers(
    splits: Splits, recipe: Recipe, trials: Sequence[Trial], progress: Progress
) -> Grid:
    """Try each width and depth at the chosen size, and at a few across the sweep."""
    swept = [trial.size for trial in trials]
    spread = np.linspace(0, len(swept) - 1, SIZES - 1).round().astype(int)
    chosen = choose(trials, len(splits.centre)).size
    sizes = {chosen, *(swept[index] for index in spread)}
    grid: dict[Layers, Sequence[Trial]] = {}
    for layers in _shapes(recipe):
        if layers == recipe.layers:
            grid[layers] = [trial for trial in trials if trial.size in sizes]
            continue

        def named(stage: str, done: float, layers: Layers = layers) -> None:
            progress(f"{stage} with hidden {','.join(map(str, layers))}", done)

        variant = replace(recipe, hidden=layers, bottleneck=sorted(sizes))
        grid[layers] = sweep_autoencoder(splits, variant, named)
    return grid


def best_layers(grid: Grid, bottleneck: int) -> Layers:
    def total_auc(layers: Layers) -> float:
        [point] = [trial.point for trial in grid[layers] if trial.size == bottleneck]
        return point.auc + point.one_column_auc

    return max(grid, key=total_auc)


def influence(grid: Grid) -> dict[str, float]:
    """The range of the mean AUC across the settings of each hyperparameter."""
    aucs = np.array([[trial.point.auc for trial in trials] for trials in grid.values()])
    cube = aucs.reshape(len(WIDTHS), len(DEPTHS), -1)
    others = {"bottleneck": (0, 1), "width": (1, 2), "depth": (0, 2)}
    return {choice: float(np.ptp(cube.mean(axis=axes))) for choice, axes in others.items()}


def _shapes(recipe: Recipe) -> list[Layers]:
    """The hidden layers to try. Towards the bottleneck, widths halve and channels double."""
    step, first = (2 if recipe.shape else 0.5), max(recipe.layers[0], 8)
    return [
        tuple(round(first * width * step**layer) for layer in range(depth))
        for width in WIDTHS
        for depth in DEPTHS
    ]
