"""Try bottleneck sizes, coarse and then fine, and choose one by its AUC."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from latentwatch.batch import Floats
from latentwatch.errors import LatentwatchError
from latentwatch.model.manifest import SweepPoint
from latentwatch_training.data.splits import Scaled, Splits
from latentwatch_training.networks.autoencoder import error, principal_components, projection
from latentwatch_training.networks.fitting import BySplit, Curves, fit
from latentwatch_training.recipe import Recipe
from latentwatch_training.search import roc

Progress = Callable[[str, float], None]  # takes the stage's name and its progress, from 0 to 1

MAX_DEFAULT_SIZE = 64  # the default sweep stops here; --bottleneck can go further
FINE_SIZES = 5  # the maximum number of sizes in one fine round

# A size is as good as the best if it misses (1 - AUC) at most `FACTOR * best + SLACK` as often.
# The full permutation is soon too easy: every size nears AUC 1, and chance sets the ratio.
# Permuting one column stays hard, so there a size that is one too small stands out.
FACTOR = np.array([1.5, 1.15])  # on the permuted block, and on the one-column block
SLACK = np.array([0.002, 0.015])
# If all AUCs are low, a ratio is too lenient, so also limit the loss of the lead over chance.
MAX_LEAD_LOST = 0.05
# Too small a size can have a good AUC but a heavy tail of normal scores, which raises the
# threshold. So a size must also detect well at low false-alarm rates.
RARE_ALARMS = np.linspace(0, 0.02, 21)
DETECTION_KEPT, DETECTION_SLACK = 0.85, 0.03


@dataclass(frozen=True, eq=False)
class Trial:
    point: SweepPoint
    network: nn.Module
    curves: Curves | None  # PCA has none
    roc: tuple[Floats, Floats]

    @property
    def size(self) -> int:
        return self.point.bottleneck


def sweep_autoencoder(splits: Splits, recipe: Recipe, progress: Progress) -> list[Trial]:
    def try_sizes(sizes: Sequence[int]) -> list[Trial]:
        # Stacked convolutions run slower than one after another; stacked matrices, far faster.
        stacks = [[size] for size in sizes] if recipe.shape else [list(sizes)]
        trials = []
        for stack in stacks:
            stage = f"Training size{'s' * (len(stack) > 1)} {', '.join(map(str, stack))}"
            fits = fit(stack, BySplit(splits, recipe.device), recipe, partial(progress, stage))
            for size, (network, curves) in zip(stack, fits, strict=True):
                trials.append(_evaluate(size, network, curves, splits, recipe))
        return trials

    narrowest = MAX_DEFAULT_SIZE if recipe.shape else recipe.layers[-1]
    largest = min(splits.calibration.shape[1] - 1, narrowest, MAX_DEFAULT_SIZE)
    return _search(try_sizes, recipe.bottleneck, largest)


def sweep_pca(splits: Splits, recipe: Recipe, sizes: Sequence[int] = ()) -> list[Trial]:
    calibration = torch.from_numpy(splits.calibration).double()
    sensors = calibration.shape[1]
    if max(sizes, default=0) >= sensors:
        raise LatentwatchError(
            f"PCA with {sensors} components copies {sensors} sensors; use a smaller bottleneck"
        )
    components = principal_components(calibration)

    def try_size(size: int) -> Trial:
        network = projection(calibration.mean(0), components[:, :size])
        return _evaluate(size, network.to(recipe.device), None, splits, recipe)

    return _search(lambda some: list(map(try_size, some)), sizes, sensors - 1)


def choose(trials: Sequence[Trial], sensors: int) -> Trial:
    """The smallest size that is as good as the best. Sizes that do not compress come last."""
    trials = [trial for trial in trials if trial.size < sensors] or trials
    miss = 1 - np.array([(trial.point.auc, trial.point.one_column_auc) for trial in trials])
    best = miss.min(axis=0)
    allowed = np.minimum(FACTOR * best, best + MAX_LEAD_LOST * np.abs(0.5 - best)) + SLACK
    detection = np.array([np.interp(RARE_ALARMS, *trial.roc).mean() for trial in trials])
    shortfall = DETECTION_KEPT * detection.max() / (detection + DETECTION_SLACK)
    excess = np.maximum((miss / allowed).max(axis=1), shortfall)
    # If no size passes every test, choose the closest.
    good = [trial for trial, x in zip(trials, excess, strict=True) if x <= max(1, excess.min())]
    return min(good, key=lambda trial: trial.size)


def _search(
    try_sizes: Callable[[Sequence[int]], list[Trial]], given: Sequence[int], largest: int
) -> list[Trial]:
    """Try the given sizes; or a coarse grid, refined below the chosen size."""
    trials: list[Trial] = []
    sizes = sorted(set(given)) or _coarse(largest)
    while sizes:
        trials = sorted(trials + try_sizes(sizes), key=lambda trial: trial.size)
        chosen = choose(trials, largest + 1).size
        below = max((t.size for t in trials if t.size < chosen), default=0)
        spread = set(np.linspace(below, chosen, FINE_SIZES + 2).round().astype(int).tolist())
        sizes = [] if given else sorted(spread - {below, chosen})
    return trials


def _coarse(largest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16... and the largest."""
    ladder = {base << doubling for base in (1, 3) for doubling in range(largest.bit_length())}
    return sorted({size for size in ladder if size <= 0.9 * largest} | {largest})


def _evaluate(
    size: int, network: nn.Module, curves: Curves | None, splits: Splits, recipe: Recipe
) -> Trial:
    @torch.no_grad()
    def errors(block: Scaled) -> Floats:
        parts = torch.split(torch.from_numpy(block).to(recipe.device), 512)
        scores = torch.cat([error(network(part) - part, recipe.loss) for part in parts])
        return scores.double().cpu().numpy()

    normal, permuted = errors(splits.validation), errors(splits.permuted)
    point = SweepPoint(
        bottleneck=size,
        auc=roc.auc(normal, permuted),
        one_column_auc=roc.auc(normal, errors(splits.one_column)),
        labelled_auc=roc.auc(normal, errors(splits.anomalies)) if len(splits.anomalies) else None,
    )
    return Trial(point, network, curves, roc.curve(normal, permuted))
