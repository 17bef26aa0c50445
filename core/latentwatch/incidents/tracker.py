"""Follow every asset's incidents through batches of scores."""

from collections import Counter
from collections.abc import Callable, Collection
from operator import itemgetter

import msgspec
import numpy as np

from latentwatch.batch import Floats, Mask
from latentwatch.feeds.aligned import Aligned
from latentwatch.incidents.anomaly import end_backfills, track_anomalies
from latentwatch.incidents.episodes import Change, Episodes, SortedScores
from latentwatch.incidents.sensor_faults import SensorFaults
from latentwatch.incidents.silence import (
    IS_LIVE,
    LAST_ARRIVAL,
    LAST_HEARD,
    LAST_TIME,
    SHORTEST_SILENCE,
    Interruptions,
    Silence,
)
from latentwatch.incidents.types import Episode, Incident, Rules
from latentwatch.model.attribution import Attribution
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.runs import Runs, by_slot
from latentwatch.state import History


class _Saved(msgspec.Struct):
    history: bytes
    episodes: dict[str, dict[str, Episode]]
    interruptions: list[tuple[float, float]] = []


class Tracker:
    def __init__(self, model: Model, threshold: float, rules: Rules) -> None:
        self.history, self.interruptions = History(), Interruptions()
        self.counts = Counter[str]()  # of records: "slow", and "unwatched" for want of a slot
        self.episodes = Episodes(self.history, model.id, threshold)
        self.configure(model, threshold, rules)

    def configure(self, model: Model, threshold: float, rules: Rules) -> None:
        """Judge later records by these. Open incidents and timers carry on."""
        self._model, self._rules = model, rules
        self._margin = model.manifest.conditioning.max_gap or SHORTEST_SILENCE
        self.episodes.model_id, self.episodes.threshold = model.id, threshold
        self.silence = Silence(model.manifest, rules, self.interruptions)
        self._sensor_faults = SensorFaults(model.manifest)
        self.history.keep_arrays([*Episodes.state, *Silence.state, *self._sensor_faults.state])

    def update(
        self, scores: Scores, attribution: Attribution, aligned: Aligned, arrivals: Floats
    ) -> list[Incident]:
        """The entries that a batch causes, in order. A row with no time goes by its arrival."""
        assets, aligner = scores.batch.assets(), self._model.aligner
        slots = self.history.assign_slots(assets, aligner.max_assets)
        is_watched = (slots >= 0) & ~np.isnan(scores.score)
        self.counts["unwatched"] += len(scores) - len(scores.rejected) - int(is_watched.sum())
        seconds = np.where(np.isnan(aligned.seconds), arrivals, aligned.seconds)

        def sort(chosen: Mask) -> SortedScores | None:
            if not len(rows := by_slot(np.flatnonzero(chosen), slots)):
                return None
            runs = Runs(slots[rows])
            return SortedScores(scores, aligned, assets, seconds, arrivals, rows, runs)

        advancing = live = sort(is_watched & aligned.advances)
        if (others := is_watched & ~(aligned.advances & aligned.is_live)).any():
            live, others = sort(is_watched & ~others), others & ~aligned.is_echo
            np.fmax.at(self.history[LAST_HEARD], slots[others], aligned.arrivals[others])
        episodes, changes = self.episodes, list[Change]()
        if live:
            changes += self.silence.track(live, episodes, self.counts)
        if advancing:
            changes += track_anomalies(advancing, attribution, episodes, self._rules, self._margin)
        if live:
            changes += self._sensor_faults.track(live, episodes)
        return [incident for _, incident in sorted(changes, key=itemgetter(0))]

    def open_silent(self, now: float) -> list[Incident]:
        """Call it once every record that arrived before `now` has been through `update`."""
        return self.silence.open_overdue(self.episodes, now)

    def end_backfills(self, now: float) -> dict[str, list[Incident]]:
        """Likewise. Gives the entries of each asset whose backfill has stopped during a fault."""
        idle_since = now - max(self._margin, SHORTEST_SILENCE)
        return end_backfills(self.episodes, idle_since, self._margin)

    def count_watched(self) -> int:
        """The live assets; or all, if there is no rule by which to tell them."""
        live = self.history[IS_LIVE] & ~self.episodes.by_slot("silent")
        return len(self.history) if self.silence.seconds == np.inf else int(live.sum())

    def dead_assets(self, now: float, at_least: float) -> list[str]:
        """The assets that are overdue and idle for `at_least` seconds, longest idle first."""
        slots = np.flatnonzero(self.silence.overdue(self.history, now, at_least))
        assets = self.history.assets if len(slots) else []
        return [assets[x] for x in slots[np.argsort(self.history[LAST_ARRIVAL][slots])].tolist()]

    def close_incidents(self, asset: str, now: float) -> list[Incident]:
        """End an asset's episodes without a record."""
        slot, entries = self.history.slot(asset), []
        by_its_clock = (
            now + self.history[LAST_TIME].item(slot) - self.history[LAST_ARRIVAL].item(slot)
        )
        for episode in list(self.episodes.by_asset.get(asset, {}).values()):
            self.episodes.remove(asset, episode)
            if episode.entries:
                episode.ended = episode.ended or by_its_clock
                entries.append(self.episodes.write_entry(episode, "closed", by_its_clock))
        return entries

    def reset(self, assets: Collection[str]) -> None:
        """Forget all about these assets, and write no entry."""
        self.history.reset(assets)
        for asset in assets:
            self.episodes.by_asset.pop(asset, None)

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        self.history.keep_assets(wanted)
        episodes = self.episodes.by_asset
        self.episodes.by_asset = {asset: episodes[asset] for asset in filter(wanted, episodes)}

    def to_bytes(self, assets: Collection[str]) -> bytes:
        episodes = self.episodes.by_asset
        own = {asset: episodes[asset] for asset in assets if asset in episodes}
        saved = _Saved(self.history.to_bytes(assets), own, self.interruptions.periods)
        return msgspec.msgpack.encode(saved)

    def load(self, content: bytes) -> list[str]:
        """Add the assets that `to_bytes` saved, replacing any that are known. Returns them."""
        saved = msgspec.msgpack.decode(content, type=_Saved)
        assets = self.history.load(saved.history)
        for asset in assets:
            self.episodes.by_asset.pop(asset, None)
        self.episodes.by_asset |= saved.episodes
        self.interruptions.periods = saved.interruptions
        return assets
