"""Records as columns: the one form in which they move inside latentwatch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from latentwatch.errors import missing_reason

MAX_NAME_LENGTH = 256

Floats = NDArray[np.float64]
Scalar = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] | int | float | bool | None


@dataclass(frozen=True, slots=True)
class Batch:
    """A rejected record keeps its row, with NaN in it, so that indices match the input."""

    values: Floats  # (records, sensors), in the model's order
    meta: Mapping[str, Sequence[Scalar]]  # asset, time, id and tags: one value a record
    rejected: Mapping[int, str] = field(default_factory=dict)  # row -> reason

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        rejected: dict[int, str] = {}
        start = 0
        for batch in batches:
            for row, reason in batch.rejected.items():
                rejected[start + row] = reason
            start += len(batch.values)
        meta = {
            key: list(chain.from_iterable([batch.meta[key] for batch in batches]))
            for key in batches[0].meta
        }
        return cls(np.concatenate([batch.values for batch in batches]), meta, rejected)

    def slice(self, start: int, stop: int) -> "Batch":
        rows = range(start, min(stop, len(self))) if self.rejected else ()
        return Batch(
            self.values[start:stop],
            {key: column[start:stop] for key, column in self.meta.items()},
            {row - start: self.rejected[row] for row in rows if row in self.rejected},
        )

    def take(self, rows: Sequence[int]) -> "Batch":
        """The given rows, which must all be usable."""
        meta = {key: [column[row] for row in rows] for key, column in self.meta.items()}
        return Batch(self.values[list(rows)], meta)

    def usable(self) -> "Batch":
        if not self.rejected:
            return self
        return self.take([row for row in range(len(self)) if row not in self.rejected])


def find_gaps(values: Floats, sensors: Sequence[str]) -> dict[int, str]:
    """Why each row that holds a NaN cannot be scored."""
    if not values.size or not np.isnan(values.min()):
        return {}
    gaps = np.isnan(values)
    rows = np.flatnonzero(gaps.any(axis=1))
    return {
        row: missing_reason(list(compress(sensors, gaps[row].tolist()))) for row in rows.tolist()
    }
