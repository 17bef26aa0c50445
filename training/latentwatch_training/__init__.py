"""Train an autoencoder whose bottleneck is chosen by ROC AUC against permuted data."""

import os
from pathlib import Path
from typing import Any

from latentwatch import Model
from latentwatch_training.recipe import Recipe

__all__ = ["Recipe", "train"]


def train(data: object, *, report: str | os.PathLike[str] | None = None, **options: Any) -> Model:
    """Train a model on a pandas or polars frame, an array, or the paths of files.

    The options are the fields of `Recipe`. What was left out, and why, is logged as warnings.
    With `report`, the HTML report is written to that path.

    Example:
        model = train("history.csv", asset_column="pump", report="pumps.html")
        model.save("pumps.onnx")
    """
    from latentwatch_training.pipeline import run_training  # reports on scores need no torch

    run = run_training(data, Recipe(**options))
    if report:
        from latentwatch_training.report.training import write_training_report

        write_training_report(run, Path(report))
    return run.model
