"""Follow every asset's incidents through batches of scores."""

from collections.abc import Callable
from itertools import compress
from operator import itemgetter

import msgspec
import numpy as np

from latentwatch.batch import Floats
from latentwatch.incidents.anomaly import track_anomalies
from latentwatch.incidents.episodes import Episodes, SortedScores
from latentwatch.incidents.sensor_faults import SensorFaults
from latentwatch.incidents.silence import LAST_ARRIVAL, Silence
from latentwatch.incidents.types import Episode, Incident, Rules
from latentwatch.model.attribution import Attribution
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.model.state import History
from latentwatch.runs import Runs, by_slot


class _Saved(msgspec.Struct):
    history: bytes
    episodes: dict[str, dict[str, Episode]]


class Tracker:
    def __init__(self, model: Model, threshold: float, rules: Rules) -> None:
        self.history = History()
        self.episodes = Episodes(self.history, model.id, threshold)
        self.configure(model, threshold, rules)

    def configure(self, model: Model, threshold: float, rules: Rules) -> None:
        """Judge later records by these. Open incidents and timers carry on."""
        self._model, self._rules = model, rules
        self.episodes.model_id, self.episodes.threshold = model.id, threshold
        self.silence = Silence(model.manifest, rules)
        self._sensor_faults = SensorFaults(model.manifest)
        self.history.keep_arrays([*Episodes.state, *Silence.state, *self._sensor_faults.state])

    def update(
        self, scores: Scores, attribution: Attribution, seconds: Floats, arrivals: Floats
    ) -> list[Incident]:
        """The entries that a batch causes, in order. A record with no time goes by its arrival."""
        assets = scores.batch.assets()
        slots = self.history.assign_slots(assets, self._model.aligner.max_assets)
        rows = np.flatnonzero((slots >= 0) & ~np.isnan(scores.score))
        if not len(rows):
            return []
        rows, seconds = by_slot(rows, slots), np.where(np.isnan(seconds), arrivals, seconds)
        batch = SortedScores(scores, assets, seconds, arrivals, rows, Runs(slots[rows]))
        changes = [
            *self.silence.track(batch, self.episodes),
            *track_anomalies(batch, attribution, self.episodes, self._rules),
            *self._sensor_faults.track(batch, self.episodes),
        ]
        return [incident for _, incident in sorted(changes, key=itemgetter(0))]

    def open_silent(self, now: float) -> list[Incident]:
        """Call it once every record that arrived before `now` has been through `update`."""
        return self.silence.open_overdue(self.episodes, now)

    def idle_assets(self, seconds: float) -> set[str]:
        """Assets that can be evicted: no open incident, and idle for `seconds`."""
        arrived = self.history[LAST_ARRIVAL][: len(self.history)]
        idle = arrived < arrived.max(initial=0) - seconds
        return set(compress(self.history.assets, idle.tolist())) - self.episodes.by_asset.keys()

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        self.history.keep_assets(wanted)
        episodes = self.episodes.by_asset
        self.episodes.by_asset = {asset: episodes[asset] for asset in filter(wanted, episodes)}

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(_Saved(self.history.to_bytes(), self.episodes.by_asset))

    def load(self, content: bytes) -> None:
        """Add the assets that `to_bytes` saved."""
        saved = msgspec.msgpack.decode(content, type=_Saved)
        self.history.load(saved.history)
        self.episodes.by_asset |= saved.episodes
