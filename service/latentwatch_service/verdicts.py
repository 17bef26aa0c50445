"""Judge a run of entries: which records become events, and which dead letters."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby

import msgspec
import numpy as np

from latentwatch.batch import Floats, Scalar
from latentwatch.blame import SensorShare
from latentwatch.model import Scores
from latentwatch_service.entries import Intake, originals

MAX_ORIGINAL = 32_768  # characters of a dead letter's original that are kept

_LAST_MS = 253_402_300_799_000  # the end of the year 9999; a producer may choose any id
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
    time: str
    reason: str
    original: str
    cut: bool


@dataclass(frozen=True, slots=True)
class Verdicts:
    scores: Floats  # of the records that have one
    events: list[bytes]
    dead_letters: list[bytes]


def judge(intake: Intake, scores: Scores) -> Verdicts:
    return Verdicts(
        scores.score[~np.isnan(scores.score)],
        list(map(_encode, _events(intake, scores))),
        list(map(_encode, _dead_letters(intake))),
    )


def _events(intake: Intake, scores: Scores) -> Iterator[Event]:
    flagged = np.flatnonzero(scores.is_anomaly)
    if not len(flagged):
        return
    model, rows = scores.model, flagged.tolist()
    own = intake.batch.take(rows)
    meta, tags, missing = own.meta, model.manifest.tag_columns, own.missing(model.sensors)
    for at, (row, score, error, top_sensors) in enumerate(
        zip(
            rows,
            scores.score[flagged].tolist(),
            scores.reconstruction_error[flagged].tolist(),
            scores.top_sensors(flagged),
            strict=True,
        )
    ):
        (entry_id, _), place = intake.origin(row)
        time = meta["time"][at]
        yield Event(
            event_id=_event_id(intake, entry_id, place),
            id=meta["id"][at],
            asset=meta["asset"][at],
            time=_arrival(entry_id) if time is None else time,
            score=score,
            reconstruction_error=error,
            threshold=scores.threshold,
            model=model.id,
            top_sensors=top_sensors,
            tags={tag: meta[tag][at] for tag in tags},
            missing=missing.get(at, []),
        )


def _dead_letters(intake: Intake) -> Iterator[DeadLetter]:
    rejected = intake.batch.rejected
    for entry, rows in groupby(sorted(rejected), lambda row: intake.origin(row)[0]):
        original_of = originals(entry)
        for row in rows:
            place = intake.origin(row)[1]
            original = original_of(place)
            yield DeadLetter(
                event_id=_event_id(intake, entry[0], place),
                time=_arrival(entry[0]),
                reason=rejected[row],
                original=original[:MAX_ORIGINAL],
                cut=len(original) > MAX_ORIGINAL,
            )


def _event_id(intake: Intake, entry_id: bytes, place: int) -> str:
    return f"{intake.partition}:{entry_id.decode()}:{place}"


@lru_cache(1)  # the records of a block share it
def _arrival(entry_id: bytes) -> str:
    milliseconds = min(int(entry_id.partition(b"-")[0]), _LAST_MS)
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds")
