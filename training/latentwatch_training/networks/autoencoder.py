"""The networks. Each maps scaled records, (rows, sensors), to their reconstruction."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from latentwatch_training.recipe import Recipe

_ACTIVATIONS = {"silu": nn.SiLU, "relu": nn.ReLU, "tanh": nn.Tanh}


class Clamp(nn.Module):
    """Clamps each input to the range seen in calibration.

    A network that extrapolates can follow a reading far off and reconstruct it well, or spread
    its error over healthy sensors. Behind a clamp, the whole excess stays in that one residual.
    """

    def __init__(self, calibration: Tensor) -> None:
        super().__init__()
        self.low = nn.Buffer(calibration.amin(0))
        self.high = nn.Buffer(calibration.amax(0))

    def forward(self, values: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(values, self.low), self.high)


def error(residual: Tensor, loss: str) -> Tensor:
    """Each record's reconstruction error: Q, the sum of squared residuals, or their L1 norm."""
    return (residual.abs() if loss == "l1" else residual * residual).sum(-1)


def autoencoder(sensors: int, bottleneck: int, recipe: Recipe) -> nn.Sequential:
    encoder, width, decoder = _convolutions(recipe) if recipe.shape else _dense(sensors, recipe)
    middle = [nn.Linear(width, bottleneck), nn.Linear(bottleneck, width), *_activation(recipe)]
    output = [nn.Sigmoid()] if recipe.output_activation == "sigmoid" else []
    return nn.Sequential(*encoder, *middle, *decoder, *output)


def principal_components(rows: Tensor) -> Tensor:
    """(sensors, components), the largest first."""
    components: Tensor = torch.linalg.eigh(rows.T.cov()).eigenvectors.flip(1)
    return components


def projection(mean: Tensor, components: Tensor) -> nn.Sequential:
    """PCA as a network. The components are (sensors, bottleneck)."""
    encode, decode = nn.Linear(*components.shape), nn.Linear(*components.T.shape)
    encode.load_state_dict({"weight": components.T, "bias": -mean @ components})
    decode.load_state_dict({"weight": components, "bias": mean})
    return nn.Sequential(encode, decode)


def _activation(recipe: Recipe) -> list[nn.Module]:
    dropout = [nn.Dropout(recipe.dropout)] if recipe.dropout else []
    return [_ACTIVATIONS[recipe.activation](), *dropout]


def _dense(sensors: int, recipe: Recipe) -> tuple[list[nn.Module], int, list[nn.Module]]:
    encoder: list[nn.Module] = []
    decoder: list[nn.Module] = []
    for outer, inner in pairwise((sensors, *recipe.layers)):
        encoder += [nn.Linear(outer, inner), *_activation(recipe)]
        decoder[:0] = [nn.Linear(inner, outer), *(_activation(recipe) if decoder else [])]
    return encoder, recipe.layers[-1], decoder


def _convolutions(recipe: Recipe) -> tuple[list[nn.Module], int, list[nn.Module]]:
    """Each layer halves every axis, and its mirror restores the exact length."""
    down, up = (nn.Conv1d, nn.ConvTranspose1d), (nn.Conv2d, nn.ConvTranspose2d)
    convolve, mirror = down if len(recipe.shape) == 1 else up
    shape = tuple(recipe.shape)
    encoder: list[nn.Module] = [nn.Unflatten(1, (1, *shape))]
    decoder: list[nn.Module] = []
    for outer, inner in pairwise((1, *recipe.layers)):
        extra = tuple(1 - length % 2 for length in shape)
        encoder += [convolve(outer, inner, 3, 2, 1), *_activation(recipe)]
        restore = mirror(inner, outer, 3, 2, 1, output_padding=extra)  # type: ignore[arg-type]
        decoder[:0] = [restore, *(_activation(recipe) if decoder else [])]
        shape = tuple((length + 1) // 2 for length in shape)
    innermost = (recipe.layers[-1], *shape)
    decoder = [nn.Unflatten(1, innermost), *decoder, nn.Flatten()]
    return [*encoder, nn.Flatten()], math.prod(innermost), decoder
