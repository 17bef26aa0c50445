"""Encode a batch's events (flagged records) and dead letters (rejected ones)."""

from collections.abc import Callable
from functools import lru_cache

import msgspec

from latentwatch.batch import Scalar
from latentwatch.columns import Columns
from latentwatch.feeds.aligned import Aligned
from latentwatch.formats.timestamps import format_time
from latentwatch.model.attribution import SensorShare
from latentwatch_service.worker.entries import EntryBatch, as_record, originals
from latentwatch_service.worker.pipeline import Result

MAX_ORIGINAL = 32_768  # characters of a dead letter's original that are kept

_encode = msgspec.json.Encoder().encode
_format_arrival = lru_cache(1)(format_time)  # the records of a block share it


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    event_id: str
    id: Scalar
    asset: Scalar
    time: Scalar  # the record's own, or else when Redis received it
    score: float
    reconstruction_error: float
    threshold: float
    model: str
    top_sensors: list[SensorShare]
    tags: dict[str, Scalar] = {}
    missing: list[str] = []


class DeadLetter(msgspec.Struct):
    event_id: str
    time: Scalar
    reason: str
    original: str
    cut: bool


class Sources:
    """Where the records of a batch stand in the stream, and what was sent for each."""

    def __init__(self, partition: int, entry_batch: EntryBatch, columns: Columns) -> None:
        self._partition, self._entry_batch, self._columns = partition, entry_batch, columns
        self._originals: dict[int, Callable[[int], str]] = {}  # by an entry's first record

    def describe(self, record: int, with_text: bool) -> tuple[str, str | None]:
        """A record's event id and, if asked for, its text."""
        entry, place = self._entry_batch.origin(record)
        event_id, first = f"{self._partition}:{entry[0].decode()}:{place}", record - place
        if not with_text:
            return event_id, None
        if first not in self._originals:
            rows = self._entry_batch.rows_from(first)
            self._originals = {first: originals(entry, rows, self._columns)}
        return event_id, self._originals[first](place)[: MAX_ORIGINAL + 1]

    def of_row(self, aligned: Aligned, row: int, with_text: bool) -> tuple[str, str | None]:
        """The same for a row's first record, which may be from an earlier batch."""
        if origin := aligned.origins.get(row):
            return origin.id, origin.text
        return self.describe(
            row if aligned.sources is None else aligned.sources.item(row), with_text
        )


def events(sources: Sources, result: Result) -> list[bytes]:
    scores, model, encoded = result.scores, result.model, []
    if not (rows := scores.attribution.rows.tolist()):
        return []
    flagged, arrivals = scores.batch.take(rows), result.arrivals[rows].tolist()
    meta, tags, missing = flagged.meta, model.manifest.tag_columns, flagged.missing(model.sensors)
    score, error = scores.score[rows].tolist(), scores.reconstruction_error[rows].tolist()
    for at, row in enumerate(result.rows[rows].tolist()):
        time = meta["time"][at]
        event = Event(
            event_id=sources.of_row(result.aligned, row, with_text=False)[0],
            id=meta["id"][at],
            asset=meta["asset"][at],
            time=_format_arrival(arrivals[at]) if time is None else time,
            score=score[at],
            reconstruction_error=error[at],
            threshold=scores.threshold,
            model=model.id,
            top_sensors=scores.attribution.top_sensors[at],
            tags={tag: meta[tag][at] for tag in tags} if tags else {},
            missing=missing.get(at, []),
        )
        encoded.append(_encode(event))
    return encoded


def dead_letters(sources: Sources, result: Result) -> list[bytes]:
    """The original of a row that was merged is one record with all its readings."""
    batch, aligned, encoded = result.scores.batch, result.aligned, []
    for at, reason in sorted(batch.rejected.items()):
        row = result.rows.item(at)
        event_id, original = sources.of_row(aligned, row, row not in aligned.merged)
        if original is None or row in aligned.merged:
            original = as_record(batch, at, result.model.sensors)
        letter = DeadLetter(
            event_id=event_id,
            time=_format_arrival(aligned.arrivals.item(row)),
            reason=reason,
            original=original[:MAX_ORIGINAL],
            cut=len(original) > MAX_ORIGINAL,
        )
        encoded.append(_encode(letter))
    return encoded
