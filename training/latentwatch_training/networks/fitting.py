"""Train several networks at once, as one stack of weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from latentwatch_training.data.splits import Splits
from latentwatch_training.networks.autoencoder import Clamp, autoencoder, error
from latentwatch_training.recipe import Recipe

BATCH_ROWS = 128
PEAK_LEARNING_RATE = 5e-3
CHECKS = 40  # validation checks in a full training run
PATIENCE = 10  # checks in which no size improves, before training stops
CHECK_ROWS, CHECK_VALUES = 1000, 150_000  # limits on the validation data for one check

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Curves:
    """The mean error of one size at each check."""

    steps: list[int]
    calibration: list[float]
    validation: list[float]


class Lesson(Protocol):
    """What a stack learns from. A batch holds rows for all its networks, or rows for each."""

    clamp: Clamp
    checked: Tensor

    def batches(self, count: int) -> Iterator[Tensor]: ...

    def kept(self, improved: Tensor) -> Tensor:
        """Which networks keep their weights, given those whose check has improved."""


class BySplit:
    """The papers' lesson: learn the calibration rows, and be checked on the validation rows."""

    def __init__(self, splits: Splits, device: str) -> None:
        self._rows = torch.from_numpy(splits.calibration).to(device)
        checked = splits.validation[: check_rows(len(splits.centre))]
        self.clamp, self.checked = Clamp(self._rows), torch.from_numpy(checked).to(device)

    def batches(self, count: int) -> Iterator[Tensor]:
        for picks in torch.randint(len(self._rows), (count, BATCH_ROWS)).to(self._rows.device):
            yield self._rows[picks]

    def kept(self, improved: Tensor) -> Tensor:
        return improved


def check_rows(sensors: int) -> int:
    return min(CHECK_ROWS, max(100, CHECK_VALUES // sensors))


def fit(
    sizes: Sequence[int], lesson: Lesson, recipe: Recipe, advance: Callable[[float], None]
) -> list[tuple[nn.Module, Curves]]:
    """Train one network per size, and keep its best weights. `advance` gets the progress."""
    device, clamp = torch.device(recipe.device), lesson.clamp
    networks = [_seeded(len(clamp.low), size, recipe).to(device) for size in sizes]
    widest = networks[int(np.argmax(sizes))]
    weights = _stack(networks, widest)

    def reconstruct(own: Weights, inputs: Tensor) -> Tensor:
        result: Tensor = functional_call(widest, own, (inputs,))
        return result

    def losses(rows: Tensor) -> Tensor:  # (sizes,)
        stack = vmap(reconstruct, (0, 0 if rows.ndim == 3 else None), randomness="same")
        return error(stack(weights, clamp(rows)) - rows, recipe.loss).mean(-1)

    optimiser = torch.optim.Adam(weights.values(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, PEAK_LEARNING_RATE, recipe.steps, pct_start=0.1, cycle_momentum=False
    )
    best = {name: stacked.detach().clone() for name, stacked in weights.items()}
    best_loss = torch.full((len(sizes),), torch.inf, device=device)
    steps, curves, stale = [], [], 0
    torch.manual_seed(recipe.seed)
    for interval in np.array_split(np.arange(recipe.steps), min(CHECKS, recipe.steps)):
        widest.train()
        total = torch.zeros(len(sizes), device=device)
        for batch in lesson.batches(len(interval)):
            loss = losses(batch)
            optimiser.zero_grad()
            # The square root stops the gradient from vanishing as the error shrinks.
            (loss + 1e-12).sqrt().sum().backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
            total += loss.detach()
        widest.eval()
        with torch.no_grad():
            loss = losses(lesson.checked)
            improved = lesson.kept(loss < best_loss)
            best_loss[improved] = loss[improved]
            for name, stacked in weights.items():
                best[name][improved] = stacked[improved]
        steps.append(int(interval[-1]) + 1)
        curves.append(torch.stack([total / len(interval), loss]))
        advance(steps[-1] / recipe.steps)
        stale = 0 if improved.any() else stale + 1
        if stale == PATIENCE:
            break

    _unstack(best, networks)
    by_size = torch.stack(curves).permute(2, 1, 0).tolist()
    return [
        (nn.Sequential(clamp, network).eval(), Curves(steps, *curve))
        for network, curve in zip(networks, by_size, strict=True)
    ]


def _seeded(sensors: int, size: int, recipe: Recipe) -> nn.Module:
    torch.manual_seed(recipe.seed * 2**16 + size)
    return autoencoder(sensors, size, recipe)


def _stack(networks: Sequence[nn.Module], widest: nn.Module) -> Weights:
    """Pad every network with zeros to the widest.

    A latent unit with zeros on both sides gets no gradient, so the padding needs no mask.
    """
    weights = {}
    for name, template in widest.state_dict().items():
        stacked = template.new_zeros(len(networks), *template.shape)
        for padded, network in zip(stacked, networks, strict=True):
            own = network.state_dict()[name]
            _corner(padded, own).copy_(own)
        weights[name] = stacked.requires_grad_()
    return weights


def _unstack(weights: Weights, networks: Sequence[nn.Module]) -> None:
    for index, network in enumerate(networks):
        for name, own in network.state_dict().items():
            own.copy_(_corner(weights[name][index], own))


def _corner(padded: Tensor, like: Tensor) -> Tensor:
    return padded[tuple(slice(length) for length in like.shape)]
