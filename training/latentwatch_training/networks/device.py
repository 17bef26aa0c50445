"""Choose the device to train on, and make training on it repeatable."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from latentwatch.errors import LatentwatchError
from latentwatch_training.recipe import Recipe

log = logging.getLogger("latentwatch")


def choose_device(recipe: Recipe) -> Literal["cuda", "cpu"]:
    if recipe.device == "cpu":
        return "cpu"
    cause = _cuda_failure(convolves=bool(recipe.shape))
    if cause is None:
        return "cuda"
    if recipe.device == "cuda":
        raise LatentwatchError(f"CUDA cannot be used: {cause}; use --device cpu")
    if torch.cuda.device_count():
        log.warning("Training on the CPU, because CUDA cannot be used: %s", cause)
    return "cpu"


@contextmanager
def repeatable(recipe: Recipe) -> Iterator[None]:
    """Make torch deterministic for a seed, and restore the caller's random state afterwards."""
    # Reading a GPU's random state starts CUDA, which fails with an old driver.
    gpus = range(torch.cuda.device_count() if recipe.device == "cuda" else 0)
    with (
        torch.random.fork_rng(devices=gpus),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        torch.manual_seed(recipe.seed)
        yield


def _cuda_failure(convolves: bool) -> str | None:
    """Why CUDA cannot train. Only a run shows that a card has no kernels or no free memory."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if not torch.cuda.is_available():
            if caught:  # torch names an old driver only in a warning
                return str(caught[0].message)
            return "torch sees no GPU" if torch.version.cuda else "this torch is a CPU build"
        try:
            ones = torch.ones(1, 8, 8, device="cuda")
            (torch.conv1d(ones, ones) if convolves else ones @ ones).sum().item()
        except Exception as error:  # torch raises several unrelated classes
            return str(error).partition("\n")[0]
    return None
