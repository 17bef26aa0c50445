"""The times of a table's series: one for each asset, or in a long table for each asset and tag."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec.structs import replace

from latentwatch.batch import Ints
from latentwatch.columns import Columns
from latentwatch.formats.frame import meta_columns
from latentwatch.formats.local_time import STATE_WIDTH, Times, resolve
from latentwatch.formats.series import as_text, from_seconds, has_local_times, read_times
from latentwatch.formats.zones import in_zone
from latentwatch.tables.time_column import time_column


class SeriesTimes:
    """Reads the times of one table after another. `keys` tell an asset's series apart."""

    def __init__(self, columns: Columns, keys: Sequence[str] = ()) -> None:
        self.zone, self._columns, self._keys = columns.time_zone, columns, keys
        self._slots: dict[tuple[object, ...], int] = {}
        self._state = np.zeros((0, STATE_WIDTH))

    def read(self, table: pl.DataFrame) -> Times:
        column = self._meta(table).get("time")
        if column is None:
            return Times(np.full(len(table), np.nan))
        return read_times(column, self._columns.date_order, self.zone)

    def slots(self, table: pl.DataFrame) -> Ints:
        """A number for each row's series, which stays the same from table to table."""
        keys = [self._meta(table).get("asset"), *(table[key] for key in self._keys)]
        names = pl.DataFrame({str(n): as_text(x) for n, x in enumerate(keys) if x is not None})
        if not names.width:
            return np.full(len(table), self._slots.setdefault((), len(self._slots)))
        known = names.unique()
        slots = [self._slots.setdefault(name, len(self._slots)) for name in known.rows()]
        known = known.with_columns(slot=pl.Series(slots, dtype=pl.Int64))
        found = names.join(known, names.columns, "left", nulls_equal=True, maintain_order="left")
        return found["slot"].to_numpy()

    def with_offsets(self, table: pl.DataFrame) -> pl.DataFrame:
        """The next table, which runs oldest first, with its times as datetimes in the zone."""
        column = self._meta(table).get("time") if self.zone else None
        if column is None or not self.zone:
            return table
        if has_local_times(column):
            seconds = (times := self.read(table)).seconds
            if times.folds is not None:
                slots = self.slots(table)
                self._state = np.pad(
                    self._state, ((0, len(self._slots) - len(self._state)), (0, 0))
                )
                seconds = resolve(times, slots, self._state)
            column = from_seconds(pl.Series(column.name, seconds))
        elif column.dtype != pl.Datetime:
            return table
        return table.with_columns(in_zone(column, self.zone))

    def _meta(self, table: pl.DataFrame) -> dict[str, pl.Series]:
        columns = self._columns
        if not (columns.sensors or columns.time_column):  # no model names it yet
            columns = replace(columns, time_column=time_column(table))
        return meta_columns(table, columns)
