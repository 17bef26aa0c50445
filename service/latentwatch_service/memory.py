"""What a worker remembers of its partition's assets, and how that survives the worker.

It is too large for every commit. It goes with one about once a second, the input is trimmed only
then, and a new worker brings the checkpoint up to date by scoring what was kept, in silence.
"""

import time
from dataclasses import dataclass

import msgspec
import numpy as np

from latentwatch.batch import Floats, screened
from latentwatch.blame import SensorShare
from latentwatch.clock import seconds_of
from latentwatch.history import History
from latentwatch.incidents import Incident, Rules, Tracker
from latentwatch.keys import partition_of
from latentwatch.model import Model, Scores
from latentwatch_service.detector import Active
from latentwatch_service.entries import Intake, read_entries
from latentwatch_service.store import Cursors, Store

MOST_KEPT_BYTES = 32 * 2**20  # of input that waits for a checkpoint
REPLAY_ENTRIES = 256


class Checkpoint(msgspec.Struct):
    """The threshold and the rules are those under which the entries after it are judged."""

    threshold: float
    rules: Rules
    histories: dict[str, bytes]  # by model, the active one first
    incidents: bytes


@dataclass(frozen=True, slots=True)
class Findings:
    scores: Scores
    tops: dict[int, list[SensorShare]]  # of the flagged rows
    arrivals: Floats
    incidents: list[Incident]
    comparison: list[int]  # records flagged by neither model, the active, the shadow, and both


class Memory:
    def __init__(self, active: Active, partition: int, saved: list[Checkpoint]) -> None:
        self._active = active
        self._threshold, rules = (saved[0].threshold, saved[0].rules) if saved else (0.0, Rules())
        self._tracker = Tracker(active.model, self._threshold, rules, *(x.incidents for x in saved))
        self._histories = {model.id: _history_for(model, saved) for model in active.models}
        self._started = time.monotonic()
        self._kept_bytes, self._must_save = 0, True
        if (partitions := active.settings.partitions) > 1:
            for history in (self._tracker.history, *self._histories.values()):
                own = [partition_of(asset, partitions) == partition for asset in history.assets]
                history.keep_assets(np.array(own, bool))
            for asset in self._tracker.episodes.keys() - set(self._tracker.history.assets):
                del self._tracker.episodes[asset]

    @classmethod
    async def recall(
        cls, store: Store, active: Active, partition: int, cursors: Cursors
    ) -> "Memory":
        saved = [
            msgspec.msgpack.decode(x, type=Checkpoint) for x in await store.checkpoints(partition)
        ]
        memory, cursor = cls(active, partition, saved), cursors.saved
        while cursor != cursors.scored and (
            entries := await store.scored(partition, cursor, cursors.scored, REPLAY_ENTRIES)
        ):
            while entries:
                intake = read_entries(entries, active.reader, partition, cursor)
                memory.take_in(intake)
                cursor, entries = intake.last, entries[len(intake.entries) :]
        memory._threshold, rules = active.threshold, active.settings.rules
        memory._tracker = Tracker(active.model, active.threshold, rules, memory._tracker.to_bytes())
        return memory

    def take_in(self, intake: Intake) -> Findings:
        model, batch, arrivals = self._active.model, intake.batch, intake.arrivals()
        seconds = seconds_of(batch.meta["time"])
        seconds = np.where(np.isnan(seconds), arrivals, seconds)
        scores = model.score_batch(batch, self._threshold, self._histories[model.id], seconds)
        tops = scores.flagged_sensors()
        incidents = self._tracker.update(scores, tops, seconds, arrivals)
        comparison = self._compare(scores, seconds)
        if intake.reset is not None:
            for history in self._histories.values():
                history.forget(intake.reset)
        self._kept_bytes += intake.size
        return Findings(scores, tops, arrivals, incidents, comparison)

    def silences(self, now: float) -> list[Incident]:
        """`now` is by Redis's clock, and every entry before it has been taken in."""
        if time.monotonic() - self._started < self._tracker.silence:
            return []  # the silence may have been the service's own
        incidents = self._tracker.sweep(now)
        self._must_save |= bool(incidents)  # no replay would open them again
        return incidents

    def checkpoint(self, due: bool) -> bytes:
        """What to send with the next commit: a checkpoint, or else nothing."""
        if not (self._must_save or self._kept_bytes > (0 if due else MOST_KEPT_BYTES)):
            return b""
        self._kept_bytes, self._must_save = 0, False
        histories = {model: history.to_bytes() for model, history in self._histories.items()}
        rules, incidents = self._active.settings.rules, self._tracker.to_bytes()
        return msgspec.msgpack.encode(Checkpoint(self._threshold, rules, histories, incidents))

    def _compare(self, scores: Scores, seconds: Floats) -> list[int]:
        shadow, batch = self._active.shadow, scores.batch
        if shadow is None or not len(batch):
            return [0, 0, 0, 0]
        values = batch.values[:, [scores.model.sensors.index(name) for name in shadow.sensors]]
        batch = screened(values, batch.meta, shadow.manifest, batch.rejected)
        threshold, history = self._active.settings.resolve(shadow)[0], self._histories[shadow.id]
        cases = (
            scores.is_anomaly
            + 2 * shadow.score_batch(batch, threshold, history, seconds).is_anomaly
        )
        counts: list[int] = np.bincount(cases[~np.isnan(scores.score)], minlength=4).tolist()
        return counts


def _history_for(model: Model, saved: list[Checkpoint]) -> History:
    """Its own, or else what it can use of the history of the model that was active."""
    parts = (x.histories.get(model.id) or next(iter(x.histories.values())) for x in saved)
    history = History.from_bytes(*parts)
    history.keep_arrays(model.scorer.owns)
    return history
