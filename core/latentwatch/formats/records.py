"""Turn a sender's keys and values into a batch. Every format ends here, so all of them agree."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, starmap
from operator import itemgetter
from typing import Any

import numpy as np

from latentwatch.batch import ABSENT, Batch, Floats, Scalar, is_absent, validated
from latentwatch.columns import Columns
from latentwatch.formats.names import fold, spellings
from latentwatch.formats.numbers import read_number
from latentwatch.formats.quality import is_bad
from latentwatch.limits import MAX_NAME_LENGTH, check_table_size

Row = tuple[Any, ...]  # a value for each of `Layout.fields`. The ignored ones may be left off.

_MAX_CACHED_CHARACTERS = 100_000


class Layout:
    """Which of a sender's keys hold which of the model's sensors and meta roles.

    If several keys spell one name, each record takes the first that holds a value. A record may
    also be a single reading, which names its sensor under the key `sensor`.
    """

    def __init__(self, columns: Columns, keys: Sequence[str]) -> None:
        self.columns, found = columns, spellings(columns, keys)
        sensor_keys = [found[sensor] for sensor in columns.sensors]
        readings = set(chain.from_iterable(sensor_keys))
        self.reading_keys = [key for key in dict.fromkeys(keys) if key in readings]
        self.absent = [sensor for sensor in columns.sensors if not found[sensor]]
        self.roles = {
            role: list({key: None for name in names for key in found[name] if key not in readings})
            for role, names in columns.meta.items()
        }
        self._date_keys = found[columns.time_column or "time"]
        self.clock_keys = found[columns.clock_column] if columns.clock_column else []
        self.role_keys = list(dict.fromkeys(chain(*self.roles.values(), self.clock_keys)))
        taken = readings.union(self.role_keys)
        plain = {fold(key): key for key in reversed(keys) if key not in taken}
        self._name_key, self._value_key = plain.get("sensor"), plain.get("value")
        self._quality_key = plain.get("quality")
        self.has_single_readings = bool(self._name_key and self._value_key)
        named = [self._name_key, self._value_key] if self.has_single_readings else []
        self.single_keys = list(filter(None, [*named, self._quality_key]))
        self.meta_keys = self.role_keys + self.single_keys
        self.fields = list(dict.fromkeys(chain(self.reading_keys, self.meta_keys, keys)))

        places = {key: place for place, key in enumerate(self.reading_keys)}
        sources = [[places[key] for key in own] for own in sensor_keys]
        self._in_order = sources == [[place] for place in range(len(sources))]
        self._preferred_columns = np.array([own[0] if own else -1 for own in sources], np.intp)
        self._fallback_columns = [(to, x) for to, own in enumerate(sources) for x in own[1:]]

    def batch(
        self,
        readings: Floats,
        cells: Mapping[str, Sequence[Any]],
        rejected: Mapping[int, str] = {},
        roles: Iterable[str] | None = None,
    ) -> Batch:
        """`readings` has a column for each of `reading_keys`. `cells` has one for each of the
        `roles`' keys and of `single_keys`."""
        rejected, values = dict(rejected), self._by_sensor(readings)
        if self.single_keys and np.isnan(values).any():
            values = self._with_single_readings(values.copy(), cells, rejected)
        cells = {key: _checked(key, cells[key], rejected) for key in self.role_keys if key in cells}
        meta = {
            role: self.merged(role, cells) or [None] * len(readings)
            for role in (self.roles if roles is None else roles)
        }
        return validated(values, meta, self.columns, rejected)

    def batch_of_rows(self, rows: Sequence[Row], rejected: Mapping[int, str] = {}) -> Batch:
        width = len(self.reading_keys)
        cells = {
            key: list(map(itemgetter(place), rows))
            for place, key in enumerate(self.meta_keys, width)
        }
        return self.batch(_matrix(rows, width), cells, rejected)

    def merged(self, role: str, cells: Mapping[str, Sequence[Scalar]]) -> Sequence[Scalar]:
        """One role's values. A date and a time of day under two keys are joined."""
        values = _first_filled([cells[key] for key in self.roles[role]])
        if role != "time" or not (self._date_keys and self.clock_keys):
            return values
        dates = _first_filled([cells[key] for key in self._date_keys])
        clocks = _first_filled([cells[key] for key in self.clock_keys])
        return [
            f"{date} {clock}" if date and clock and ":" not in str(date) else time
            for date, clock, time in zip(dates, clocks, values, strict=True)
        ]

    def _by_sensor(self, readings: Floats) -> Floats:
        if self._in_order:
            return readings
        if self.absent:  # their source is -1, the column that is added here
            readings = np.column_stack([readings, np.full(len(readings), ABSENT)])
        values = readings.take(self._preferred_columns, axis=1)
        for sensor, source in self._fallback_columns:
            fills = np.isnan(values[:, sensor]) & ~is_absent(readings[:, source])
            np.copyto(values[:, sensor], readings[:, source], where=fills)
        return values

    def _with_single_readings(
        self, values: Floats, cells: Mapping[str, Sequence[Any]], rejected: dict[int, str]
    ) -> Floats:
        """Put each `value` under its `sensor`, and apply the `quality` of single readings."""
        if self._name_key and self._value_key:
            names = [x if x is None else str(x) for x in cells[self._name_key]]
            found = spellings(self.columns, filter(None, names))
            places = {x: at for at, name in enumerate(self.columns.sensors) for x in found[name]}
            for row in np.flatnonzero(is_absent(values).all(axis=1)).tolist():
                if (name := names[row]) in places:
                    values[row, places[name]] = read_number(cells[self._value_key][row])
                elif name:
                    rejected.setdefault(row, f"the model has no sensor {name[:100]!r}")
        if self._quality_key:
            named, flags = ~is_absent(values), cells[self._quality_key]
            singles = np.flatnonzero(named.sum(axis=1) == 1).tolist()
            bad = [row for row in singles if flags[row] is not None and is_bad(flags[row])]
            values[bad, named[bad].argmax(axis=1)] = np.nan
        return values


_cached_layout = lru_cache(64)(Layout)


def layout_of(columns: Columns, keys: Iterable[str]) -> Layout:
    """Senders repeat their keys, so layouts are cached."""
    keys = tuple(keys)
    is_small = sum(map(len, keys)) < _MAX_CACHED_CHARACTERS
    return (_cached_layout if is_small else Layout)(Columns(**columns.names()), keys)


@dataclass(slots=True)
class Rows:
    """Decoded records that are not a batch yet. Making one batch of many bodies costs less."""

    layout: Layout
    rows: list[Row]

    def __len__(self) -> int:
        return len(self.rows)


Decoded = Rows | Batch


def combine(parts: Iterable[Decoded], columns: Columns) -> Batch:
    batches: list[Batch] = []
    group: Any
    for layout, group in groupby(parts, lambda part: getattr(part, "layout", None)):
        if layout is None:
            batches += group
        else:
            batches.append(layout.batch_of_rows([row for part in group for row in part.rows]))
    return Batch.concatenate(batches) if batches else layout_of(columns, ()).batch_of_rows([])


def read_records(records: Sequence[object], columns: Columns) -> tuple[Batch, Layout]:
    """Read decoded JSON values, each of which should be an object."""
    objects = [record if isinstance(record, dict) else {} for record in records]
    layout = layout_of(columns, dict.fromkeys(chain.from_iterable(objects)))
    keys = layout.reading_keys + layout.meta_keys
    check_table_size(len(records), max(len(keys), len(columns.sensors)))
    rejected = {
        row: "a record must be a JSON object of sensor names and numbers"
        for row, record in enumerate(records)
        if not isinstance(record, dict)
    }
    defaults = [ABSENT] * len(layout.reading_keys) + [None] * len(layout.meta_keys)
    rows = [tuple(map(x.get, keys, defaults)) for x in objects]
    return layout.batch_of_rows(rows, rejected), layout


def _matrix(rows: Sequence[Row], width: int) -> Floats:
    """The first `width` values of each row, as numbers."""
    if not rows or not width:
        return np.empty((len(rows), width))
    # "?" packs any object, so that a row need not be cut to its readings first.
    packer = struct.Struct(f"{width}d{len(rows[0]) - width}?0d")
    try:
        packed = b"".join(starmap(packer.pack, rows))
    except struct.error:  # a row holds null or text
        packed = b"".join([_pack_any(row, width, packer) for row in rows])
    return np.ndarray((len(rows), width), float, packed, 0, (packer.size, 8))


def _pack_any(row: Row, width: int, packer: struct.Struct) -> bytes:
    try:
        return packer.pack(*row)
    except struct.error:
        readings = [x if type(x) is float else _read_cell(x) for x in row[:width]]
        return packer.pack(*readings, *row[width:])


def _read_cell(value: object) -> float:
    """Empty text says nothing, like an empty cell of a table."""
    return ABSENT if isinstance(value, str) and not value.strip() else read_number(value)


def _first_filled(columns: Sequence[Sequence[Scalar]]) -> Sequence[Scalar]:
    values = columns[0] if columns else []
    for column in columns[1:]:
        values = [b if a is None or a == "" else a for a, b in zip(values, column, strict=True)]
    return values


def _checked(key: str, cells: Sequence[Any], rejected: dict[int, str]) -> Sequence[Scalar]:
    """Reject the rows whose cell is nested or too long. Those cells and NaN become None."""
    kinds = set(map(type, cells))
    if (
        kinds <= {type(None)}
        or (kinds == {str} and max(map(len, cells)) <= MAX_NAME_LENGTH)
        or (kinds == {int} and max(map(abs, cells)) < 2**64)
        or (kinds == {float} and math.isfinite(sum(cells)))
    ):
        return cells
    checked = list(cells)
    for row, cell in enumerate(cells):
        if isinstance(cell, list | dict) or len(str(cell)) > MAX_NAME_LENGTH:
            checked[row] = None
            rejected[row] = (
                f"{key.strip()[:50]!r} must be a number or text "
                f"of at most {MAX_NAME_LENGTH} characters"
            )
        elif isinstance(cell, float) and not math.isfinite(cell):
            checked[row] = None
    return checked
