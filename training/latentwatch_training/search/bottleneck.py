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
from latentwatch_training.data.blocks import Blocks, Scaled
from latentwatch_training.networks.autoencoder import error, projection
from latentwatch_training.networks.fitting import Curves, fit
from latentwatch_training.recipe import Recipe
from latentwatch_training.search import roc

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is done

LARGEST_AUTOENCODER = 64  # the default sweep stops here; --bottleneck can go further
FINE_SIZES = 5  # the most that one fine round adds

# A size is as good as the best if it misses (1 - AUC) at most `FACTOR * best + SLACK` as often.
# The full permutation is soon too easy: every size nears AUC 1, and chance sets the ratio.
# Permuting one column stays hard, so there a size that is one too small stands out.
FACTOR = np.array([1.5, 1.15])  # on the permuted block, and on the one-column block
SLACK = np.array([0.002, 0.015])
# Where every AUC is low a ratio is too kind, so at most this much of the lead over chance may go.
LEAD_GIVEN_UP = 0.05
# A size that must tear the data to fit it can have a fine AUC, yet score the rows along the tear
# so high that a real threshold catches little. So it must also keep up where false alarms are rare.
RARE_ALARMS = np.linspace(0, 0.02, 21)
DETECTION_KEPT, DETECTION_SLACK = 0.85, 0.03


@dataclass(frozen=True, eq=False)
class Trial:
    point: SweepPoint
    network: nn.Module
    curves: Curves | None  # PCA has none
    roc: tuple[Floats, Floats]


def sweep_autoencoder(blocks: Blocks, recipe: Recipe, progress: Progress) -> list[Trial]:
    def try_sizes(sizes: Sequence[int]) -> list[Trial]:
        # Stacked convolutions run slower than one after another; stacked matrices, far faster.
        stacks = [[size] for size in sizes] if recipe.shape else [list(sizes)]
        trials = []
        for stack in stacks:
            stage = f"Training size{'s' * (len(stack) > 1)} {', '.join(map(str, stack))}"
            fits = fit(stack, blocks, recipe, partial(progress, stage))
            trials += [
                _judge(size, *one, blocks, recipe) for size, one in zip(stack, fits, strict=True)
            ]
        return trials

    narrowest = LARGEST_AUTOENCODER if recipe.shape else recipe.layers[-1]
    largest = min(blocks.calibration.shape[1] - 1, narrowest, LARGEST_AUTOENCODER)
    return _search(try_sizes, recipe.bottleneck, largest)


def sweep_pca(blocks: Blocks, recipe: Recipe, sizes: Sequence[int] = ()) -> list[Trial]:
    calibration = torch.from_numpy(blocks.calibration).double()
    sensors = calibration.shape[1]
    if max(sizes, default=0) >= sensors:
        raise LatentwatchError(
            f"PCA with {sensors} components copies {sensors} sensors; use a smaller bottleneck"
        )
    components = torch.linalg.eigh(calibration.T.cov()).eigenvectors.flip(1)

    def try_size(size: int) -> Trial:
        network = projection(calibration.mean(0), components[:, :size])
        return _judge(size, network.to(recipe.device), None, blocks, recipe)

    return _search(lambda some: list(map(try_size, some)), sizes, sensors - 1)


def choose(trials: Sequence[Trial], sensors: int) -> Trial:
    """The smallest size that is as good as the best. One that can copy its input comes last."""
    trials = [trial for trial in trials if trial.point.bottleneck < sensors] or trials
    miss = 1 - np.array([(trial.point.auc, trial.point.one_column_auc) for trial in trials])
    best = miss.min(axis=0)
    allowed = np.minimum(FACTOR * best, best + LEAD_GIVEN_UP * np.abs(0.5 - best)) + SLACK
    detection = np.array([np.interp(RARE_ALARMS, *trial.roc).mean() for trial in trials])
    shortfall = DETECTION_KEPT * detection.max() / (detection + DETECTION_SLACK)
    excess = np.maximum((miss / allowed).max(axis=1), shortfall)
    # Should no size pass every test, the one that comes closest wins.
    good = [trial for trial, x in zip(trials, excess, strict=True) if x <= max(1, excess.min())]
    return min(good, key=lambda trial: trial.point.bottleneck)


def _search(
    try_sizes: Callable[[Sequence[int]], list[Trial]], given: Sequence[int], largest: int
) -> list[Trial]:
    """Unless sizes are given, fill in below the choice until the size before it has been tried."""
    trials: list[Trial] = []
    sizes = sorted(set(given)) or _coarse(largest)
    while sizes:
        trials = sorted(trials + try_sizes(sizes), key=lambda trial: trial.point.bottleneck)
        chosen = choose(trials, largest + 1).point.bottleneck
        below = max((t.point.bottleneck for t in trials if t.point.bottleneck < chosen), default=0)
        spread = set(np.linspace(below, chosen, FINE_SIZES + 2).round().astype(int).tolist())
        sizes = [] if given else sorted(spread - {below, chosen})
    return trials


def _coarse(largest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16... and the largest."""
    ladder = {base << doubling for base in (1, 3) for doubling in range(largest.bit_length())}
    return sorted({size for size in ladder if size <= 0.9 * largest} | {largest})


def _judge(
    size: int, network: nn.Module, curves: Curves | None, blocks: Blocks, recipe: Recipe
) -> Trial:
    @torch.no_grad()
    def errors(block: Scaled) -> Floats:
        parts = torch.split(torch.from_numpy(block).to(recipe.device), 512)
        scores = torch.cat([error(network(part) - part, recipe.loss) for part in parts])
        return scores.double().cpu().numpy()

    normal, permuted = errors(blocks.validation), errors(blocks.permuted)
    point = SweepPoint(
        bottleneck=size,
        auc=roc.auc(normal, permuted),
        one_column_auc=roc.auc(normal, errors(blocks.one_column)),
        labelled_auc=roc.auc(normal, errors(blocks.anomalies)) if len(blocks.anomalies) else None,
    )
    return Trial(point, network, curves, roc.curve(normal, permuted))
