"""Incidents for assets that stop sending. A replay of old data is not live, so its end is none."""

import math
from collections.abc import Iterator

import numpy as np

from latentwatch.incidents.episodes import Change, Episodes, SortedScores
from latentwatch.incidents.types import Episode, Incident, Rules
from latentwatch.model.manifest import Manifest
from latentwatch.model.state import StateArray

SHORTEST_SILENCE = 60.0  # seconds, unless the rules give one

LAST_TIME, LAST_ARRIVAL = StateArray("time"), StateArray("arrived")
FIRST_ARRIVAL, IS_LIVE = StateArray("began"), StateArray("live", (), bool)


class Silence:
    state = LAST_TIME, LAST_ARRIVAL, FIRST_ARRIVAL, IS_LIVE

    def __init__(self, manifest: Manifest, rules: Rules) -> None:
        gap, given = manifest.conditioning.max_gap, rules.silent_seconds
        by_model = max(gap, SHORTEST_SILENCE) if gap else math.inf
        self.seconds = by_model if given is None else given or math.inf

    def track(self, batch: SortedScores, episodes: Episodes) -> Iterator[Change]:
        """Close the incidents of assets that are back, and report the gaps between records."""
        rows, runs, history, limit = batch.rows, batch.runs, episodes.history, self.seconds
        is_open = episodes.is_open(runs, "silent")
        if limit == math.inf and not is_open.any():
            history[LAST_TIME][runs.slots] = batch.seconds[rows[runs.lasts]]
            history[LAST_ARRIVAL][runs.slots] = batch.arrivals[rows[runs.lasts]]
            return
        seconds, arrivals, began = batch.seconds[rows], batch.arrivals[rows], history[FIRST_ARRIVAL]
        began[runs.slots] = np.where(began[runs.slots], began[runs.slots], arrivals[runs.firsts])
        # Records with no time of their own are live once they have kept coming for a while.
        lasted = arrivals - began[runs.slots][runs.run] >= limit
        live = np.where(seconds == arrivals, lasted, np.abs(arrivals - seconds) < limit)
        earlier = runs.advance_last(seconds, history[LAST_TIME])
        arrived = runs.advance_last(arrivals, history[LAST_ARRIVAL])
        was_live = runs.advance_last(live, history[IS_LIVE])
        same_clock = np.where(seconds == arrivals, was_live, live == was_live)
        gaps = (seconds - earlier > limit) & (arrived != 0) & same_clock
        for place in np.flatnonzero(gaps | (runs.is_first & is_open[runs.run])).tolist():
            row = rows.item(place)
            episode = episodes.get(batch.assets[row], "silent")
            if episode is None:
                episode = episodes.begin(batch, row, "silent")
                episode.started = earlier.item(place)
                yield row, episodes.write_entry(episode, "opened", episode.started + limit)
            episode.ended = seconds.item(place)
            yield episodes.change(batch, row, episode, "closed")

    def open_overdue(self, episodes: Episodes, now: float) -> list[Incident]:
        """Open an incident for each live asset from which nothing has arrived for too long."""
        history, known = episodes.history, len(episodes.history)
        overdue = history[IS_LIVE][:known] & (now - history[LAST_ARRIVAL][:known] > self.seconds)
        incidents, assets = [], history.assets if overdue.any() else []
        for slot in np.flatnonzero(overdue).tolist():
            if not episodes.get(asset := assets[slot], "silent"):
                started, arrived = history[LAST_TIME].item(slot), history[LAST_ARRIVAL].item(slot)
                episode = episodes.add(asset, Episode("silent", asset or None, started, arrived))
                incidents.append(episodes.write_entry(episode, "opened", started + self.seconds))
        return incidents
