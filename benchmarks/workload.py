"""Simulated records of any width, and a model for them."""

import json
from pathlib import Path

import numpy as np
import polars as pl

from latentwatch import Model

FLAGGED = 0.01


def plant(rows, sensors=52, seed=0):
    """Sensors of five digits that mix a few hidden causes, with noise."""
    causes = max(1, sensors // 4)
    mixing = np.random.default_rng(sensors).normal(size=(causes, sensors)) / causes**0.5
    random = np.random.default_rng(seed)
    exact = np.tanh(random.normal(size=(rows, causes)) @ mixing)
    values = (50 + 10 * random.normal(exact, 0.05)).round(3)
    return pl.DataFrame(values, schema=[f"sensor_{number:02}" for number in range(sensors)])


def trained(folder: Path, sensors=52) -> Path:
    from latentwatch_training import train

    path = folder / f"plant-{sensors}.onnx"
    if not path.exists():
        train(
            plant(20_000, sensors),
            bottleneck=min(16, sensors // 2),
            hidden=(128, 64),
            score="reconstruction",
            false_alarm_rate=FLAGGED,
        ).save(path)
    return path


def as_json(table):
    records = table.to_dicts()
    return json.dumps(records if len(records) > 1 else records[0], separators=(",", ":")).encode()


def expected_scores(path, table):
    return Model.load(path, "cpu").score(table).score
