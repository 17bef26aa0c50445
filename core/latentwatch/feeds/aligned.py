"""What the align stage makes of a batch of records: the rows to score, and where each belongs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from latentwatch.batch import Batch, Floats, Ints, Mask, too_few_readings
from latentwatch.feeds.types import Origin, Rate, Row

Made = tuple[int, int, Row]  # the record after which it stands, its asset's slot, and the row


class Held(NamedTuple):
    """By row and sensor, for feeds that leave out what has not changed."""

    is_held: Mask
    reach: Floats  # how far the true value may be, or have lately been, from the held one

    def take(self, rows: Ints) -> "Held":
        return Held(self.is_held[rows], self.reach[rows])


@dataclass(slots=True)
class Aligned:
    """The arrays are by row. The rows are in the order in which the records gave or ended them."""

    batch: Batch
    slots: Ints  # of the assets; -1 for one that has none
    seconds: Floats  # each row's own time, or NaN
    arrivals: Floats  # NaN in a file
    advances: Mask  # its line's state, and the incidents. Any other row only sees that state
    is_live: Mask  # on the leading line
    is_second: Mask  # on its asset's second line
    is_echo: Mask  # it has its verdict from another row, and gives no event
    is_replay: Mask  # its line goes over the live one from the start, like a file sent again
    is_filled: Mask  # a backfill is closing the gap before it
    steps: Ints  # how many of the model's periods it stands for
    patience: Floats  # seconds for which an asset that sends by exception may be quiet; else 0
    held: Held | None = None
    sources: Ints | None = None  # each row's first record. None: the rows are the records
    origins: dict[int, Origin] = field(default_factory=dict)  # if that is from an earlier batch
    merged: set[int] = field(default_factory=set)  # the rows of several records
    row_of: Ints | None = None  # by record; -1 while it waits
    # "repeats", "late", "strays" that stayed alone, and "lagging" tags that keep coming late
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def as_sent(cls, batch: Batch, slots: Ints, seconds: Floats, arrivals: Floats) -> "Aligned":
        """Each record is a row, and the next of its asset."""
        advances, is_live = np.ones((2, len(batch)), bool)
        is_second, is_echo, is_replay, is_filled = np.zeros((4, len(batch)), bool)
        steps, patience = np.ones(len(batch), np.intp), np.zeros(len(batch))
        flags = advances, is_live, is_second, is_echo, is_replay, is_filled
        return cls(batch, slots, seconds, arrivals, *flags, steps, patience)

    def with_rows(
        self, kept: Ints, made: Sequence[Made], sensors: Sequence[str], rate: Rate
    ) -> "Aligned":
        """The `kept` records as they are, and the rows that were `made` of all others."""
        causes = np.array([cause for cause, _, _ in made], np.intp)
        order = np.argsort(np.concatenate([kept, causes]), kind="stable")
        places, slots = np.argsort(order), [slot for _, slot, _ in made]
        rows = dict(zip(places[len(kept) :].tolist(), [row for _, _, row in made], strict=True))
        firsts = [row.first for row in rows.values()]

        def column(own: np.ndarray, others: Sequence[float] | Ints) -> np.ndarray:
            return np.concatenate([own[kept], np.array(others, own.dtype)])[order]

        sources = column(np.arange(len(self.batch)), [record.index for record in firsts])
        row_of = np.full(len(self.batch), -1)
        row_of[kept] = places[: len(kept)]
        members = {record: at for at, row in rows.items() for record in row.members}
        row_of[list(members)] = list(members.values())
        origins = {at: row.first.origin for at, row in rows.items() if row.first.origin}
        return Aligned(
            _batch_of(self.batch, sources, rows, origins, sensors),
            column(self.slots, slots),
            column(self.seconds, [record.time for record in firsts]),
            column(self.arrivals, [record.arrival for record in firsts]),
            column(self.advances, [row.advances for row in rows.values()]),
            column(self.is_live, [row.is_live for row in rows.values()]),
            column(self.is_second, [row.line == 1 for row in rows.values()]),
            column(self.is_echo, [row.is_echo for row in rows.values()]),
            column(self.is_replay, [row.is_replay for row in rows.values()]),
            column(self.is_filled, [row.is_filled for row in rows.values()]),
            column(self.steps, rate.steps(np.array([row.usual for row in rows.values()]))),
            column(self.patience, [row.patience for row in rows.values()]),
            _held(rows, (len(order), len(sensors))),
            sources,
            origins,
            {at for at, row in rows.items() if row.is_merged},
            row_of,
            self.counts,
        )


def _batch_of(
    records: Batch,
    sources: Ints,
    rows: dict[int, Row],
    origins: dict[int, Origin],
    sensors: Sequence[str],
) -> Batch:
    present = np.flatnonzero(sources >= 0)
    values = np.empty((len(sources), len(sensors)))
    values[present] = records.values[sources[present]]
    for at in origins:
        values[at] = rows[at].first.values(len(sensors))
    if built := {at: row.values for at, row in rows.items() if row.values}:
        values[list(built)] = list(built.values())
    indices = sources.tolist()
    meta = {
        role: [cells[x] if x >= 0 else origins[at].meta.get(role) for at, x in enumerate(indices)]
        for role, cells in records.meta.items()
    }
    rejected = too_few_readings(values, np.array(list(rows), np.intp), sensors)
    rejected |= {at: row.rejected for at, row in rows.items() if row.rejected}
    if records.rejected:
        rejected |= {
            at: records.rejected[x] for at, x in enumerate(indices) if x in records.rejected
        }
    return replace(records, values=values, meta=meta, rejected=rejected, is_complete=False)


def _held(rows: dict[int, Row], shape: tuple[int, int]) -> Held | None:
    own = {
        at: row for at, row in rows.items() if row.reach and (any(row.reach) or any(row.held or ()))
    }
    if not own:
        return None
    held = Held(np.zeros(shape, bool), np.zeros(shape))
    held.is_held[list(own)] = [row.held for row in own.values()]
    held.reach[list(own)] = [row.reach for row in own.values()]
    return held
