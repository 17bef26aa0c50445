"""Turn what users hold (a frame, an array, a path) into a table, and a table into a batch."""

import os
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentwatch.batch import MAX_NAME_LENGTH, Batch, Floats, Scalar, validated
from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.dates import read_times
from latentwatch.formats.numbers import as_text, numbers
from latentwatch.formats.timestamps import from_unix, to_seconds
from latentwatch.model.manifest import UNKNOWN, Columns, DateOrder
from latentwatch.tables.reader import Reader


def as_table(data: object, columns: Columns = UNKNOWN) -> pl.DataFrame:
    """An array's columns are taken to be the sensors of `columns`, in order."""
    if paths := paths_in(data):
        return Reader(columns).read(paths)
    table = _as_frame(data, columns.sensors)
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


def pieces(data: object, columns: Columns) -> Iterator[pl.DataFrame]:
    """Like `as_table`, but files are never held whole. An iterator of tables passes through."""
    if isinstance(data, Iterator):
        yield from (as_table(piece, columns) for piece in data)
    elif paths := paths_in(data):
        yield from (reader := Reader(columns)).pieces(paths)
        reader.notices.log()
    else:
        yield as_table(data, columns)


def as_matrix(array: Any, sensors: Sequence[str] | None) -> Floats:
    """One row a record. The further axes of images and spectra are laid flat."""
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


def require_columns(table: pl.DataFrame, names: Iterable[str]) -> None:
    present = set(table.columns)
    if absent := [name for name in names if name not in present]:
        raise LatentwatchError(
            f"the data has no column {listing(absent)}; "
            f"its columns are {listing(table.columns, 15)}"
        )


def readings(table: pl.DataFrame, sensors: Sequence[str]) -> Floats:
    """The sensors of a table as a matrix. A cell that holds no number is NaN."""
    require_columns(table, sensors)
    part = table[list(sensors)]
    kinds = set(part.dtypes)
    if not all(kind.is_numeric() for kind in kinds):
        part = pl.DataFrame([x if x.dtype.is_numeric() else numbers(x)[0] for x in part])
    if not kinds <= {pl.Float32(), pl.Float64()}:
        part = part.cast(pl.Float64)
    return part.to_numpy(order="c").astype(float, copy=False)


def meta_columns(table: pl.DataFrame, columns: Columns) -> dict[str, pl.Series]:
    """The asset, time, id and tag columns that the table has."""
    present = set(table.columns)
    found = {key: [n for n in names if n in present] for key, names in columns.meta.items()}
    meta = {key: table[names[0]] for key, names in found.items() if names}
    date, clock = columns.time_column, columns.clock_column
    if date in present and clock in present and table[date].dtype != pl.Datetime:
        meta["time"] = as_text(table[date]) + " " + as_text(table[clock])
    return meta


def meta_scalars(
    table: pl.DataFrame, columns: Columns, keys: Container[str]
) -> dict[str, list[Scalar]]:
    """Some of the meta columns, as JSON would hold them."""
    return {key: scalars(x) for key, x in meta_columns(table, columns).items() if key in keys}


def to_batch(table: pl.DataFrame, columns: Columns, keys: Container[str]) -> Batch:
    return validated(readings(table, columns.sensors), meta_scalars(table, columns, keys), columns)


def to_padded_batch(table: pl.DataFrame, columns: Columns) -> Batch:
    """As if each row were a JSON record: what the table lacks is missing, and no error."""
    present = set(table.columns)
    if absent := [name for name in columns.sensors if name not in present]:
        if len(absent) == len(columns.sensors):
            require_columns(table, absent)
        table = table.with_columns(pl.lit(None).alias(name) for name in absent)
    batch = to_batch(table, columns, columns.meta)
    meta = {key: batch.meta.get(key) or [None] * len(batch) for key in columns.meta}
    return Batch(batch.values, meta, batch.rejected)


def seconds(table: pl.DataFrame, columns: Columns) -> Floats:
    """Each row's time, as the service would read it from the row."""
    times = meta_columns(table, columns).get("time")
    return np.full(len(table), np.nan) if times is None else seconds_in(times, columns.date_order)


def seconds_in(times: pl.Series, usual: DateOrder | None = None) -> Floats:
    known = read_times(times, usual)
    if known is None or not (known.dtype.is_numeric() or known.dtype in (pl.Date, pl.Datetime)):
        return to_seconds(as_text(times).to_list())
    if known.dtype.is_numeric():
        return from_unix(known.cast(pl.Float64).to_numpy())
    since_1970: Floats = known.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6
    return since_1970


def scalars(column: pl.Series) -> list[Scalar]:
    if column.dtype.is_integer() or column.dtype.is_float() or column.dtype == pl.Boolean:
        return column.to_list()
    if column.dtype == pl.Datetime:
        column = column.dt.to_string(
            "%FT%T%.f" + "%:z" * bool(getattr(column.dtype, "time_zone", None))
        )
    column = as_text(column)
    too_long = (column.str.len_chars() > MAX_NAME_LENGTH).arg_true()
    if len(too_long):
        raise LatentwatchError(
            f"{column.name!r} in row {too_long[0] + 1} is over {MAX_NAME_LENGTH} characters long; "
            "shorten it"
        )
    return column.to_list()


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Column by column, since `polars.from_pandas` needs pyarrow and stops at mixed types."""
    if frame.index.dtype.kind == "M" and frame.index.name is None and "time" not in frame:
        frame = frame.rename_axis("time")
    if all(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        twice = [str(name) for name in frame.columns[frame.columns.duplicated()]]
        raise LatentwatchError(f"the frame has two columns named {listing(twice)}; rename one")
    # The plain floats are taken at once, since each look at a column costs 0.1 ms.
    floats = frame.loc[:, [kind == np.dtype(float) for kind in frame.dtypes]]
    arrays = dict(zip(floats.columns, floats.to_numpy().T, strict=True))
    return pl.DataFrame(
        [
            pl.Series(str(name), arrays[name])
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
        return pl.Series(name, values)
    return pl.Series(
        name, column.astype("string").to_numpy(object, na_value=None).tolist(), pl.String
    )
