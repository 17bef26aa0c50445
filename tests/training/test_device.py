"""There need be no GPU: torch's view of CUDA is replaced."""

import warnings

import pytest
import torch

from latentwatch import LatentwatchError
from latentwatch.simulator import simulate
from latentwatch_training import train

QUICK = {"bottleneck": [2], "steps": 20, "hidden": [8]}
TOO_OLD = "The NVIDIA driver on your system is too old"

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def old_driver(monkeypatch):
    """The card is counted, but CUDA does not start."""

    def start():
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda.random, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)


def test_the_cpu_trains_with_an_old_driver(old_driver):
    assert train(simulate(200), device="cpu", **QUICK).manifest.bottleneck == 2


def test_asking_for_cuda_names_the_old_driver(old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(TOO_OLD, stacklevel=1))
    with pytest.raises(LatentwatchError, match=r"too old.*--device cpu"):
        train(simulate(200), device="cuda", **QUICK)


def test_auto_trains_on_the_cpu_when_cuda_is_there_but_cannot_run(old_driver, monkeypatch, caplog):
    answers = iter([True])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: next(answers, False))
    assert train(simulate(200), **QUICK).manifest.bottleneck == 2
    assert "Training on the CPU, because CUDA cannot be used" in caplog.text
