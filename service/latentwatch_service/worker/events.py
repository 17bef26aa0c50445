"""Judge a run of entries: which records become events, and which dead letters."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby

import msgspec

from latentwatch.batch import Scalar
from latentwatch.formats.timestamps import format_time
from latentwatch.model.attribution import SensorShare
from latentwatch.model.manifest import Columns
from latentwatch.model.model import Scores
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


def judge(
    entry_batch: EntryBatch, scores: Scores, tops: Mapping[int, list[SensorShare]]
) -> tuple[list[bytes], list[bytes]]:
    """The events and the dead letters."""
    letters = _dead_letters(entry_batch, scores.model.manifest)
    return list(map(_encode, _events(entry_batch, scores, tops))), list(map(_encode, letters))


def _events(
    entry_batch: EntryBatch, scores: Scores, tops: Mapping[int, list[SensorShare]]
) -> Iterator[Event]:
    if not tops:
        return
    model, rows = scores.model, list(tops)
    own = entry_batch.batch.take(rows)
    meta, tags, missing = own.meta, model.manifest.tag_columns, own.missing(model.sensors)
    score, error = scores.score[rows].tolist(), scores.reconstruction_error[rows].tolist()
    for at, (row, top_sensors) in enumerate(tops.items()):
        (entry_id, _), place = entry_batch.origin(row)
        time = meta["time"][at]
        yield Event(
            event_id=_event_id(entry_batch, entry_id, place),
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


def _dead_letters(entry_batch: EntryBatch, columns: Columns) -> Iterator[DeadLetter]:
    rejected = entry_batch.batch.rejected
    for entry, rows in groupby(sorted(rejected), lambda row: entry_batch.origin(row)[0]):
        original_of = originals(entry, columns)
        for row in rows:
            place = entry_batch.origin(row)[1]
            original = original_of(place)
            yield DeadLetter(
                event_id=_event_id(entry_batch, entry[0], place),
                time=_arrival(entry[0]),
                reason=rejected[row],
                original=original[:MAX_ORIGINAL],
                cut=len(original) > MAX_ORIGINAL,
            )


def _event_id(entry_batch: EntryBatch, entry_id: bytes, place: int) -> str:
    return f"{entry_batch.partition}:{entry_id.decode()}:{place}"


@lru_cache(1)  # the records of a block share it
def _arrival(entry_id: bytes) -> Scalar:
    return format_time(int(entry_id.partition(b"-")[0]) / 1000)
