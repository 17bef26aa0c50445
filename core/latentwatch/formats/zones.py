"""Read Arrow and Parquet times whose zone polars does not know, such as +05:30.

Both formats store times in UTC and use the zone only for display, so no time changes.
"""

import os
from functools import lru_cache
from typing import Any

import polars as pl

os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")  # or reading one panics


def with_known_zones(table: pl.DataFrame) -> pl.DataFrame:
    """Give the times of unknown zones in UTC."""
    casts = [
        pl.nth(place).cast(known)
        for place, kind in enumerate(table.dtypes)
        if (known := _known(kind)) is not kind and known != kind
    ]
    return table.with_columns(casts) if casts else table


def in_zone(times: pl.Series, zone: str) -> pl.Series:
    """Show datetimes that have an offset in a zone, or in UTC if polars does not know it."""
    return times.dt.convert_time_zone(zone if _is_known(zone) else "UTC")


def _known(kind: Any) -> Any:
    match kind:
        case pl.Datetime(time_zone=str(zone)) if not _is_known(zone):
            return pl.Datetime(kind.time_unit, "UTC")
        case pl.List():
            return pl.List(_known(kind.inner))
        case pl.Array():
            return pl.Array(_known(kind.inner), kind.size)
        case pl.Struct():
            return pl.Struct({field.name: _known(field.dtype) for field in kind.fields})
    return kind


@lru_cache(64)
def _is_known(zone: str) -> bool:
    try:
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(zone)
    except pl.exceptions.PolarsError:
        return False
    return True
