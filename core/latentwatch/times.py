"""Read times. A spelling that could be misread is never guessed at."""

import reprlib

import polars as pl

from latentwatch.clock import from_unix
from latentwatch.errors import LatentwatchError

YEAR_FIRST = r"^\s*\d{4}[-/]\d\d?[-/]\d\d?"

_ISO_FORMATS = ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y-%m-%d")
_OFFSET = r":\d\d(\.\d+)?\s*(Z|UTC|[+-]\d\d:?(\d\d)?)$"


def read_times(column: pl.Series) -> pl.Series | None:
    """Times as datetimes or numbers; None if any is spelled in another way."""
    if column.dtype.is_temporal() or column.dtype.is_numeric():
        return column
    if column.dtype != pl.String:
        return None
    text = column.str.strip_chars().replace("", None)
    times = _parse(text)
    return times if times.null_count() == text.null_count() < len(text) else None


def read_clock(column: pl.Series, time_zone: str | None = None) -> pl.Series:
    """Datetimes in a zone. Numbers are Unix times, and times with no offset are taken as local."""
    times = read_times(column)
    if times is None:
        text = column.cast(pl.String).str.strip_chars().replace("", None)
        row = (_parse(text).is_null() & text.is_not_null()).arg_max() or 0
        raise LatentwatchError(
            f"{column.name!r} holds {reprlib.repr(text[row])} in data row {row + 1:,}; "
            "write times as ISO 8601 (2026-01-31 08:00:00) or as Unix time"
        )
    if times.dtype.is_numeric():
        micros = pl.Series(from_unix(times.cast(pl.Float64).to_numpy()) * 1e6).round()
        times = micros.cast(pl.Int64, strict=False).cast(pl.Datetime("us", "UTC"))
    times = (
        times.dt.cast_time_unit("us")
        if times.dtype == pl.Datetime
        else times.cast(pl.Datetime("us"))
    )
    if not time_zone:
        return times
    try:
        if getattr(times.dtype, "time_zone", None):
            return times.dt.convert_time_zone(time_zone)
        return times.dt.replace_time_zone(time_zone, ambiguous="earliest", non_existent="null")
    except pl.exceptions.PolarsError:
        raise LatentwatchError(
            f"{time_zone!r} is no time zone; give one such as Europe/Rome"
        ) from None


def _parse(text: pl.Series) -> pl.Series:
    known = text.drop_nulls()
    if not known.head(1).str.contains(YEAR_FIRST).all():
        return text.cast(pl.Float64, strict=False)
    text = text.str.replace(" ", "T", literal=True).str.replace_all("/", "-", literal=True)
    if not text.str.contains(_OFFSET).any():
        return _by_formats(text, "")
    text = text.str.replace(r"\s*UTC$", "Z")
    return _by_formats(text, "%#z").fill_null(_by_formats(text, "").dt.replace_time_zone("UTC"))


def _by_formats(text: pl.Series, offset: str) -> pl.Series:
    def attempt(form: str) -> pl.Series:
        return text.str.to_datetime(form + offset, time_unit="us", strict=False)

    times = attempt(_ISO_FORMATS[0])
    for form in _ISO_FORMATS[1:]:
        if times.null_count() > text.null_count():
            times = times.fill_null(attempt(form))
    return times
