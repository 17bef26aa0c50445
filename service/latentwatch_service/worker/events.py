"""Encode a batch's events (flagged records) and dead letters (rejected ones)."""

from functools import lru_cache
from itertools import groupby

import msgspec

from latentwatch.batch import Scalar
from latentwatch.columns import Columns
from latentwatch.formats.timestamps import format_time
from latentwatch.model.attribution import SensorShare
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch_service.worker.entries import EntryBatch, originals

MAX_ORIGINAL = 32_768  # characters of a dead letter's original that are kept

_encode = msgspec.json.Encoder().encode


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


def events(partition: int, entry_batch: EntryBatch, scores: Scores, model: Model) -> list[bytes]:
    rows, encoded = scores.attribution.rows.tolist(), []
    if not rows:
        return []
    flagged = entry_batch.batch.take(rows)
    meta, tags, missing = flagged.meta, model.manifest.tag_columns, flagged.missing(model.sensors)
    score, error = scores.score[rows].tolist(), scores.reconstruction_error[rows].tolist()
    for at, (row, top_sensors) in enumerate(zip(rows, scores.attribution.top_sensors, strict=True)):
        (entry_id, _), place = entry_batch.origin(row)
        time = meta["time"][at]
        event = Event(
            event_id=_event_id(partition, entry_id, place),
            id=meta["id"][at],
            asset=meta["asset"][at],
            time=_arrival(entry_id) if time is None else time,
            score=score[at],
            reconstruction_error=error[at],
            threshold=scores.threshold,
            model=model.id,
            top_sensors=top_sensors,
            tags={tag: meta[tag][at] for tag in tags} if tags else {},
            missing=missing.get(at, []),
        )
        encoded.append(_encode(event))
    return encoded


def dead_letters(partition: int, entry_batch: EntryBatch, columns: Columns) -> list[bytes]:
    rejected, encoded = entry_batch.batch.rejected, []
    for first, rows in groupby(sorted(rejected), lambda row: row - entry_batch.origin(row)[1]):
        entry = entry_batch.origin(first)[0]
        original_of = originals(entry, entry_batch.rows_from(first), columns)
        for row in rows:
            original = original_of(place := entry_batch.origin(row)[1])
            letter = DeadLetter(
                event_id=_event_id(partition, entry[0], place),
                time=_arrival(entry[0]),
                reason=rejected[row],
                original=original[:MAX_ORIGINAL],
                cut=len(original) > MAX_ORIGINAL,
            )
            encoded.append(_encode(letter))
    return encoded


def _event_id(partition: int, entry_id: bytes, place: int) -> str:
    return f"{partition}:{entry_id.decode()}:{place}"


@lru_cache(1)  # the records of a block share it
def _arrival(entry_id: bytes) -> Scalar:
    return format_time(int(entry_id.partition(b"-")[0]) / 1000)
