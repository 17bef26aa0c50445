"""Run a batch through its assets' feeds. Only irregular records are visited one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from latentwatch.batch import (
    Batch,
    Floats,
    Ints,
    Mask,
    is_absent,
    is_partial,
    is_unchanged,
    too_few_readings,
)
from latentwatch.feeds.aligned import Aligned
from latentwatch.feeds.merging import Plan
from latentwatch.feeds.store import Describe, FeedStore
from latentwatch.feeds.types import Record
from latentwatch.runs import by_slot
from latentwatch.state import History


@dataclass(frozen=True, slots=True)
class Delivery:
    """How a batch came. The defaults are for a table in memory."""

    arrivals: Floats | None = None
    now: float | None = None  # rows whose wait is over by then end first. Infinity ends all
    ending: Sequence[str] = ()  # assets whose rows end first in any case
    describe: Describe | None = None
    preview: bool = False  # whether the records that still wait get a verdict for now


def reject_partial(
    batch: Batch, sensors: Sequence[str], among: Mask | None = None, why: str = ""
) -> Batch:
    """For records that no others can complete."""
    if batch.is_complete:
        return batch
    rows = np.arange(len(batch)) if among is None else np.flatnonzero(among)
    short = {x: reason + why for x, reason in too_few_readings(batch.values, rows, sensors).items()}
    return replace(batch, rejected={**short, **batch.rejected})


class Feeds:
    def __init__(self, sensors: Sequence[str], plan: Plan) -> None:
        self._sensors, self._plan, self._store = sensors, plan, FeedStore(sensors, plan)
        self.state = self._store.state

    def advance(
        self,
        history: History,
        batch: Batch,
        seconds: Floats,
        slots: Ints,
        is_mixed: Mask,
        delivery: Delivery,
    ) -> Aligned:
        """Records that are `is_mixed` may be from several machines, so whole ones have no order."""
        arrivals = np.full(len(batch), np.nan) if delivery.arrivals is None else delivery.arrivals
        in_parts = np.zeros(len(batch), bool)
        if not batch.is_complete:
            in_parts = is_partial(batch.values) | is_unchanged(batch.values).any(axis=1)
            batch = reject_partial(batch, self._sensors, np.isnan(seconds) & np.isnan(arrivals))
            batch = reject_partial(batch, self._sensors, slots < 0, ", and its asset has no place")
        has_feed = (slots >= 0) & (in_parts | ~is_mixed)
        has_feed[list(batch.rejected)] = False
        sent = Aligned.as_sent(batch, slots, seconds, arrivals)
        rows = by_slot(np.flatnonzero(has_feed), slots)
        is_regular = self._store.take_regular(history, sent, rows, in_parts)
        due = self._due(history, delivery)
        if is_regular.all() and not due:
            return sent

        others, plan = np.sort(rows[~is_regular]), self._plan
        own_slots, fingerprints = (
            slots[others].tolist(),
            self._store.fingerprints(sent, others).tolist(),
        )
        feeds = {
            slot: self._store.load(history, slot) for slot in dict.fromkeys([*due, *own_slots])
        }
        made = [(-1, x, row) for x in due for row in feeds[x].close(due[x], plan, sent.counts)]
        made += [
            (record.index, slot, row)
            for record, slot, fingerprint in zip(
                _records(sent, others, in_parts), own_slots, fingerprints, strict=True
            )
            for row in feeds[slot].add(record, fingerprint, plan, sent.counts)
        ]
        if delivery.preview:
            made += [(len(batch), x, row) for x in feeds for row in feeds[x].previews(plan)]
        kept = np.delete(np.arange(len(batch)), others)
        aligned = sent.with_rows(kept, made, self._sensors, plan.rate)
        for slot, feed in feeds.items():
            self._store.save(history, slot, feed, batch, delivery.describe)
        return aligned

    def _due(self, history: History, delivery: Delivery) -> dict[int, float]:
        """The slots with a row or a stray that ends now, each with the time by which it does."""
        now = delivery.now
        due = {} if now is None else dict.fromkeys(self._store.overdue(history, now), now)
        return due | {history.slot(x): np.inf for x in delivery.ending if x in history}


def _records(sent: Aligned, rows: Ints, in_parts: Mask) -> list[Record]:
    values = sent.batch.values.take(rows, axis=0)
    content, size = values.tobytes(), values.itemsize * values.shape[1]
    readings: list[bytes | dict[int, float]] = [b""] * len(rows)
    partial, unchanged = in_parts[rows], list[list[int]]([[]] * len(rows))
    if partial.any():
        marks, partial = is_unchanged(values), is_partial(values)
        for place in np.flatnonzero(marks.any(axis=1)).tolist():
            unchanged[place] = np.flatnonzero(marks[place]).tolist()
        at, places = np.nonzero(~(is_absent(values) | marks) & partial[:, None])
        cells = list(zip(places.tolist(), values[at, places].tolist(), strict=True))
        bounds = np.searchsorted(at, np.arange(len(rows) + 1)).tolist()
        readings = [dict(cells[start:stop]) for start, stop in pairwise(bounds)]
    for place in np.flatnonzero(~partial).tolist():
        readings[place] = content[place * size : (place + 1) * size]
    has_absent = np.any(is_absent(values), axis=1)
    columns = (x.tolist() for x in (sent.seconds[rows], sent.arrivals[rows], rows))
    return list(map(Record, *columns, readings, unchanged, has_absent.tolist()))
