"""Apply the rules for numbers and times to a polars column.

Polars reads the plain cells. Each distinct cell that it cannot read goes through the same function
as a JSON value.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from latentwatch.batch import Floats, Scalar
from latentwatch.columns import DateOrder
from latentwatch.formats import timestamps
from latentwatch.formats.local_time import Times, from_wall_clock
from latentwatch.formats.numbers import parse_number, proven_mark

CLEAR_LEAD = 3  # one order of day and month must make time run this much more steadily

_PER_SECOND = {"days": 1 / 86_400, "ms": 1e3, "us": 1e6, "ns": 1e9}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d(\.\d+)?")


def as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    return column.cast(pl.String)


def as_scalars(column: pl.Series) -> list[Scalar]:
    """The cells as JSON would hold them."""
    if column.dtype in (pl.Datetime, pl.Date):  # polars panics when it formats the year 300,000
        per_second = _PER_SECOND[getattr(column.dtype, "time_unit", "days")]
        is_absurd = (
            column.to_physical().cast(pl.Float64).abs()
            > 10 * timestamps.LAST_UNIX_TIME * per_second
        )
        column = column.set(is_absurd, None) if is_absurd.any() else column
    if column.dtype == pl.Datetime:
        has_zone = getattr(column.dtype, "time_zone", None)
        return column.dt.to_string("%FT%T%.f%:z" if has_zone else "%FT%T%.f").to_list()
    kind = column.dtype
    is_json = kind.is_integer() or kind.is_float() or kind.is_nested() or kind == pl.Boolean
    return (column if is_json else as_text(column)).to_list()


def as_numbers(column: pl.Series, decimal_mark: str | None = None) -> tuple[pl.Series, pl.Series]:
    """A column as floats, and which of its cells hold text. Those and blank cells are NaN."""
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        is_text = pl.repeat(False, len(column), eager=True)
        return column.cast(pl.Float64).fill_null(np.nan), is_text
    text = plain = as_text(column).str.strip_chars().replace("", None)
    if decimal_mark == ",":  # a point may then separate thousands, which polars cannot read
        plain = text.str.replace_many([",", "."], [".", ","])
    values = plain.cast(pl.Float64, strict=False)
    if values.null_count() > text.null_count():
        cells = text.filter(values.is_null()).drop_nulls().unique().to_list()
        if decimal_mark is None and any(proven_mark(x) == "," for x in cells if "," in x):
            decimal_mark = ","
        numbers = pl.Series([parse_number(cell, decimal_mark) for cell in cells], dtype=pl.Float64)
        values = values.fill_null(text.replace_strict(cells, numbers, default=None))
    return values.fill_null(np.nan), values.is_null() & text.is_not_null()


def read_times(column: pl.Series, usual: DateOrder | None, zone: str | None) -> Times:
    """Like `as_seconds`, but local times follow the zone."""
    if not zone:
        return Times(as_seconds(column, usual))
    times = as_times(column, usual, keep_local=True)
    if times is not None and times.dtype != pl.String:
        return from_wall_clock(as_seconds(times), has_local_times(times), zone)
    text = as_text(column)
    return timestamps.to_times(text.to_list(), infer_order(text).order or usual, zone)


def has_local_times(column: pl.Series) -> bool:
    """Whether any cell is a date with no offset."""
    if column.dtype.is_temporal() or column.dtype.is_numeric():
        return column.dtype in (pl.Date, pl.Datetime) and not getattr(column.dtype, "time_zone", 0)
    text = as_text(column)
    cells = text.filter(text.cast(pl.Float64, strict=False).is_null())
    return any(timestamps.to_wall_clock(x.to_list(), None)[1].any() for x in (cells[:1], cells))


def as_seconds(column: pl.Series, usual: DateOrder | None = None) -> Floats:
    """A column of times as seconds. `usual` settles dates that the column leaves ambiguous."""
    times = as_times(column, usual)
    if times is None or not (times.dtype.is_numeric() or times.dtype in (pl.Date, pl.Datetime)):
        text = as_text(column)
        return timestamps.to_seconds(text.to_list(), infer_order(text).order or usual)
    if times.dtype.is_numeric():
        return timestamps.from_unix(times.cast(pl.Float64).to_numpy())
    seconds: Floats = times.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6
    return np.where(np.abs(seconds) < timestamps.LAST_UNIX_TIME, seconds, np.nan)


def as_times(
    column: pl.Series, usual: DateOrder | None = None, keep_local: bool = False
) -> pl.Series | None:
    """A column of times as datetimes or numbers. None unless every cell can be read for certain."""
    if column.dtype.is_temporal() or column.dtype.is_numeric():
        return column
    if column.dtype != pl.String:
        return None
    text = column.str.strip_chars().replace("", None)
    times = text.cast(pl.Float64, strict=False)
    if times.null_count() > text.null_count():
        times = parse_dates(text, infer_order(text).order or usual, keep_local)
    return times if times.null_count() == text.null_count() < len(text) else None


def parse_dates(text: pl.Series, order: DateOrder | None, keep_local: bool = False) -> pl.Series:
    """Datetimes, with null where a cell is no date. Unless all are local, they are given in UTC.

    With `keep_local`, a mix of local times and others is given as ISO 8601 text.
    """
    if iso := _ISO.fullmatch(str(text.first(ignore_nulls=True))):
        form = f"%Y-%m-%d{iso[1]}%H:%M:%S{'%.f' * bool(iso[2])}"
        times = text.str.to_datetime(form, time_unit="us", strict=False, cache=False)
        if times.null_count() == text.null_count():
            return times
    wall, is_local = timestamps.to_wall_clock(text.to_list(), order)
    seconds = pl.Series(text.name, wall)
    counts_cycles = text.cast(pl.Float64, strict=False) < timestamps.FIRST_UNIX_TIME
    times = from_seconds(seconds.set(counts_cycles.fill_null(False), None))
    if times.filter(~is_local).is_null().all():
        return times.dt.replace_time_zone(None)
    if keep_local and is_local.any():
        plain = times.dt.to_string("%FT%T%.f")
        return plain.zip_with(pl.Series(is_local), plain + "Z")
    return times


def from_seconds(seconds: pl.Series) -> pl.Series:
    return (seconds * 1e6).round().cast(pl.Int64, strict=False).cast(pl.Datetime("us", "UTC"))


@dataclass(frozen=True)
class InferredOrder:
    order: DateOrder | None  # None: the dates fit several
    by_steadiness: bool = False  # the dates fit several, but time runs steadily in only this one


def infer_order(text: pl.Series) -> InferredOrder:
    """The order of day, month and year that a column of dates shows."""
    if starts_with_year(text):
        return InferredOrder("ymd")
    dates = text.str.strip_chars().str.extract(timestamps.DATE).drop_nulls()
    meanings = list(map(timestamps.possible_days, dates.unique(maintain_order=True)))
    orders: list[DateOrder] = ["dmy", "mdy", "ymd"]
    days = {order: [own[order] for own in meanings if order in own] for order in orders}
    fitting = [order for order in orders if len(days[order]) == max(map(len, days.values()))]
    if all(days[order] == days[fitting[0]] for order in fitting):
        return InferredOrder(fitting[0])
    (least, order), (next_least, _), *_ = sorted(
        (sum(abs(b - a) for a, b in pairwise(days[order])), order) for order in fitting
    )
    # With one row a day, the days of a month cannot be told from the months of a year.
    if len(dates) >= 2 * len(meanings) and 0 < CLEAR_LEAD * least <= next_least:
        return InferredOrder(order, by_steadiness=True)
    return InferredOrder(None)


def starts_with_year(text: pl.Series) -> bool:
    return text.drop_nulls().head(100).str.contains(r"^\s*\d{4}\D").all()
