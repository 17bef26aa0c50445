"""What a worker remembers of its partition's assets, and how that survives the worker.

It is too large for every commit. It goes with one about once a second, the input is trimmed only
then, and a new worker brings the checkpoint up to date by scoring what was kept, in silence.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from latentwatch.batch import Floats, validated
from latentwatch.incidents import Incident, Tracker
from latentwatch.model.attribution import SensorShare
from latentwatch.model.model import Model, Scores
from latentwatch.model.state import History
from latentwatch.streams.keys import partition_of
from latentwatch_service.detector.detector import Active, Detector
from latentwatch_service.storage.settings import Settings
from latentwatch_service.storage.store import Cursors
from latentwatch_service.worker.entries import EntryBatch, read_entries

MOST_KEPT_BYTES = 32 * 2**20  # of input that waits for a checkpoint
REPLAY_ENTRIES = 256
IDLE_SECONDS = 3600  # once no slot is free, assets that have been quiet this long give theirs up


class Checkpoint(msgspec.Struct):
    settings: Settings  # under which the entries after it are judged
    histories: dict[str, bytes]  # by model, the active one first
    incidents: bytes


@dataclass(frozen=True, slots=True)
class Findings:
    scores: Scores
    tops: dict[int, list[SensorShare]]  # of the flagged rows
    seconds: Floats  # each record's own time, or else its arrival
    arrivals: Floats
    incidents: list[Incident]
    comparison: list[int]  # records flagged by neither model, the active, the shadow, and both


class Memory:
    def __init__(self, active: Active, saved: list[Checkpoint]) -> None:
        self._active = active
        incidents = (checkpoint.incidents for checkpoint in saved)
        self._tracker = Tracker(active.model, active.threshold, active.settings.rules, *incidents)
        self._histories = {model.id: _history_for(model, saved) for model in active.models}
        self._started, self._kept_bytes, self._must_save = time.monotonic(), 0, True

    @classmethod
    async def recall(
        cls, detector: Detector, active: Active, partition: int, cursors: Cursors
    ) -> "Memory":
        store, cursor = detector.store, cursors.saved
        saved = [
            msgspec.msgpack.decode(x, type=Checkpoint) for x in await store.checkpoints(partition)
        ]
        if saved and cursor != cursors.scored:
            # Judged as it was then, or the incidents would differ from those that were written.
            then = await detector.as_it_was(saved[0].settings) or active
            replay = cls(then, saved)
            while entries := await store.scored(partition, cursor, cursors.scored, REPLAY_ENTRIES):
                while entries:
                    entry_batch = read_entries(entries, then.reader, partition, cursor)
                    replay.take_in(entry_batch)
                    cursor, entries = entry_batch.last, entries[len(entry_batch.entries) :]
            saved = [replay._snapshot()]
        memory, partitions = cls(active, saved), active.settings.partitions
        if any(checkpoint.settings.partitions != partitions for checkpoint in saved):
            memory._keep(lambda asset: partition_of(asset, partitions) == partition)
        return memory

    def take_in(self, entry_batch: EntryBatch) -> Findings:
        model, batch, arrivals = self._active.model, entry_batch.batch, entry_batch.arrivals()
        seconds = model.seconds(batch)
        seconds = np.where(np.isnan(seconds), arrivals, seconds)
        scores = model.score_batch(
            batch, self._active.threshold, self._histories[model.id], seconds
        )
        tops = scores.flagged_sensors()
        incidents = self._tracker.update(scores, tops, seconds, arrivals)
        comparison = self._compare(scores, seconds)
        if entry_batch.reset is not None:
            for history in self._histories.values():
                history.forget(entry_batch.reset)
        self._kept_bytes += entry_batch.size
        return Findings(scores, tops, seconds, arrivals, incidents, comparison)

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
        if len(self._tracker.history) >= self._active.model.scorer.max_assets:
            idle = self._tracker.idle_assets(IDLE_SECONDS)
            if idle and not self._active.model.manifest.conditioning.asset_baseline:
                self._keep(lambda asset: asset not in idle)
        return msgspec.msgpack.encode(self._snapshot())

    def _snapshot(self) -> Checkpoint:
        histories = {model: history.to_bytes() for model, history in self._histories.items()}
        return Checkpoint(self._active.settings, histories, self._tracker.to_bytes())

    def _keep(self, wanted: Callable[[str], bool]) -> None:
        for history in (self._tracker.history, *self._histories.values()):
            history.keep_assets(wanted)
        episodes = self._tracker.episodes
        self._tracker.episodes = {asset: episodes[asset] for asset in filter(wanted, episodes)}

    def _compare(self, scores: Scores, seconds: Floats) -> list[int]:
        shadow, batch = self._active.shadow, scores.batch
        if shadow is None or not len(batch):
            return [0, 0, 0, 0]
        values = batch.values[:, [scores.model.sensors.index(name) for name in shadow.sensors]]
        batch = validated(values, batch.meta, shadow.manifest, batch.rejected)
        threshold, history = self._active.settings.resolve(shadow)[0], self._histories[shadow.id]
        by_shadow = shadow.score_batch(batch, threshold, history, seconds).is_anomaly
        cases = scores.is_anomaly + 2 * by_shadow
        counts: list[int] = np.bincount(cases[~np.isnan(scores.score)], minlength=4).tolist()
        return counts


def _history_for(model: Model, saved: list[Checkpoint]) -> History:
    """Its own, or else what it can use of the history of the model that was active."""
    parts = (x.histories.get(model.id) or next(iter(x.histories.values())) for x in saved)
    history = History.from_bytes(*parts)
    history.keep_arrays(model.scorer.owns)
    return history
