"""Turn a long table (time, tag, value) into a wide one on a regular grid."""

import re
import statistics

import polars as pl

from latentwatch.errors import LatentwatchError
from latentwatch.formats.series import as_numbers, as_times
from latentwatch.limits import check_table_size
from latentwatch.tables.notices import Notices
from latentwatch.tables.time_column import time_column

MAX_TAGS = 5000
HOLD_INTERVALS = 3  # a reading is forward-filled for this many of its tag's median intervals
DENSE = 0.8  # with this share of the cells filled, no resampling is needed

_TAG = re.compile(
    r"(?i)_?(tag|pid|sensor|signal|variable|metric|parameter|channel|point|item|field|name)"
    r"[_ ]?(name|id)?"
)
_METADATA = re.compile(r"(?i)quality|status|flag|id$|index|^column_")
_VALUE = re.compile(r"(?i)_?(value|val|reading|measurement)")


def long_columns(table: pl.DataFrame, known: list[str]) -> tuple[str, str] | None:
    """The tag and value columns of a long table. None if other columns hold readings too."""
    tag, value = (next(filter(name.fullmatch, table.columns), None) for name in (_TAG, _VALUE))
    if not (tag and value):
        return None
    known = [*known, tag, value, time_column(table) or table.columns[0]]
    others = (x for x in table.head(200) if x.name not in known and not _METADATA.search(x.name))
    has_readings = any(as_numbers(column)[0].is_finite().any() for column in others)
    return None if has_readings else (tag, value)


def pivot(
    table: pl.DataFrame,
    tag: str,
    value: str,
    time: str,
    keys: list[str],
    notices: Notices,
    is_body: bool,
) -> pl.DataFrame:
    """Pivot to one column per tag. `keys` are the other index columns, such as the asset."""
    times = as_times(table[time])
    if times is None:
        raise LatentwatchError(f"it is a long table, but the times in {time!r} cannot be read")
    values, is_text = as_numbers(table[value])
    notices.add_cells(value, table[value].filter(is_text))
    rows = table.select(
        *keys, _at=times.to_physical(), _tag=pl.col(tag).cast(pl.String), _value=values
    )
    rows = rows.filter(pl.col("_value").is_not_nan()).drop_nulls(["_at", "_tag"])
    rows = rows.sort("_at", maintain_order=True)
    notices.add("rows with no time, tag or value", len(table) - len(rows))
    tags = rows["_tag"].unique(maintain_order=True)
    if not 0 < len(tags) <= MAX_TAGS:
        raise LatentwatchError(
            f"it is a long table of {len(tags):,} tags; give from 1 to {MAX_TAGS:,}"
        )

    at, step = pl.col("_at"), 0.0
    interval = pl.col("_interval")
    intervals = rows.select("_tag", _interval=at.diff().over(*keys, "_tag")).filter(interval > 0)
    usual = dict(intervals.group_by("_tag").agg(interval.median()).iter_rows())
    if usual and len(rows) < DENSE * len(tags) * rows.select(*keys, at).n_unique():
        step = float(f"{statistics.median(usual.values()):.2g}")
        rows = rows.with_columns(((at / step).round() * step).cast(rows.schema["_at"]))
    cells = rows.unique([*keys, "_at", "_tag"], keep="last", maintain_order=True)
    notices.add("readings that a later one at the same grid time replaces", len(rows) - len(cells))
    if is_body:
        check_table_size(cells.select(*keys, at).n_unique(), len(tags))
    wide = cells.pivot("_tag", index=["_at", *keys], values="_value")

    def forward_filled(name: str) -> pl.Expr:
        last = pl.col(name).forward_fill()
        since = at - pl.when(pl.col(name).is_not_null()).then(at).forward_fill()
        kept = pl.when(since <= HOLD_INTERVALS * max(usual.get(name, 0), step)).then(last)
        return kept.over(keys) if keys else kept

    wide = wide.with_columns(map(forward_filled, tags)) if step else wide
    notices.decisions.append(
        f"Turned {len(table):,} rows of {tag!r} and {value!r} "
        f"into {len(wide):,} rows of {len(tags)} sensors."
    )
    return wide.with_columns(at.cast(times.dtype)).rename({"_at": time})
