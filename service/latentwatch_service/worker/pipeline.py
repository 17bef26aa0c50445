"""One partition's pipeline: the stages that files share, with a shadow model and the settings."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from latentwatch.batch import Batch, Floats, Ints, asset_names, validated
from latentwatch.feeds.aligned import Aligned
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.local_time import Times
from latentwatch.formats.records import combine
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.pipeline import Pipeline
from latentwatch.state import History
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
    model: Model
    aligned: Aligned
    rows: Ints  # those of `aligned` that get a verdict: all but the echoes
    scores: Scores  # of those rows
    incidents: list[Incident]
    comparison: dict[str, int] | None  # rows by who flagged them; None if the shadow failed
    unreadable_times: list[object]
    rounded: Counter[str]  # readings, by sensor

    @property
    def arrivals(self) -> Floats:
        return self.aligned.arrivals[self.rows]

    @property
    def seconds(self) -> Floats:
        """Each row's own time, or else its arrival."""
        own = self.aligned.seconds[self.rows]
        return np.where(np.isnan(own), self.arrivals, own)


class PartitionPipeline:
    def __init__(self, loaded: LoadedSettings) -> None:
        self.loaded = loaded
        self.tracker = Tracker(loaded.model, loaded.threshold, loaded.settings.rules)
        self.histories = {model.id: History() for model in loaded.models}  # the active one first
        self.changed: set[str] = set()  # assets, since the last checkpoint
        self.evicted: set[str] = set()  # likewise

    def run(self, batch: Batch, delivery: Delivery) -> Result:
        model, cells = self.loaded.model, batch.meta["time"]
        times = model.times(batch)
        self.changed.update(batch.assets())
        stages = Pipeline(model, self.loaded.threshold, self.tracker, self.histories[model.id])
        aligned, scores, incidents, rounded = stages.run(batch, times, delivery)
        self.changed.update(aligned.batch.take(list(aligned.origins)).assets())
        untimed = np.flatnonzero(np.isnan(times.seconds)).tolist() if any(cells) else []
        unreadable: list[object] = [cells[row] for row in untimed if cells[row]]
        rows = np.flatnonzero(~aligned.is_echo)
        scores = scores.by_record(rows if len(rows) < len(scores) else None)
        comparison = self._compare(scores, aligned, rows)
        return Result(model, aligned, rows, scores, incidents, comparison, unreadable, rounded)

    async def apply_control(self, entries: Sequence[Entry], detector: Detector) -> Result | None:
        """Call it before each batch, because a control message is always the first of a batch.

        Returns the rows that it had to end first, since their state goes.
        """
        message, run = control_message(entries[0]) if entries else None, detector.worker_threads.run
        if isinstance(message, ResetAsset):
            ended = await run(self._end_rows, Delivery(ending=[message.asset]))
            self.changed.add(message.asset)
            for history in self.histories.values():
                history.reset([message.asset])
            return ended
        if not message:
            return None
        loaded = await detector.load(message, self.loaded.models)
        is_alike = loaded.model.sensors == self.loaded.model.sensors
        ended_all = None if is_alike else await run(self._end_rows, Delivery(now=math.inf))
        await run(self.configure, loaded)
        return ended_all

    def configure(self, loaded: LoadedSettings) -> None:
        before = next(iter(self.histories.values()))
        self.loaded = loaded
        self.tracker.configure(loaded.model, loaded.threshold, loaded.settings.rules)
        self.histories = {model.id: self._history_for(model) for model in loaded.models}
        if (history := self.histories[loaded.model.id]) is not before:  # a shadow sees only rows
            history.adopt(before, loaded.model.aligner.feed_state)

    def tick(self, now: float) -> tuple[list[Incident], bool]:
        """What time alone causes, and whether that changed any state.

        `now` is by Redis's clock, and every entry before it has been run.
        """
        silent, ended = self.tracker.open_silent(now), self.tracker.end_backfills(now)
        self.changed.update(asset_names([x.asset for x in silent], len(silent)), ended)
        return [*silent, *chain(*ended.values())], bool(silent or ended)

    def evict_for(self, batch: Batch, now: float) -> tuple[list[str], Result | None]:
        """Evict dead assets if a batch's new ones need their slots.

        Returns them, with the rows that had to end and the entries that close their incidents.
        """
        model, tracker = self.loaded.model, self.tracker
        free = model.aligner.max_assets - len(tracker.history)
        assets = set(batch.assets()) if len(batch) > max(free, 0) else set()
        new = sum(asset not in tracker.history for asset in assets)
        if not new or new <= free:
            return [], None
        at_least = IDLE_SECONDS if tracker.silence.seconds == math.inf else 0
        if model.manifest.conditioning.asset_baseline:
            at_least = BASELINE_IDLE_SECONDS
        dead = (asset for asset in tracker.dead_assets(now, at_least) if asset not in assets)
        evicted = list(islice(dead, max(new - free, int(EVICTED_SHARE * len(tracker.history)))))
        if not evicted:
            return [], None
        unscored = [x for x in self.assets() if x not in tracker.history and x not in assets]
        leaving = [*evicted, *unscored]
        ended = self._end_rows(Delivery(ending=leaving))
        for asset in filter(tracker.history.__contains__, leaving):
            ended.incidents.extend(tracker.close_incidents(asset, now))
        gone = set(leaving)
        self.evicted |= gone
        self.keep_assets(lambda asset: asset not in gone)
        return evicted, ended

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

    def _end_rows(self, delivery: Delivery) -> Result:
        return self.run(combine([], self.loaded.model.manifest), delivery)

    def _history_for(self, model: Model) -> History:
        """A new model starts with what it can use of the active model's history."""
        history = self.histories.get(model.id)
        if history is None:
            history, active = History(), next(iter(self.histories.values()))
            history.load(active.to_bytes(active.assets))
        history.keep_arrays(model.state)
        return history

    def _compare(self, scores: Scores, aligned: Aligned, rows: Ints) -> dict[str, int] | None:
        shadow, batch = self.loaded.shadow, scores.batch
        if shadow is None or not len(batch):
            return {}
        threshold, history = self.loaded.settings.resolve(shadow)[0], self.histories[shadow.id]
        try:
            values = batch.values[:, list(map(self.loaded.model.sensors.index, shadow.sensors))]
            batch = validated(values, batch.meta, shadow.manifest, batch.rejected)
            times, arrivals = Times(aligned.seconds[rows]), aligned.arrivals[rows]
            by_shadow = shadow.score_batch(batch, threshold, history, times, arrivals).is_anomaly
        except Exception:  # a model on trial must never stop the active one
            log.debug("The shadow model failed", exc_info=True)
            return None
        cases = (scores.is_anomaly + 2 * by_shadow)[~np.isnan(scores.score)]
        return dict(zip(COMPARISON_CASES, np.bincount(cases, minlength=4).tolist(), strict=True))
