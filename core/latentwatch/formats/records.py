"""Turn records, as JSON or as a stream entry's pairs, into a batch.

Clean input takes a path that stays in C, and input with gaps one that nearly does. Whatever those
refuse is read again value by value, as a person would read it.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, starmap
from operator import itemgetter
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from latentwatch.batch import MAX_NAME_LENGTH, Batch, Floats, Scalar, validated
from latentwatch.errors import LatentwatchError
from latentwatch.formats.decoders import PORTION_VALUES, Decoder, fields, portions
from latentwatch.formats.json import as_number, check_count, decode_any
from latentwatch.model.manifest import Columns

Row = tuple[Any, ...]  # the readings, then a value for each meta name


@dataclass(slots=True)
class Rows:
    """Records read so far, from one body or many."""

    rows: list[Row] = field(default_factory=list)
    rejected: dict[int, str] = field(default_factory=dict)


class RecordReader:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.sensors = columns.sensors
        width = len(self.sensors)
        known = chain(*columns.meta.values(), filter(None, [columns.clock_column]))
        self._names = list(dict.fromkeys(known))
        self._meta = []  # each key, with the place in a row of its best name and of its next best
        for key, names in columns.meta.items():
            places = list(map(self._place, names))
            self._meta.append((key, places[0], places[1] if places[1:] else None))
        self._blank = (math.nan,) * width + (None,) * len(self._names)
        # "?" takes any object, so a row is packed whole, without first cutting off its meta.
        self._packed = struct.Struct(f"{width}d{len(self._names)}?0d")
        self._readings = struct.Struct(f"{width}d")
        self._pick_readings = itemgetter(*self.sensors)
        self._clean = Decoder(self.sensors, self._names, gaps=False)
        self._gappy = Decoder(self.sensors, self._names, gaps=True)
        self._decode_readings = msgspec.json.Decoder(GenericAlias(tuple, (float,) * width)).decode
        self._pair_names: list[bytes] = []
        self._pick_pairs: Callable[[Sequence[bytes]], Sequence[bytes]] | None = None
        self._meta_pairs: list[int | None] = []

    def read(self, body: bytes) -> Batch:
        """One record or many. Raises if the body is not JSON."""
        if (batch := self._read_quickly(Decoder.all, portions(body))) is not None:
            return batch
        rows = Rows()
        self._add_leniently(rows, body)
        return self.batch(rows)

    def read_each(self, bodies: Sequence[bytes]) -> Batch | None:
        """Bodies of one usable record each, or else None."""
        step = max(1, PORTION_VALUES // len(self.sensors))
        parts = (bodies[start : start + step] for start in range(0, len(bodies), step))
        return self._read_quickly(Decoder.each, parts) if bodies else None

    def decode_one(self, body: bytes) -> Any:
        """A record that has every reading for certain, for `batch_of`; or else None."""
        return None if self.columns.missing_values else self._clean.one(body)

    def add_json(self, to: Rows, body: bytes) -> None:
        """Raises, adding nothing, if the body is not JSON."""
        if (records := self._clean.all(body)) is None:
            self._add_leniently(to, body)
        else:
            check_count(len(records))
            to.rows.extend(map(astuple, records))

    def add_pairs(self, to: Rows, names: list[bytes], pairs: list[bytes]) -> None:
        """Add a record given as name, value, name, value... The caller has cut out the names."""
        if names != self._pair_names:
            self._learn_pairs(names)
        try:
            if self._pick_pairs:  # msgspec reads numbers three times as fast as `float` does
                readings = self._decode_readings(b"[%b]" % b",".join(self._pick_pairs(pairs)))
                meta: Row = self._blank[len(readings) :]
                if any(self._meta_pairs):
                    meta = tuple([_name(pairs[x]) if x else None for x in self._meta_pairs])
                to.rows.append(readings + meta)
                return
        except ValueError:
            pass
        text = [part.decode(errors="replace") for part in pairs]
        self.add_record(to, dict(zip(text[::2], text[1::2], strict=True)))

    def add_record(self, to: Rows, record: object) -> None:
        try:
            if not isinstance(record, dict):
                raise LatentwatchError("a record must be a JSON object of sensor names and numbers")
            to.rows.append((*self._read_sensors(record), *self._read_meta(record)))
        except LatentwatchError as error:
            self.reject(to, str(error))

    def reject(self, to: Rows, reason: str) -> None:
        to.rejected[len(to.rows)] = reason
        to.rows.append(self._blank)

    def batch(self, read: Rows) -> Batch:
        values, meta = self._matrix(read.rows), self._meta_of(read.rows, itemgetter)
        return validated(values, meta, self.columns, read.rejected)

    def batch_of(self, records: Sequence[Any]) -> Batch:
        """Each row is packed as it is made, while it is still in the cache."""
        values, meta = self._matrix(map(astuple, records)), self._meta_of(records, fields)
        if self.columns.missing_values:
            return validated(values, meta, self.columns)
        return Batch(values, meta, is_complete=True)

    def _read_quickly(
        self, decode: Callable[[Decoder, Any], list[Any] | None], parts: Iterable[object]
    ) -> Batch | None:
        batches, count = [], 0
        for part in parts:
            if (records := decode(self._clean, part)) is not None:
                batches.append(self.batch_of(records))
            elif batch := self._batch_with_gaps(decode(self._gappy, part)):
                batches.append(batch)
            else:
                return None
            check_count(count := count + len(batches[-1]))
        return Batch.concatenate(batches)

    def _batch_with_gaps(self, records: Sequence[Any] | None) -> Batch | None:
        """None if any holds too little, for it may be in another form, such as Telegraf's."""
        if not records:
            return None
        values = np.array(list(map(fields(*range(len(self.sensors))), records)), float)
        batch = validated(values, self._meta_of(records, fields), self.columns)
        return None if batch.rejected else batch

    def _matrix(self, rows: Iterable[Row]) -> Floats:
        packed, size = b"".join(starmap(self._packed.pack, rows)), self._packed.size
        return np.ndarray((len(packed) // size, len(self.sensors)), float, packed, 0, (size, 8))

    def _meta_of(
        self, items: Sequence[Any], picker: Callable[[int], Any]
    ) -> dict[str, Sequence[Scalar]]:
        meta: dict[str, Sequence[Scalar]] = {}
        for key, place, next_best in self._meta:
            meta[key] = column = list(map(picker(place), items))
            if next_best and None in column:
                others = map(picker(next_best), items)
                meta[key] = [b if a is None else a for a, b in zip(column, others, strict=True)]
        if self.columns.clock_column:
            parts = self.columns.time_column or "time", self.columns.clock_column
            dates, clocks = (map(picker(self._place(name)), items) for name in parts)
            meta["time"] = [
                f"{date} {clock}" if date and clock else time
                for date, clock, time in zip(dates, clocks, meta["time"], strict=True)
            ]
        return meta

    def _place(self, meta_name: str) -> int:
        return len(self.sensors) + self._names.index(meta_name)

    def _add_leniently(self, to: Rows, body: bytes) -> None:
        for record in decode_any(body, self.columns):
            self.add_record(to, record)

    def _learn_pairs(self, names: list[bytes]) -> None:
        """Producers repeat one order of fields, so the places of the values are looked up once."""
        places = {name.decode(errors="replace"): 2 * at + 1 for at, name in enumerate(names)}
        complete = all(sensor in places for sensor in self.sensors)
        self._pair_names = names
        self._pick_pairs = itemgetter(*self._pick_readings(places)) if complete else None
        self._meta_pairs = [places.get(name) for name in self._names]

    def _read_sensors(self, record: Mapping[str, Any]) -> Sequence[float]:
        try:
            return self._readings.unpack(self._readings.pack(*self._pick_readings(record)))
        except (KeyError, struct.error, OverflowError):
            values = map(record.get, self.sensors)
            return [
                value if type(value) is float else as_number(sensor, value)
                for sensor, value in zip(self.sensors, values, strict=True)
            ]

    def _read_meta(self, record: Mapping[str, Any]) -> list[Scalar]:
        values = [record.get(name) for name in self._names]
        for name, value in zip(self._names, values, strict=True):
            if isinstance(value, list | dict) or len(str(value)) > MAX_NAME_LENGTH:
                raise LatentwatchError(
                    f"{name!r} must be a number or text of at most {MAX_NAME_LENGTH} characters"
                )
        return values


def _name(content: bytes) -> str:
    if len(content) > MAX_NAME_LENGTH:
        raise ValueError
    return content.decode()
