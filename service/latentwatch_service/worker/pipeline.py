"""One partition's pipeline: the stages that files share, with a shadow model and the settings."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from latentwatch.batch import Batch, Floats, asset_names, validated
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
from latentwatch_service.worker.entries import control_message

log = logging.getLogger("latentwatch")

IDLE_SECONDS = 3600  # before an asset may be evicted, if the model knows no silence
BASELINE_IDLE_SECONDS = 30 * 86_400  # before one with a baseline of its own may be
EVICTED_SHARE = 0.01  # of the slots at once, since each eviction copies all the state


@dataclass(frozen=True, slots=True)
class Result:
    scores: Scores
    seconds: Floats  # each record's own time, or else its arrival
    incidents: list[Incident]
    comparison: dict[str, int] | None  # records by who flagged them; None if the shadow failed
    unreadable_times: list[object]


class PartitionPipeline:
    def __init__(self, loaded: LoadedSettings) -> None:
        self.loaded = loaded
        self.tracker = Tracker(loaded.model, loaded.threshold, loaded.settings.rules)
        self.histories = {model.id: History() for model in loaded.models}  # the active one first
        self.changed: set[str] = set()  # assets, since the last checkpoint
        self.evicted: set[str] = set()  # likewise

    def run(self, batch: Batch, arrivals: Floats) -> Result:
        model, times = self.loaded.model, batch.meta["time"]
        own = model.clock_changes.advance(
            self.histories[model.id], batch, model.times(batch), arrivals
        )
        seconds = np.where(np.isnan(own), arrivals, own)
        self.changed.update(batch.assets())
        stages = Pipeline(model, self.loaded.threshold, self.tracker, self.histories[model.id])
        scores, incidents = stages.run(batch, seconds, arrivals)
        untimed = np.flatnonzero(np.isnan(own)).tolist() if any(times) else []
        unreadable: list[object] = [times[row] for row in untimed if times[row]]
        return Result(scores, seconds, incidents, self._compare(scores, seconds), unreadable)

    async def apply_control(self, entries: Sequence[Entry], detector: Detector) -> None:
        """Call it before each batch, because a control message is always the first of a batch."""
        message = control_message(entries[0]) if entries else None
        if isinstance(message, ResetAsset):
            self.changed.add(message.asset)
            for history in self.histories.values():
                history.reset([message.asset])
        elif message:
            loaded = await detector.load(message, self.loaded.models)
            await detector.worker_threads.run(self.configure, loaded)

    def configure(self, loaded: LoadedSettings) -> None:
        self.loaded = loaded
        self.tracker.configure(loaded.model, loaded.threshold, loaded.settings.rules)
        self.histories = {model.id: self._history_for(model) for model in loaded.models}

    def open_silent(self, now: float) -> list[Incident]:
        """`now` is by Redis's clock, and every entry before it has been run."""
        incidents = self.tracker.open_silent(now)
        self.changed.update(asset_names([x.asset for x in incidents], len(incidents)))
        return incidents

    def evict_for(self, batch: Batch, now: float) -> tuple[list[str], list[Incident]]:
        """Evict dead assets if a batch's new ones need their slots, and close their incidents."""
        model, tracker = self.loaded.model, self.tracker
        free = model.aligner.max_assets - len(tracker.history)
        assets = set(batch.assets()) if len(batch) > max(free, 0) else set()
        new = sum(asset not in tracker.history for asset in assets)
        if not new or new <= free:
            return [], []
        at_least = IDLE_SECONDS if tracker.silence.seconds == math.inf else 0
        if model.manifest.conditioning.asset_baseline:
            at_least = BASELINE_IDLE_SECONDS
        dead = (asset for asset in tracker.dead_assets(now, at_least) if asset not in assets)
        evicted = list(islice(dead, max(new - free, int(EVICTED_SHARE * len(tracker.history)))))
        closed = [entry for asset in evicted for entry in tracker.close_incidents(asset, now)]
        if gone := set(evicted):
            self.evicted |= gone
            self.keep_assets(lambda asset: asset not in gone and asset in tracker.history)
        return evicted, closed

    def assets(self) -> list[str]:
        """All that have any state."""
        histories = (self.tracker.history, *self.histories.values())
        return list(dict.fromkeys(chain.from_iterable(x.assets for x in histories)))

    def knows(self, asset: str) -> bool:
        return asset in self.tracker.history or any(asset in x for x in self.histories.values())

    def reset(self, assets: Collection[str]) -> None:
        self.tracker.reset(assets)
        for history in self.histories.values():
            history.reset(assets)

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        for history in self.histories.values():
            history.keep_assets(wanted)
        self.tracker.keep_assets(wanted)

    def _history_for(self, model: Model) -> History:
        """A new model starts with what it can use of the active model's history."""
        history = self.histories.get(model.id)
        if history is None:
            history, active = History(), next(iter(self.histories.values()))
            history.load(active.to_bytes(active.assets))
        history.keep_arrays(model.state)
        return history

    def _compare(self, scores: Scores, seconds: Floats) -> dict[str, int] | None:
        shadow, batch = self.loaded.shadow, scores.batch
        if shadow is None or not len(batch):
            return {}
        threshold, history = self.loaded.settings.resolve(shadow)[0], self.histories[shadow.id]
        try:
            values = batch.values[:, list(map(self.loaded.model.sensors.index, shadow.sensors))]
            batch = validated(values, batch.meta, shadow.manifest, batch.rejected)
            by_shadow = shadow.score_batch(batch, threshold, history, seconds).is_anomaly
        except Exception:  # a model on trial must never stop the active one
            log.debug("The shadow model failed", exc_info=True)
            return None
        cases = (scores.is_anomaly + 2 * by_shadow)[~np.isnan(scores.score)]
        return dict(zip(COMPARISON_CASES, np.bincount(cases, minlength=4).tolist(), strict=True))
