"""Train networks of several bottleneck sizes at once, as one stack of weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def fit(
    sizes: Sequence[int], splits: Splits, recipe: Recipe, advance: Callable[[float], None]
) -> list[tuple[nn.Module, Curves]]:
    """Train one network per size, and keep its best weights. `advance` gets the progress."""
    device = torch.device(recipe.device)
    calibration = torch.from_numpy(splits.calibration).to(device)
    sensors = calibration.shape[1]
    checked = splits.validation[: min(CHECK_ROWS, max(100, CHECK_VALUES // sensors))]
    validation = torch.from_numpy(checked).to(device)
    clamp = Clamp(calibration)
    networks = [_seeded(sensors, size, recipe).to(device) for size in sizes]
    widest = networks[int(np.argmax(sizes))]
    weights = _stack(networks, widest)

    def losses(rows: Tensor) -> Tensor:  # (sizes,)
        def reconstruct(own: Weights) -> Tensor:
            result: Tensor = functional_call(widest, own, (inputs,))
            return result

        inputs = clamp(rows)
        return error(vmap(reconstruct, randomness="same")(weights) - rows, recipe.loss).mean(-1)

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
        for rows in torch.randint(len(calibration), (len(interval), BATCH_ROWS)).to(device):
            loss = losses(calibration[rows])
            optimiser.zero_grad()
            # The square root stops the gradient from vanishing as the error shrinks.
            (loss + 1e-12).sqrt().sum().backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
            total += loss.detach()
        widest.eval()
        with torch.no_grad():
            loss = losses(validation)
            improved = loss < best_loss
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
