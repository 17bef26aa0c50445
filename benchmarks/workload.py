"""Simulated records of any width, and a model for them."""

import json
from pathlib import Path

import numpy as np
import polars as pl

FLAGGED = 0.01


def plant(rows, sensors=52, assets=None, seed=1):
    """Sensors of five digits that mix a few hidden causes. With `assets`, they take turns."""
    causes = max(1, sensors // 4) if sensors < 100 else 12
    mixing = np.random.default_rng(sensors).normal(size=(causes, sensors)) / causes**0.5
    random = np.random.default_rng(seed)
    exact = np.tanh(random.normal(size=(rows, causes)) @ mixing)
    values = (50 + 10 * random.normal(exact, 0.05)).round(3)
    table = pl.DataFrame(values, schema=[f"sensor_{number:02}" for number in range(sensors)])
    if assets is None:
        return table
    row = pl.int_range(rows)
    return table.with_columns(
        asset=pl.format("unit-{}", row % assets), time=1_767_225_600 + row // assets
    )


def trained(folder: Path, sensors=52, score="reconstruction") -> Path:
    """A rate is an upper bound, so a higher one is asked for, to have about 1% flagged."""
    path = folder / f"plant-{sensors}-{score}.onnx"
    if not path.exists():
        from latentwatch_training import train

        history = plant(20_000, sensors, 10 if score == "auto" else None, seed=0)
        options = {"bottleneck": min(16, sensors // 2), "hidden": (128, 64), "steps": 600}
        train(history, score=score, false_alarm_rate=1.4 * FLAGGED, **options).save(path)
    return path


def as_json(table):
    records = table.to_dicts()
    return json.dumps(records if len(records) > 1 else records[0], separators=(",", ":")).encode()


def as_arrow(table):
    return table.cast({pl.Float64: pl.Float32}).write_ipc_stream(None).getvalue()
