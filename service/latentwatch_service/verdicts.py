"""Judge a run of entries: which records become events, and which dead letters."""

from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import numpy as np

from latentwatch.batch import Floats, Scalar
from latentwatch.model import Model, Scores, SensorShare
from latentwatch_service.entries import Intake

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


def judge(intake: Intake, scores: Scores, model: Model) -> Verdicts:
    letters = [_dead_letter(intake, row, why) for row, why in sorted(scores.rejected.items())]
    return Verdicts(
        scores.score[~np.isnan(scores.score)],
        list(map(_encode, _events(intake, scores, model))),
        list(map(_encode, letters)),
    )


def _events(intake: Intake, scores: Scores, model: Model) -> list[Event]:
    flagged = np.flatnonzero(scores.is_anomaly)
    meta, tags = intake.batch.meta, model.manifest.tag_columns
    events = []
    for row, score, error, top_sensors in zip(
        flagged.tolist(),
        scores.score[flagged].tolist(),
        scores.reconstruction_error[flagged].tolist(),
        model.blame(intake.batch.values[flagged]),
        strict=True,
    ):
        entry_id, place = intake.origin(row)
        time = meta["time"][row]
        events.append(
            Event(
                event_id=_event_id(intake, entry_id, place),
                id=meta["id"][row],
                asset=meta["asset"][row],
                time=_arrival(entry_id) if time is None else time,
                score=score,
                reconstruction_error=error,
                threshold=scores.threshold,
                model=model.id,
                top_sensors=top_sensors,
                tags={tag: meta[tag][row] for tag in tags},
            )
        )
    return events


def _dead_letter(intake: Intake, row: int, reason: str) -> DeadLetter:
    entry_id, place = intake.origin(row)
    original = intake.originals[row]
    return DeadLetter(
        event_id=_event_id(intake, entry_id, place),
        time=_arrival(entry_id),
        reason=reason,
        original=original[:MAX_ORIGINAL],
        cut=len(original) > MAX_ORIGINAL,
    )


def _event_id(intake: Intake, entry_id: str, place: int) -> str:
    return f"{intake.partition}:{entry_id}:{place}"


def _arrival(entry_id: str) -> str:
    milliseconds = min(int(entry_id.partition("-")[0]), _LAST_MS)
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds")
