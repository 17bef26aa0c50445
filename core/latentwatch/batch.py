"""Records as columns: the one form in which they move inside latentwatch."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from latentwatch.columns import Columns
from latentwatch.errors import listing

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]
Scalar = str | int | float | bool | None

# A cell with no value is NaN. Two NaNs have a meaning of their own, in their lowest bits, which
# copies and blocks keep: the record does not name the sensor; it says that the value is unchanged.
_MARKS = 0x7FF8_0000_0000_00A1, 0x7FF8_0000_0000_00A2
ABSENT, UNCHANGED = struct.unpack("2d", struct.pack("2Q", *_MARKS))


@dataclass(slots=True)
class Batch:
    """NaN is a missing reading. A rejected record keeps its row, so indices match the input."""

    values: Floats  # (records, sensors), in the model's order
    meta: Mapping[str, Sequence[Scalar]]  # asset, time, id and tags: one value a record
    rejected: Mapping[int, str] = field(default_factory=dict)  # row -> reason
    is_complete: bool = False  # known to hold no NaN

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        meta: dict[str, list[Scalar]] = {role: [] for role in batches[0].meta}
        rejected, start = dict[int, str](), 0
        for batch in batches:
            for role, column in meta.items():
                column += batch.meta[role]
            rejected |= {start + row: reason for row, reason in batch.rejected.items()}
            start += len(batch)
        values = np.concatenate([batch.values for batch in batches])
        return cls(values, meta, rejected, all(batch.is_complete for batch in batches))

    @classmethod
    def rejection(cls, columns: Columns, reason: str) -> Self:
        """One rejected row, which stands for input that could not be decoded."""
        values = np.full((1, len(columns.sensors)), np.nan)
        return cls(values, dict.fromkeys(columns.meta, (None,)), {0: reason})

    def slice(self, start: int, stop: int) -> "Batch":
        rows = range(start, min(stop, len(self))) if self.rejected else ()
        return Batch(
            self.values[start:stop],
            {role: column[start:stop] for role, column in self.meta.items()},
            {row - start: self.rejected[row] for row in rows if row in self.rejected},
        )

    def take(self, rows: Sequence[int]) -> "Batch":
        meta = {role: [column[row] for row in rows] for role, column in self.meta.items()}
        reasons = enumerate(map(self.rejected.get, rows)) if self.rejected else ()
        return Batch(self.values[list(rows)], meta, {at: why for at, why in reasons if why})

    def assets(self) -> list[str]:
        return asset_names(self.meta.get("asset"), len(self))

    def missing(self, sensors: Sequence[str]) -> dict[int, list[str]]:
        """The missing sensors of each usable record. A partial one lacks only those it names."""
        found: dict[int, list[str]] = {}
        if not self.is_complete and _has_nan(self.values):
            to_come = is_absent(self.values) & is_partial(self.values)[:, None]
            rows, places = np.nonzero(np.isnan(self.values) & ~to_come & ~is_unchanged(self.values))
            for row, place in zip(rows.tolist(), places.tolist(), strict=True):
                if row not in self.rejected:
                    found.setdefault(row, []).append(sensors[place])
        return found

    def usable(self) -> "Batch":
        if not self.rejected:
            return self
        return self.take([row for row in range(len(self)) if row not in self.rejected])


def asset_names(assets: Sequence[Scalar] | None, records: int) -> list[str]:
    """Assets as text, so that 7 and "7" are one. Records with no asset share the name ""."""
    if not assets or (assets[0] is None and assets.count(None) == records):
        return [""] * records
    if set(map(type, assets)) == {str}:
        return cast(list[str], assets)
    return [x if type(x) is str else "" if x is None else str(x) for x in assets]


def validated(
    values: Floats,
    meta: Mapping[str, Sequence[Scalar]],
    columns: Columns,
    rejected: Mapping[int, str] = {},
) -> Batch:
    """Turn `missing_values` into NaN, and reject the records that no other record can complete."""
    if columns.missing_values:
        values = np.where(np.isin(values, columns.missing_values), np.nan, values)
    if not _has_nan(values):
        return Batch(values, meta, rejected, is_complete=True)
    absent = is_absent(values)
    stands_alone = ~(absent | is_unchanged(values)).any(axis=1) | absent.all(axis=1)
    reasons = too_few_readings(values, np.flatnonzero(stands_alone), columns.sensors)
    return Batch(
        values, meta, {**rejected, **{x: reasons[x] for x in reasons if x not in rejected}}
    )


def too_few_readings(values: Floats, rows: Ints, sensors: Sequence[str]) -> dict[int, str]:
    """The reason for each of these rows that holds too few readings for a score."""
    width, gaps = len(sensors), np.isnan(values)
    needed = readings_needed(width)
    return {
        row: f"no value for {listing(list(compress(sensors, gaps[row].tolist())))}; "
        f"a score needs {needed} of the {width} sensors"
        for row in rows[gaps.sum(axis=1)[rows] > width - needed].tolist()
    }


def readings_needed(width: int) -> int:
    return max(2, math.ceil(width / 2))


def is_partial(values: Floats) -> Mask:
    """Which records name too few sensors for a score of their own."""
    partial: Mask = (~is_absent(values)).sum(axis=1) < readings_needed(values.shape[1])
    return partial


def is_absent(values: Floats) -> Mask:
    absent: Mask = values.view(np.uint64) == _MARKS[0]
    return absent


def is_unchanged(values: Floats) -> Mask:
    unchanged: Mask = values.view(np.uint64) == _MARKS[1]
    return unchanged


def _has_nan(values: Floats) -> bool:
    return values.size > 0 and math.isnan(values.min())
