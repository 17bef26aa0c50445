"""Find the assets, or the values of a tag, that hold more than their share of the anomalies."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

LEAST_LIFT = 2.0  # times the rate of all the others
CHANCE = 0.01  # that any one group in a column is singled out by luck, if rows are independent


@dataclass(frozen=True)
class Group:
    name: str
    rows: int
    flagged: int
    share_of_rows: float
    share_of_flags: float
    stands_out: bool


def rank_groups(column: pl.Series, flags: NDArray[np.bool_]) -> list[Group]:
    """The groups that have a flagged row, the most surprising first."""
    table = pl.DataFrame({"name": column.cast(pl.String).fill_null("(blank)"), "flag": flags})
    counts = table.group_by("name").agg(rows=pl.len(), flagged=pl.sum("flag")).sort("name")
    groups, total = len(counts), int(flags.sum())
    counts = counts.filter(pl.col("flagged") > 0)
    rows, flagged = (counts[name].to_numpy().astype(float) for name in ("rows", "flagged"))

    # Chernoff's bound on the chance that so many of all the flags fall to a group of this size.
    expected, got = rows / len(flags), flagged / max(total, 1)
    surprise = total * (_information(got, expected) + _information(1 - got, 1 - expected))
    surprise = np.where(got > expected, surprise, -surprise)
    others = (total - flagged) / np.maximum(len(flags) - rows, 1)
    stands_out = (surprise > np.log(groups / CHANCE)) & (flagged / rows >= LEAST_LIFT * others)
    order = np.lexsort((-surprise, ~stands_out))
    columns = (
        counts["name"].to_numpy(),
        rows.astype(int),
        flagged.astype(int),
        expected,
        got,
        stands_out,
    )
    return list(map(Group, *(values[order].tolist() for values in columns)))


def _information(p: NDArray[np.float64], q: NDArray[np.float64]) -> NDArray[np.float64]:
    terms: NDArray[np.float64] = p * np.log(np.maximum(p, 1e-300) / np.maximum(q, 1e-300))
    return terms
