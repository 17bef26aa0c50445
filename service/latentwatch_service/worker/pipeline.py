"""One partition's pipeline: the stages that files share, with a shadow model and the settings."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from latentwatch.batch import Floats, validated
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.model.state import History
from latentwatch.pipeline import Pipeline
from latentwatch_service.detector.detector import Detector, LoadedSettings
from latentwatch_service.storage.control import ResetAsset
from latentwatch_service.storage.partition import Entry
from latentwatch_service.storage.store import COMPARISON_CASES
from latentwatch_service.worker.entries import EntryBatch, control_message

IDLE_SECONDS = 3600  # once no slot is free, assets that have been idle this long are evicted


@dataclass(frozen=True, slots=True)
class Result:
    scores: Scores
    seconds: Floats  # each record's own time, or else its arrival
    incidents: list[Incident]
    comparison: dict[str, int]  # records, by which of the active and the shadow model flagged them


class PartitionPipeline:
    def __init__(self, loaded: LoadedSettings) -> None:
        self.loaded = loaded
        self.tracker = Tracker(loaded.model, loaded.threshold, loaded.settings.rules)
        self.histories = {model.id: History() for model in loaded.models}  # the active one first
        self._started = time.monotonic()

    def run(self, entry_batch: EntryBatch) -> Result:
        model, batch, arrivals = self.loaded.model, entry_batch.batch, entry_batch.arrivals
        seconds = model.seconds(batch)
        seconds = np.where(np.isnan(seconds), arrivals, seconds)
        stages = Pipeline(model, self.loaded.threshold, self.tracker, self.histories[model.id])
        scores, incidents = stages.run(batch, seconds, arrivals)
        return Result(scores, seconds, incidents, self._compare(scores, seconds))

    async def apply_control(self, entries: Sequence[Entry], detector: Detector) -> None:
        """Call it before each batch, because a control message is always the first of a batch."""
        message = control_message(entries[0]) if entries else None
        if isinstance(message, ResetAsset):
            for history in self.histories.values():
                history.reset(message.asset)
        elif message:
            self.configure(await detector.load(message, self.loaded.models))

    def configure(self, loaded: LoadedSettings) -> None:
        self.loaded = loaded
        self.tracker.configure(loaded.model, loaded.threshold, loaded.settings.rules)
        self.histories = {model.id: self._history_for(model) for model in loaded.models}

    def open_silent(self, now: float) -> list[Incident]:
        """`now` is by Redis's clock, and every entry before it has been run."""
        if time.monotonic() - self._started < self.tracker.silence.seconds:
            return []  # the service itself may have been down
        return self.tracker.open_silent(now)

    def evict_idle(self) -> None:
        model = self.loaded.model
        is_full = len(self.tracker.history) >= model.aligner.max_assets
        if is_full and not model.manifest.conditioning.asset_baseline:
            idle = self.tracker.idle_assets(IDLE_SECONDS)
            self.keep_assets(lambda asset: asset not in idle)

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        self.tracker.keep_assets(wanted)
        for history in self.histories.values():
            history.keep_assets(wanted)

    def _history_for(self, model: Model) -> History:
        """A new model starts with what it can use of the active model's history."""
        history = self.histories.get(model.id)
        if history is None:
            history = History()
            history.load(next(iter(self.histories.values())).to_bytes())
        history.keep_arrays(model.state)
        return history

    def _compare(self, scores: Scores, seconds: Floats) -> dict[str, int]:
        shadow, batch = self.loaded.shadow, scores.batch
        if shadow is None or not len(batch):
            return {}
        values = batch.values[:, list(map(self.loaded.model.sensors.index, shadow.sensors))]
        batch = validated(values, batch.meta, shadow.manifest, batch.rejected)
        threshold, history = self.loaded.settings.resolve(shadow)[0], self.histories[shadow.id]
        by_shadow = shadow.score_batch(batch, threshold, history, seconds).is_anomaly
        cases = (scores.is_anomaly + 2 * by_shadow)[~np.isnan(scores.score)]
        return dict(zip(COMPARISON_CASES, np.bincount(cases, minlength=4).tolist(), strict=True))
