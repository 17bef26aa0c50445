"""Records as columns: the one form in which they move inside latentwatch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from latentwatch.columns import Columns
from latentwatch.errors import listing

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]
Scalar = str | int | float | bool | None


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
        """The given rows, none of which may be rejected."""
        meta = {role: [column[row] for row in rows] for role, column in self.meta.items()}
        return Batch(self.values[list(rows)], meta)

    def assets(self) -> list[str]:
        return asset_names(self.meta.get("asset"), len(self))

    def missing(self, sensors: Sequence[str]) -> dict[int, list[str]]:
        """The missing sensors of each usable record that has any."""
        found: dict[int, list[str]] = {}
        if not self.is_complete and _has_nan(self.values):
            rows, places = np.nonzero(np.isnan(self.values))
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
    """Turn `missing_values` into NaN, and reject records with under half of the sensors."""
    if columns.missing_values:
        values = np.where(np.isin(values, columns.missing_values), np.nan, values)
    if not _has_nan(values):
        return Batch(values, meta, rejected, is_complete=True)
    width, gaps = values.shape[1], np.isnan(values)
    needed = max(2, math.ceil(width / 2))
    reasons = {
        row: f"no value for {listing(list(compress(columns.sensors, gaps[row].tolist())))}; "
        f"a score needs {needed} of the {width} sensors"
        for row in np.flatnonzero(gaps.sum(axis=1) > width - needed).tolist()
        if row not in rejected
    }
    return Batch(values, meta, {**rejected, **reasons})


def _has_nan(values: Floats) -> bool:
    return values.size > 0 and math.isnan(values.min())
