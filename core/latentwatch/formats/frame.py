"""Turn a polars frame into a batch. CSV, Arrow, files and the library all come through here."""

from collections.abc import Container, Iterable, Sequence

import numpy as np
import polars as pl

from latentwatch.batch import ABSENT, Batch, Floats, Scalar
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.records import Layout, layout_of
from latentwatch.formats.series import as_numbers, as_scalars, as_seconds, as_text
from latentwatch.limits import MAX_NAME_LENGTH, check_table_size, check_width


def read_frame(table: pl.DataFrame, columns: Columns) -> Batch:
    """Read a request's table. As in JSON, a sensor that has no column is absent."""
    check_width(table.width, len(columns.sensors))
    check_table_size(len(table), len(columns.sensors))
    layout = layout_of(columns, table.columns)
    if not (layout.reading_keys or layout.has_single_readings):
        require_columns(table, columns.sensors)
    return _batch(table, layout, columns.meta)


def to_batch(table: pl.DataFrame, columns: Columns, roles: Container[str]) -> Batch:
    """Read a table that must have every sensor. The batch's meta has at least the given roles."""
    layout = layout_of(columns, table.columns)
    require_columns(table, layout.absent)
    return _batch(table, layout, roles)


def require_columns(table: pl.DataFrame, names: Iterable[str]) -> None:
    if absent := [name for name in names if name not in table]:
        raise LatentwatchError(
            f"the data has no column {listing(absent)}; "
            f"its columns are {listing(table.columns, 15)}"
        )


def readings(table: pl.DataFrame, names: Sequence[str]) -> Floats:
    """Some columns as a matrix. An empty cell is absent, and any other with no number is NaN."""
    if not names:
        return np.empty((len(table), 0))
    cells = part = table[list(names)]
    kinds = set(part.dtypes)
    if not all(kind.is_numeric() for kind in kinds):
        cells = cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
        part = pl.DataFrame([x if x.dtype.is_numeric() else as_numbers(x)[0] for x in part])
    if not kinds <= {pl.Float32(), pl.Float64()}:
        part = part.cast(pl.Float64)
    values = part.to_numpy(order="c").astype(float, copy=False)
    if any(cells.null_count().row(0)):
        return np.where(cells.select(pl.all().is_null()).to_numpy(order="c"), ABSENT, values)
    return values


def meta_columns(table: pl.DataFrame, columns: Columns) -> dict[str, pl.Series]:
    """The asset, time, id and tag columns that the table has, by role."""
    layout, meta = layout_of(columns, table.columns), {}
    for role, keys in layout.roles.items():
        if len(sources := _keys_of(layout, role)) == 1 == len(keys):
            meta[role] = table[keys[0]]
        elif keys:
            merged = layout.merged(role, {key: as_scalars(table[key]) for key in sources})
            meta[role] = pl.Series(keys[0], [x if x is None else str(x) for x in merged], pl.String)
    return meta


def assets(table: pl.DataFrame, columns: Columns) -> dict[str, list[Scalar]]:
    """The `meta` of a batch that needs only its assets."""
    column = meta_columns(table, columns).get("asset")
    return {} if column is None else {"asset": as_scalars(column)}


def seconds(table: pl.DataFrame, columns: Columns) -> Floats:
    """Each row's time, or NaN."""
    times = meta_columns(table, columns).get("time")
    return np.full(len(table), np.nan) if times is None else as_seconds(times, columns.date_order)


def _batch(table: pl.DataFrame, layout: Layout, wanted: Container[str]) -> Batch:
    """Python objects are slow, so other roles' cells are converted only if one may be invalid."""
    roles = [
        role
        for role, keys in layout.roles.items()
        if role in wanted or any(_may_be_invalid(table[key]) for key in keys)
    ]
    keys = [key for role in roles for key in _keys_of(layout, role)] + layout.single_keys
    cells = {key: as_scalars(table[key]) for key in keys}
    return layout.batch(readings(table, layout.reading_keys), cells, roles=roles)


def _keys_of(layout: Layout, role: str) -> list[str]:
    return layout.roles[role] + (layout.clock_keys if role == "time" else [])


def _may_be_invalid(column: pl.Series) -> bool:
    if column.dtype.is_numeric() or column.dtype.is_temporal():
        return False
    return column.dtype.is_nested() or (as_text(column).str.len_bytes() > MAX_NAME_LENGTH).any()
