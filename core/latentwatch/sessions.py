"""Reduce a log of sessions to four features for each asset and day (Aureli and others, 2021)."""

import logging
from collections.abc import Sequence

import polars as pl

from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.dates import read_clock
from latentwatch.tables.frames import as_table, require_columns

log = logging.getLogger("latentwatch")

DAY = 86_400_000_000  # microseconds
LONGEST_DAYS = 3660  # a longer session is a placeholder for one that has not ended
FEATURES = ("total_seconds", "offline_seconds", "sessions", "gap_variation")


def daily_features(
    data: object,
    *,
    asset_column: str = "asset",
    start_column: str = "start",
    end_column: str = "end",
    keep: Sequence[str] = (),
    time_zone: str | None = None,
) -> pl.DataFrame:
    """One row for each asset and day: `time`, `asset`, the features, and the columns to keep.

    Sessions that overlap or touch count as one. One that crosses midnight counts in each day, for
    its part. A kept column has the value that the day's first session has.
    """
    table, keep = as_table(data), list(dict.fromkeys(keep))
    require_columns(table, (asset_column, start_column, end_column, *keep))
    if taken := [name for name in keep if name in ("time", "asset", *FEATURES)]:
        raise LatentwatchError(f"the output has its own column {listing(taken)}; rename the log's")
    sessions = pl.DataFrame(
        {
            "asset": table[asset_column],
            "start": read_clock(table[start_column], time_zone),
            "end": read_clock(table[end_column], time_zone),
        }
    ).with_row_index("row")
    days = _features(_split_at_midnight(_usable(sessions)))
    kept = [table[name].gather(days["row"]) for name in keep]
    return days.drop("row").hstack(kept)


def _usable(sessions: pl.DataFrame) -> pl.DataFrame:
    length = (pl.col("end") - pl.col("start")).dt.total_microseconds()
    fault = (
        pl.when(pl.any_horizontal(pl.all().is_null()))
        .then(pl.lit("have no asset, start or end"))
        .when(length < 0)
        .then(pl.lit("end before they start"))
        .when(length > LONGEST_DAYS * DAY)
        .then(pl.lit("last over ten years"))
    )
    sessions = sessions.with_columns(fault=fault)
    faults = sessions.drop_nulls("fault").group_by("fault").agg(pl.len(), pl.min("row")).sort("row")
    for why, count, row in faults.iter_rows():
        log.warning(f"Left out {count:,} sessions that {why}. The first is data row {row + 1:,}.")
    usable = sessions.filter(pl.col("fault").is_null()).drop("fault")
    if usable.is_empty():
        raise LatentwatchError("the log holds no usable session; check its start and end columns")
    return usable


def _split_at_midnight(sessions: pl.DataFrame) -> pl.DataFrame:
    start, end, day = pl.col("start"), pl.col("end"), pl.col("time")
    zone = getattr(sessions["start"].dtype, "time_zone", None)
    last_instant = pl.max_horizontal(start, end - pl.duration(microseconds=1))

    def midnight(date: pl.Expr) -> pl.Expr:
        # Where the clocks jump at midnight, the day starts when they land.
        local = date.cast(pl.Datetime("us"))
        either = (
            moment.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
            for moment in (local, local + pl.duration(hours=1))
        )
        return pl.coalesce(either) if zone else local

    return (
        sessions.with_columns(time=pl.date_ranges(start.dt.date(), last_instant.dt.date()))
        .explode("time")
        .with_columns(
            start=pl.max_horizontal(start, midnight(day)).dt.epoch("us"),
            end=pl.min_horizontal(end, midnight(day + pl.duration(days=1))).dt.epoch("us"),
        )
    )


def _features(parts: pl.DataFrame) -> pl.DataFrame:
    start, end, gap = pl.col("start"), pl.col("end"), pl.col("gap")
    since_last = start - end.cum_max().shift().over("asset", "time")
    return (
        parts.sort("start", "row")
        .with_columns(gap=pl.when(since_last > 0).then(since_last / 1e6))
        .group_by("time", "asset")
        .agg(
            total_seconds=(end.max() - start.min()) / 1e6,
            offline_seconds=gap.sum(),
            sessions=gap.count() + 1,
            gap_variation=(gap.std() / gap.mean()).fill_null(0).fill_nan(0),  # needs two gaps
            row=pl.first("row"),
        )
        .sort("time", "asset")
    )
