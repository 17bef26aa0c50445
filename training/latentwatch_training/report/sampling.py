"""Collect the data for a scoring report: every row's score, and a sample of the readings."""

from collections import Counter

import numpy as np
import polars as pl

from latentwatch.batch import Floats, Mask
from latentwatch.model.scores import Scores

SAMPLE_VALUES = 2_000_000  # of all rows, and as many again of flagged ones


class Reservoir:
    """A uniform sample of a stream of rows: it keeps those with the smallest random keys."""

    def __init__(self) -> None:
        self._keys, self._random = np.empty(0), np.random.default_rng(0)
        self.rows = np.empty((0, 0))

    def add(self, values: Floats, chosen: Mask) -> None:
        limit = max(1000, SAMPLE_VALUES // values.shape[1])
        keys = np.append(self._keys, self._random.random(int(chosen.sum())))
        rows = np.concatenate([self.rows.reshape(-1, values.shape[1]), values[chosen]])
        kept = np.argsort(keys)[:limit]
        self._keys, self.rows = keys[kept], rows[kept]


class ReportSample:
    def __init__(self) -> None:
        self.all_rows, self.normal, self.flagged = Reservoir(), Reservoir(), Reservoir()
        self.blamed: Counter[int] = Counter()  # how often each sensor is blamed most
        self.columns: dict[str, str] = {}  # column name in `results` -> name in the user's data
        self._results: list[pl.DataFrame] = []

    def add(self, scores: Scores, meta: dict[str, pl.Series]) -> None:
        scored, flags, values = ~np.isnan(scores.score), scores.is_anomaly, scores.batch.values
        self.all_rows.add(values, scored)
        self.normal.add(values, scored & ~flags)
        self.flagged.add(values, flags)
        self.blamed.update(scores.attribution.places[:, 0].tolist())
        kept = {f"meta {key}": column for key, column in meta.items() if key != "id"}
        self.columns = {key: column.name for key, column in kept.items()}
        self._results.append(pl.DataFrame({"score": scores.score, "flag": flags, **kept}))

    def results(self) -> pl.DataFrame:
        """The rows that have a score, each with its number."""
        rows = pl.concat(self._results, how="diagonal_relaxed").with_row_index("row", 1)
        return rows.filter(pl.col("score").is_not_nan())
