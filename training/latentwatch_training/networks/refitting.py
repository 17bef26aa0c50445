"""Train the chosen size again: once without each fold, and once on all rows.

The first networks give every row a held-out residual, and the last one serves.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from latentwatch_training.data.folds import FOLDS, Folds
from latentwatch_training.networks.autoencoder import Clamp, principal_components, projection
from latentwatch_training.networks.fitting import BATCH_ROWS, check_rows, fit
from latentwatch_training.recipe import Recipe

MIN_STEPS, ROWS_PER_STEP = 600, 10
MARGIN = 0.1  # of each range. Healthy readings pass the old extremes a little, and that lasts


class _ByFold:
    def __init__(self, folds: Folds, device: str) -> None:
        self._rows = torch.from_numpy(folds.scaled).to(device)
        self.clamp = _clamp(folds).to(device)
        numbers = torch.from_numpy(folds.numbers)
        self._fitted = [torch.where(numbers != fold)[0] for fold in range(FOLDS + 1)]
        held_out = [torch.where(numbers == fold % FOLDS)[0] for fold in range(FOLDS + 1)]
        self.checked = self._draw(held_out, check_rows(self._rows.shape[1]))

    def batches(self, count: int) -> Iterator[Tensor]:
        return (self._draw(self._fitted, BATCH_ROWS) for _ in range(count))

    def kept(self, improved: Tensor) -> Tensor:
        """The last network has seen its checked rows, so it stops when the others do."""
        return torch.cat([improved[:-1], improved[:-1].any()[None]])

    def _draw(self, choices: list[Tensor], rows: int) -> Tensor:
        picks = torch.stack([own[torch.randint(len(own), (rows,))] for own in choices])
        return self._rows[picks.to(self._rows.device)]


def fit_folds(
    size: int, folds: Folds, recipe: Recipe, advance: Callable[[float], None]
) -> list[nn.Module]:
    """The networks, on the CPU: one without each fold, and then the one that serves."""
    if recipe.network == "pca":
        rows, clamp = torch.from_numpy(folds.scaled).double(), _clamp(folds)
        parts = (rows[folds.numbers != fold] for fold in range(FOLDS + 1))
        return [
            nn.Sequential(clamp, projection(x.mean(0), principal_components(x)[:, :size]))
            for x in parts
        ]
    steps = min(max(len(folds.scaled) // ROWS_PER_STEP, MIN_STEPS), recipe.steps)
    lesson = _ByFold(folds, recipe.device)
    fits = fit([size] * (FOLDS + 1), lesson, replace(recipe, steps=steps), advance)
    return [network.cpu() for network, _ in fits]


def _clamp(folds: Folds) -> Clamp:
    low, high = torch.from_numpy(folds.range)
    return Clamp(torch.stack([low - MARGIN * (high - low), high + MARGIN * (high - low)]))
