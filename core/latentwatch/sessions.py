"""Reduce a log of sessions to four features for each asset and day (Aureli and others, 2021)."""

import logging
import reprlib
from collections.abc import Sequence

import polars as pl

from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.frame import require_columns
from latentwatch.formats.series import as_seconds, as_times, from_seconds, parse_dates
from latentwatch.tables.roles import SESSION_FEATURES
from latentwatch.tables.sources import as_table

log = logging.getLogger("latentwatch")

DAY = 86_400_000_000  # microseconds
MAX_DAYS = 3660  # a longer session is a placeholder for one that has not ended


def daily_features(
    data: object,
    *,
    asset_column: str = "asset",
    start_column: str = "start",
    end_column: str = "end",
    keep: Sequence[str] = (),
    time_zone: str | None = None,
) -> pl.DataFrame:
    """Compute one row per asset and day: `time`, `asset`, the features, and the kept columns.

    Sessions that overlap or touch count as one. A session that crosses midnight is split between
    the days. A kept column takes its value from the day's first session.

    Example:
        days = daily_features("sessions.csv", asset_column="router", time_zone="Europe/Rome")
    """
    table, keep = as_table(data), list(dict.fromkeys(keep))
    require_columns(table, (asset_column, start_column, end_column, *keep))
    if taken := [name for name in keep if name in ("time", "asset", *SESSION_FEATURES)]:
        raise LatentwatchError(f"the output has its own column {listing(taken)}; rename the log's")
    start, end = (_local_times(table[name], time_zone) for name in (start_column, end_column))
    sessions = pl.DataFrame({"asset": table[asset_column], "start": start, "end": end})
    sessions = sessions.with_row_index("row")
    days = _features(_split_at_midnight(_usable(sessions)))
    kept = [table[name].gather(days["row"]) for name in keep]
    return days.drop("row").hstack(kept)


def _local_times(column: pl.Series, time_zone: str | None) -> pl.Series:
    """Datetimes in a zone. Numbers are Unix times, and times with no offset are taken as local."""
    times = as_times(column)
    if times is None:
        text = column.cast(pl.String)
        row = (parse_dates(text, None).is_null() & text.is_not_null()).arg_max() or 0
        raise LatentwatchError(
            f"{column.name!r} holds {reprlib.repr(text[row])} in data row {row + 1:,}; "
            "write times as ISO 8601 (2026-01-31 08:00:00) or as Unix time"
        )
    if times.dtype.is_numeric():
        times = from_seconds(pl.Series(as_seconds(times)))
    zone = getattr(times.dtype, "time_zone", None)
    times = times.cast(pl.Datetime("us", zone))
    if not time_zone:
        return times
    try:
        if zone:
            return times.dt.convert_time_zone(time_zone)
        return times.dt.replace_time_zone(time_zone, ambiguous="earliest", non_existent="null")
    except pl.exceptions.PolarsError:
        raise LatentwatchError(
            f"{time_zone!r} is not a time zone; give one such as Europe/Rome"
        ) from None


def _usable(sessions: pl.DataFrame) -> pl.DataFrame:
    length = (pl.col("end") - pl.col("start")).dt.total_microseconds()
    fault = (
        pl.when(pl.any_horizontal(pl.all().is_null()))
        .then(pl.lit("have no asset, start or end"))
        .when(length < 0)
        .then(pl.lit("end before they start"))
        .when(length > MAX_DAYS * DAY)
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
        # If daylight saving time skips midnight, the day starts an hour later.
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
