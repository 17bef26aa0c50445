"""The open episodes of every asset, and the incident entries that they write."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from latentwatch.batch import Floats, Ints, Mask
from latentwatch.feeds.aligned import Aligned
from latentwatch.formats.timestamps import format_time
from latentwatch.incidents.types import Episode, Incident, Kind, State, Track
from latentwatch.model.attribution import SensorShare
from latentwatch.model.scores import Scores
from latentwatch.runs import Runs
from latentwatch.state import History, StateArray, storable

Change = tuple[int, Incident]  # an entry, with the row that caused it

# 1 where an episode is open, so that numpy can find those assets.
_OPEN = {x: StateArray(f"{x} episodes", (), np.int16) for x in (*get_args(Kind), "backfill")}
LAST_ALARM = StateArray("last alarm", (2,))  # the start and end of the last closed live anomaly


@dataclass(frozen=True, slots=True)
class SortedScores:
    """A scored batch, with the rows that count for incidents sorted by asset."""

    scores: Scores
    aligned: Aligned
    assets: list[str]  # these three are by row of the batch
    seconds: Floats
    arrivals: Floats
    rows: Ints
    runs: Runs

    @property
    def is_live(self) -> Mask:
        return self.aligned.is_live

    @property
    def steps(self) -> Ints:
        return self.aligned.steps


class Episodes:
    state = (*_OPEN.values(), LAST_ALARM)

    def __init__(self, history: History, model_id: str, threshold: float) -> None:
        self.history, self.model_id, self.threshold = history, model_id, threshold
        self.by_asset: dict[str, dict[str, Episode]] = {}

    def get(self, asset: str, kind: Track) -> Episode | None:
        return self.by_asset.get(asset, {}).get(kind)

    def is_open(self, runs: Runs, kind: Track) -> Mask:
        """For each run, whether its asset has an episode of this kind."""
        is_open: Mask = self.history[_OPEN[kind]][runs.slots] > 0
        return is_open

    def by_slot(self, kind: Kind) -> Mask:
        return self.history[_OPEN[kind]] > 0

    def add(self, asset: str, episode: Episode) -> Episode:
        self.by_asset.setdefault(asset, {})[episode.track] = episode
        self.history[_OPEN[episode.track]][self.history.slot(asset)] = 1
        return episode

    def begin(
        self, batch: SortedScores, row: int, kind: Kind, is_backfill: bool = False
    ) -> Episode:
        assets, started = batch.scores.batch.meta.get("asset"), batch.seconds.item(row)
        asset = storable(assets[row]) if assets else None
        episode = Episode(kind, asset, started, batch.arrivals.item(row), ended=started)
        episode.is_backfill, episode.arrived = is_backfill, episode.salt
        return self.add(batch.assets[row], episode)

    def remove(self, asset: str, episode: Episode) -> None:
        self.history[_OPEN[episode.track]][self.history.slot(asset)] = 0
        del self.by_asset[asset][episode.track]
        if not self.by_asset[asset]:
            del self.by_asset[asset]

    def change(
        self,
        batch: SortedScores,
        row: int,
        episode: Episode,
        state: State,
        top_sensors: list[SensorShare] | None = None,
    ) -> Change:
        """Write the entry for a change that a record caused. Closing removes the episode."""
        entry, scores = self.write_entry(episode, state, batch.seconds.item(row)), batch.scores
        ids = scores.batch.meta.get("id")
        entry.id, entry.score = ids[row] if ids else None, scores.score.item(row)
        entry.reconstruction_error = scores.reconstruction_error.item(row)
        entry.top_sensors = top_sensors or episode.top_sensors
        if state == "closed":
            if episode.track == "anomaly":
                self.history[LAST_ALARM][self.history.slot(batch.assets[row])] = (
                    episode.start,
                    episode.ended,
                )
            self.remove(batch.assets[row], episode)
        return row, entry

    def write_entry(self, episode: Episode, state: State, seconds: float) -> Incident:
        episode.entries += 1
        duration = (episode.ended if state == "closed" else seconds) - episode.start
        return Incident(
            incident_id=episode.id,
            state=state,
            kind=episode.kind,
            event_id=f"{episode.id}-{episode.entries}",
            asset=episode.asset,
            sensors=episode.sensors,
            time=format_time(seconds),
            started=format_time(episode.start),
            duration_seconds=max(duration, 0.0),
            records=episode.records,
            peak=episode.peak or None,
            threshold=self.threshold,
            model=self.model_id,
            top_sensors=[],
        )
