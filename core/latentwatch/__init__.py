"""Score sensor records with a trained model, and talk to a running service."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# ONNX Runtime reads this once, as it is imported, and otherwise reports usage to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from latentwatch.errors import LatentwatchError

if TYPE_CHECKING:
    from latentwatch.client.client import Client
    from latentwatch.model.model import Model
    from latentwatch.model.scores import Scores
    from latentwatch.state import History

__all__ = ["Client", "History", "LatentwatchError", "Model", "Scores"]

_MODULES = {"Client": "client.client", "History": "state"}
_MODULES |= {"Model": "model.model", "Scores": "model.scores"}


def __getattr__(name: str) -> object:
    # Imported on first use: a sender never loads ONNX Runtime, and `--help` loads nothing.
    if name not in _MODULES:
        raise AttributeError(f"module 'latentwatch' has no attribute {name!r}")
    return getattr(import_module(f"latentwatch.{_MODULES[name]}"), name)
