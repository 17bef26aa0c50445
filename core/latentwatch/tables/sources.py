"""Turn what users hold (a frame, an array, a path) into a table."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentwatch.batch import Floats
from latentwatch.columns import UNKNOWN, Columns
from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.zones import with_known_zones
from latentwatch.tables.order import Piece, runs_newest_first
from latentwatch.tables.reader import Reader
from latentwatch.tables.series_times import SeriesTimes


def as_table(data: object, columns: Columns = UNKNOWN) -> pl.DataFrame:
    """An array's columns are taken to be the sensors of `columns`, in order."""
    if paths := paths_in(data):
        return Reader(columns).read(paths)
    table = with_known_zones(_as_frame(data, columns.sensors))
    if set(columns.sensors) <= set(table.columns):
        return table
    return Reader(columns).read_frame(table)  # it may be long, or spell its names another way


def _as_frame(data: object, sensors: Sequence[str]) -> pl.DataFrame:
    if isinstance(data, pl.DataFrame):
        return data
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if isinstance(data, np.ndarray):
        values = as_matrix(data, sensors)
        names = sensors or [f"sensor_{place}" for place in range(values.shape[1])]
        return pl.DataFrame(values, schema=list(names), orient="row")
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return _from_pandas(data)
    raise LatentwatchError(
        f"cannot read a {type(data).__name__}; give a pandas or polars frame, an array or a path"
    )


def paths_in(data: object) -> list[Path]:
    """Empty, unless the data is a path or a list of them."""
    items: list[Any] = data if isinstance(data, list) else [data]
    return list(map(Path, items)) if all(isinstance(x, str | os.PathLike) for x in items) else []


def pieces(data: object, columns: Columns) -> Iterator[Piece]:
    """Like `as_table`, but oldest first, and files are never held whole.

    An iterator may give tables, each of which is ordered on its own, or a `Reader`'s pieces.
    """
    if paths := paths_in(data):
        yield from (reader := Reader(columns)).pieces(paths)
        reader.notices.log()
        return
    start = 0
    for part in data if isinstance(data, Iterator) else [data]:
        if isinstance(part, Piece):
            yield part
        else:
            table = as_table(part, columns)
            piece = Piece(table, range(start, start := start + len(table)))
            yield piece.reversed() if runs_newest_first(table, SeriesTimes(columns)) else piece


def as_matrix(array: Any, sensors: Sequence[str] | None) -> Floats:
    """One row a record. Images and spectra are flattened."""
    try:
        values: Floats = np.atleast_2d(np.asarray(array, np.float64))
    except (TypeError, ValueError) as error:
        raise LatentwatchError(f"the array must hold numbers only: {error}") from None
    values = values.reshape(len(values), int(np.prod(values.shape[1:])))
    if sensors and values.shape[1] != len(sensors):
        raise LatentwatchError(
            f"the array has {values.shape[1]} columns; the model needs {len(sensors)}, "
            f"in this order: {listing(sensors)}"
        )
    return values


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Column by column, since `polars.from_pandas` needs pyarrow and stops at mixed types."""
    if frame.index.dtype.kind == "M" and frame.index.name is None and "time" not in frame:
        frame = frame.rename_axis("time")
    if all(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        twice = [str(name) for name in frame.columns[frame.columns.duplicated()]]
        raise LatentwatchError(f"the frame has two columns named {listing(twice)}; rename one")
    # The plain floats are taken at once, since each access to a column costs 0.1 ms.
    floats = frame.loc[:, [kind == np.dtype(float) for kind in frame.dtypes]]
    arrays = dict(zip(floats.columns, floats.to_numpy().T, strict=True))
    return pl.DataFrame(
        [
            pl.Series(str(name), arrays[name], nan_to_null=True)
            if name in arrays
            else _from_pandas_column(str(name), frame[name])
            for name in frame.columns
        ]
    )


def _from_pandas_column(name: str, column: Any) -> pl.Series:
    if column.dtype.kind == "M":
        times = pl.Series(name, column.to_numpy("datetime64[us]"))
        return times.dt.replace_time_zone("UTC") if column.dt.tz else times
    if column.dtype.kind in "fiub":
        values = column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
        return pl.Series(name, values, nan_to_null=True)
    return pl.Series(
        name, column.astype("string").to_numpy(object, na_value=None).tolist(), pl.String
    )
