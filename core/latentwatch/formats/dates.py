"""Read times as people write them. Day and month are never guessed at without evidence."""

import re
import reprlib
from dataclasses import dataclass

import polars as pl

from latentwatch.batch import Floats
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import from_unix
from latentwatch.model.manifest import DateOrder

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = rf"(?:[a-z]+,? )??(\d{{1,4}}|{_MONTH})[-/. ]+(\d\d?|{_MONTH})[-/., ]+(\d{{1,4}})"
_CLOCK = r"(\d\d?)[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))? ?([ap]m)? ?(z|utc|gmt|[+-]\d\d:?(?:\d\d)?)?"
_PARTS = ("a", "b", "c", "hour", "minute", "second", "half", "offset")
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d(\.\d+)?")
CLEAR_LEAD = 3  # one order of day and month must make time run this much more steadily

MOMENT = rf"(?i)^{_DATE}(?:[t,_ ]+{_CLOCK})?$"
CLOCK = r"(?i)^\d\d?(:\d\d(:\d\d([.,]\d+)?)?|\.\d\d\.\d\d)( ?[ap]m)?$"


@dataclass(frozen=True)
class Spelling:
    order: DateOrder | None  # None: the dates fit several
    inferred: bool = False  # from how steadily time runs, since the dates alone fit several


def read_times(column: pl.Series, usual: DateOrder | None = None) -> pl.Series | None:
    """Times as datetimes or numbers; None if any cannot be read for certain.

    Dates that could be read two ways are taken in the `usual` order.
    """
    if column.dtype.is_temporal() or column.dtype.is_numeric():
        return column
    if column.dtype != pl.String:
        return None
    text = column.str.strip_chars().replace("", None)
    times = text.cast(pl.Float64, strict=False)
    if times.null_count() > text.null_count():
        if (order := spelling_of(text).order or usual) is None:
            return None
        times = parse(text, order)
    return times if times.null_count() == text.null_count() < len(text) else None


def read_clock(column: pl.Series, time_zone: str | None = None) -> pl.Series:
    """Datetimes in a zone. Numbers are Unix times, and times with no offset are taken as local."""
    times = read_times(column)
    if times is None:
        text = column.cast(pl.String)
        row = (parse(text, "ymd").is_null() & text.is_not_null()).arg_max() or 0
        raise LatentwatchError(
            f"{column.name!r} holds {reprlib.repr(text[row])} in data row {row + 1:,}; "
            "write times as ISO 8601 (2026-01-31 08:00:00) or as Unix time"
        )
    if times.dtype.is_numeric():
        micros = pl.Series(from_unix(times.cast(pl.Float64).to_numpy()) * 1e6).round()
        times = micros.cast(pl.Int64, strict=False).cast(pl.Datetime("us", "UTC"))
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
            f"{time_zone!r} is no time zone; give one such as Europe/Rome"
        ) from None


def starts_with_year(text: pl.Series) -> bool:
    return text.head(100).str.contains(r"^\s*\d{4}\D").all()


def spelling_of(text: pl.Series) -> Spelling:
    text = text.drop_nulls().str.strip_chars()
    if starts_with_year(text):
        return Spelling("ymd")
    parts = _split(text).drop_nulls("a")
    days = parts.select("a", "b", "c").filter(pl.struct(pl.all()).is_first_distinct())
    orders: list[DateOrder] = ["dmy", "mdy", "ymd"]
    if (days["c"].str.len_chars() == 4).any() or days["b"].str.contains("[a-z]").any():
        orders = ["dmy"] if text.str.contains(r"^\d+\.\d+\.").all() else ["dmy", "mdy"]
    dates = {order: days.select(_date(order)).to_series() for order in orders}
    fewest = min(column.null_count() for column in dates.values())
    fitting = {order: x for order, x in dates.items() if x.null_count() == fewest}
    first, *others = fitting
    if all(fitting[other].equals(fitting[first]) for other in others):
        return Spelling(first)
    # With one row a day, the days of a month cannot be told from the months of a year.
    travelled = sorted((x.to_physical().diff().abs().sum(), order) for order, x in fitting.items())
    if len(parts) >= 2 * len(days) and 0 < CLEAR_LEAD * travelled[0][0] <= travelled[1][0]:
        return Spelling(travelled[0][1], inferred=True)
    return Spelling(None)


def parse(text: pl.Series, order: DateOrder) -> pl.Series:
    """Null where a cell is no time. If any has an offset, all are given in UTC."""
    if order == "ymd" and (iso := _ISO.fullmatch(str(text.first(ignore_nulls=True)))):
        form = f"%Y-%m-%d{iso[1]}%H:%M:%S{'%.f' * bool(iso[2])}"
        quick = text.str.to_datetime(form, time_unit="us", strict=False, cache=False)
        if quick.null_count() == text.null_count():
            return quick
    parts = _split(text.str.strip_chars())
    hour, half, offset = pl.col("hour").cast(pl.Int64), pl.col("half"), pl.col("offset")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    digits = (
        offset.str.extract(r"^[+-](.*)").str.replace(":", "").str.pad_end(4, "0").cast(pl.Int64)
    )
    ahead = (digits // 100 * 60 + digits % 100) * (1 - 2 * offset.str.starts_with("-"))
    minutes = (hour * 60 + pl.col("minute").cast(pl.Int64)).fill_null(0) - ahead.fill_null(0)
    micros = minutes * 60_000_000 + (second * 1e6).round().cast(pl.Int64)
    moment = _date(order).cast(pl.Datetime("us")) + pl.duration(microseconds=micros)
    times = parts.select(moment.alias(text.name)).to_series()
    return times.dt.replace_time_zone("UTC") if parts["offset"].is_not_null().any() else times


def seconds_of_dates(dates: list[str], order: DateOrder) -> Floats:
    """Since 1970; NaN where a cell is no date."""
    seconds: Floats = parse(pl.Series(dates), order).dt.epoch("us").to_numpy() / 1e6
    return seconds


def _split(text: pl.Series) -> pl.DataFrame:
    groups = text.str.to_lowercase().str.extract_groups(MOMENT)
    return groups.struct.rename_fields(_PARTS).struct.unnest()


def _date(order: DateOrder) -> pl.Expr:
    part = dict(zip(order, map(pl.col, "abc"), strict=True))
    named = {name: str(number) for number, name in enumerate(_MONTHS, 1)}
    month, year = part["m"].str.head(3).replace(named), part["y"]
    century = pl.when(year.str.len_chars() > 2).then(pl.lit("")).when(year.str.zfill(2) < "69")
    year = century.then(pl.lit("20")).otherwise(pl.lit("19")) + year.str.zfill(2)
    return pl.concat_str(year, month, part["d"], separator="-").str.to_date(
        "%Y-%m-%d", strict=False
    )
