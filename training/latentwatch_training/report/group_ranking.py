"""Find the assets, or the values of a tag, that hold more than their share of the anomalies."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentwatch.batch import Floats, Mask

MIN_LIFT = 2.0  # times the rate of all the others
SIGNIFICANCE = 0.01  # family-wise error rate for a column, if rows are independent


@dataclass(frozen=True)
class Group:
    name: str
    rows: int
    flagged: int
    share_of_rows: float
    share_of_flags: float
    is_overrepresented: bool


def rank_groups(column: pl.Series, flags: Mask) -> list[Group]:
    """The groups that have a flagged row, the most significant first."""
    table = pl.DataFrame({"name": column.cast(pl.String).fill_null("(blank)"), "flag": flags})
    counts = table.group_by("name").agg(rows=pl.len(), flagged=pl.sum("flag")).sort("name")
    groups, total = len(counts), int(flags.sum())
    counts = counts.filter(pl.col("flagged") > 0)
    rows, flagged = (counts[name].to_numpy().astype(float) for name in ("rows", "flagged"))

    # Chernoff's bound on the chance that so many of all the flags fall to a group of this size.
    expected, observed = rows / len(flags), flagged / max(total, 1)
    evidence = total * (
        _relative_entropy(observed, expected) + _relative_entropy(1 - observed, 1 - expected)
    )
    evidence = np.where(observed > expected, evidence, -evidence)
    others = (total - flagged) / np.maximum(len(flags) - rows, 1)
    is_overrepresented = (evidence > np.log(groups / SIGNIFICANCE)) & (
        flagged / rows >= MIN_LIFT * others
    )
    order = np.lexsort((-evidence, ~is_overrepresented))
    names = counts["name"].to_numpy()
    columns = names, rows.astype(int), flagged.astype(int), expected, observed, is_overrepresented
    return list(map(Group, *(values[order].tolist() for values in columns)))


def _relative_entropy(p: Floats, q: Floats) -> Floats:
    terms: Floats = p * np.log(np.maximum(p, 1e-300) / np.maximum(q, 1e-300))
    return terms
