"""Follow every asset's incidents through batches of scores.

Numpy finds the few rows that can change an incident, and only those are gone through one by one.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress

import msgspec
import numpy as np

from latentwatch.batch import Floats
from latentwatch.formats.timestamps import format_time
from latentwatch.incidents import anomaly, sensor_faults
from latentwatch.incidents.types import Episode, Incident, Kind, Rules, State
from latentwatch.model.attribution import SensorShare
from latentwatch.model.model import Model, Scores
from latentwatch.model.state import History, Ints, Mask, Runs, by_slot

SHORTEST_SILENCE = 60.0  # seconds, unless the rules give one

_Change = tuple[int, Incident]  # with the row that caused it


@dataclass(frozen=True, slots=True)
class _Seen:
    """A batch's scored rows, sorted by asset."""

    scores: Scores
    assets: list[str]
    seconds: Floats  # by row of the batch, like `arrivals`
    arrivals: Floats
    rows: Ints
    runs: Runs


class _Saved(msgspec.Struct):
    history: bytes
    episodes: dict[str, dict[str, Episode]]


class Tracker:
    def __init__(self, model: Model, threshold: float, rules: Rules, *saved: bytes) -> None:
        """`saved` are from `to_bytes`. Several, of different assets, are merged."""
        self._prefix = hashlib.sha256(repr(model.sensors).encode()).hexdigest()[:12]
        states = [msgspec.msgpack.decode(content, type=_Saved) for content in saved]
        self.history = History.from_bytes(*(state.history for state in states))
        self.history.keep_arrays(lambda name: ":" not in name or name.startswith(self._prefix))
        self.episodes = {asset: own for state in states for asset, own in state.episodes.items()}
        self._model, self._threshold, self._rules = model, threshold, rules
        gap, given = model.manifest.conditioning.max_gap, rules.silent_seconds
        by_model = max(gap, SHORTEST_SILENCE) if gap else math.inf
        self.silence = by_model if given is None else given or math.inf  # seconds
        self._stuck_looks = np.array([looks or 2**31 for looks in model.manifest.stuck_looks])

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(_Saved(self.history.to_bytes(), self.episodes))

    def update(
        self,
        scores: Scores,
        tops: Mapping[int, list[SensorShare]],
        seconds: Floats,
        arrivals: Floats,
    ) -> list[Incident]:
        """`tops` has the flagged rows' sensors. In a file, a record arrives at its own time."""
        assets = scores.batch.assets()
        slots = self.history.slots(assets, self._model.scorer.max_assets)
        rows = np.flatnonzero((slots >= 0) & ~np.isnan(scores.score))
        if not len(rows):
            return []
        rows = by_slot(rows, slots)
        seen = _Seen(scores, assets, seconds, arrivals, rows, Runs(slots[rows]))
        changes = [*self._silences(seen), *self._anomalies(seen, tops), *self._sensors(seen)]
        return [incident for _, incident in sorted(changes, key=lambda change: change[0])]

    def sweep(self, now: float) -> list[Incident]:
        """Open an incident for each live asset from which nothing has arrived for too long."""
        known, array = len(self.history), self.history.array
        overdue = array("live", (), bool)[:known] & (now - array("arrived")[:known] > self.silence)
        incidents, assets = [], self.history.assets if overdue.any() else []
        for slot in np.flatnonzero(overdue).tolist():
            if "silent" not in self.episodes.get(assets[slot], ()):
                started, arrived = float(array("time")[slot]), float(array("arrived")[slot])
                episode = Episode("silent", assets[slot] or None, started, arrived)
                self._hold(assets[slot], episode)
                incidents.append(self._entry(episode, "opened", started + self.silence))
        return incidents

    def idle_assets(self, seconds: float) -> set[str]:
        """Those with no episode, from which nothing has come for so long before the latest."""
        arrived = self.history.array("arrived")[: len(self.history)]
        idle = arrived < arrived.max(initial=0) - seconds
        return set(compress(self.history.assets, idle.tolist())) - self.episodes.keys()

    def _silences(self, seen: _Seen) -> Iterator[_Change]:
        """Old data that is being replayed is not live, so its end is no silence."""
        rows, runs, array = seen.rows, seen.runs, self.history.array
        if self.silence == math.inf and not self._counts("silent")[runs.slots].any():
            array("time")[runs.slots] = seen.seconds[rows[runs.lasts]]
            array("arrived")[runs.slots] = seen.arrivals[rows[runs.lasts]]
            return
        seconds, arrivals = seen.seconds[rows], seen.arrivals[rows]
        began = array("began")
        began[runs.slots] = np.where(began[runs.slots], began[runs.slots], arrivals[runs.firsts])
        # With no time of its own, only a record that keeps coming is known not to be a replay.
        lasted = arrivals - began[runs.slots][runs.run] >= self.silence
        live = np.where(seconds == arrivals, lasted, np.abs(arrivals - seconds) < self.silence)
        earlier = runs.previous(seconds, array("time"))
        arrived = runs.previous(arrivals, array("arrived"))
        was_live = runs.previous(live, array("live", (), bool))
        timed_alike = np.where(seconds == arrivals, was_live, live == was_live)
        gaps = (seconds - earlier > self.silence) & (arrived != 0) & timed_alike
        resumes = runs.is_first & self._holding(runs, "silent")
        for place in np.flatnonzero(gaps | resumes).tolist():
            row = int(rows[place])
            episode = self.episodes.get(seen.assets[row], {}).get("silent")
            if episode is None:
                episode = self._begin(seen, row, "silent")
                episode.started = float(earlier[place])
                yield row, self._entry(episode, "opened", episode.started + self.silence)
            episode.ended = float(seconds[place])
            yield self._change(seen, row, episode, "closed")

    def _anomalies(self, seen: _Seen, tops: Mapping[int, list[SensorShare]]) -> Iterator[_Change]:
        if not tops and not self.episodes:
            return
        rows, runs, place = seen.rows, seen.runs, -1
        held = runs.firsts[self._counts("anomaly")[runs.slots] > 0]
        starts = np.union1d(held, anomaly.streaks(seen.scores.is_anomaly[rows], runs, self._rules))
        for start, last in zip(starts.tolist(), runs.lasts[runs.run[starts]].tolist(), strict=True):
            if start <= place:
                continue  # it is part of an episode that began earlier
            asset = seen.assets[rows.item(start)]
            episode = self.episodes.get(asset, {}).get("anomaly")
            episode = episode or self._begin(seen, rows.item(start), "anomaly")
            for place in range(start, last + 1):
                row = rows.item(place)
                score = seen.scores.score.item(row)
                if row in tops:
                    episode.ended = seen.seconds.item(row)
                    if state := anomaly.flagged(episode, score, tops[row], self._rules):
                        yield self._change(seen, row, episode, state, tops[row])
                elif anomaly.unflagged(episode, score, self._threshold, self._rules):
                    if episode.entries:
                        yield self._change(seen, row, episode, "closed")
                    else:
                        self._end(asset, episode)
                    break

    def _sensors(self, seen: _Seen) -> Iterator[_Change]:
        array, names, prefix = self.history.array, self._model.sensors, self._prefix
        ages = seen.runs.ages(np.zeros(len(seen.rows), bool), array("records", (), int))
        places = np.flatnonzero(ages % sensor_faults.EVERY == 0)
        if not len(places):
            return
        rows, runs = seen.rows[places], Runs(seen.runs.slots[seen.runs.run[places]])
        looks = seen.scores.batch.values[rows]
        last = array(f"{prefix}:look", (len(names),))
        counts = array(f"{prefix}:same", (len(names),), np.int32)
        repeats = sensor_faults.repeats(looks, runs, last, counts)
        held = self._holding(runs, "missing") | self._holding(runs, "stuck")
        if repeats.max() < sensor_faults.MISSING_LOOKS - 1 and not held.any():
            return
        gaps = np.isnan(looks)
        faults: dict[Kind, Mask] = {
            "missing": gaps & (repeats >= sensor_faults.MISSING_LOOKS - 1),
            "stuck": ~gaps & (repeats >= self._stuck_looks),
        }
        for kind, faulty in faults.items():
            differs = (faulty != np.roll(faulty, 1, axis=0)).any(axis=1) & ~runs.is_first
            starts = runs.is_first & (faulty.any(axis=1) | self._holding(runs, kind))
            for look in np.flatnonzero(differs | starts).tolist():
                at_fault = list(compress(names, faulty[look].tolist()))
                yield from self._sensor_change(seen, int(rows[look]), kind, at_fault)

    def _sensor_change(
        self, seen: _Seen, row: int, kind: Kind, faulty: list[str]
    ) -> Iterator[_Change]:
        """A frozen logger is one fault, so an asset's sensors share one incident."""
        episode = self.episodes.get(seen.assets[row], {}).get(kind)
        if episode and not faulty:
            episode.ended = float(seen.seconds[row])
            yield self._change(seen, row, episode, "closed")
        elif faulty and not (episode and set(faulty) <= set(episode.sensors)):
            episode = episode or self._begin(seen, row, kind)
            episode.sensors = list(dict.fromkeys(episode.sensors + faulty))
            yield self._change(seen, row, episode, "realarmed" if episode.entries else "opened")

    def _holding(self, runs: Runs, kind: Kind) -> Mask:
        """The rows whose asset has an episode of this kind."""
        held: Mask = (self._counts(kind)[runs.slots] > 0)[runs.run]
        return held

    def _counts(self, kind: Kind) -> Ints:
        return self.history.array(f"{kind} episodes", (), np.int16)

    def _hold(self, asset: str, episode: Episode) -> None:
        self.episodes.setdefault(asset, {})[episode.kind] = episode
        self._counts(episode.kind)[self.history.slot(asset)] += 1

    def _begin(self, seen: _Seen, row: int, kind: Kind) -> Episode:
        assets, started = seen.scores.batch.meta.get("asset"), float(seen.seconds[row])
        asset = assets[row] if assets else None
        if isinstance(asset, int) and abs(asset) >= 2**63:  # too long for a checkpoint
            asset = str(asset)
        episode = Episode(kind, asset, started, float(seen.arrivals[row]))
        episode.ended = started
        self._hold(seen.assets[row], episode)
        return episode

    def _end(self, asset: str, episode: Episode) -> None:
        self._counts(episode.kind)[self.history.slot(asset)] -= 1
        del self.episodes[asset][episode.kind]
        if not self.episodes[asset]:
            del self.episodes[asset]

    def _change(
        self,
        seen: _Seen,
        row: int,
        episode: Episode,
        state: State,
        top: list[SensorShare] | None = None,
    ) -> _Change:
        entry = self._entry(episode, state, float(seen.seconds[row]))
        ids = seen.scores.batch.meta.get("id")
        entry.id, entry.score = ids[row] if ids else None, float(seen.scores.score[row])
        entry.reconstruction_error = float(seen.scores.reconstruction_error[row])
        entry.top_sensors = top or episode.top_sensors
        if state == "closed":
            self._end(seen.assets[row], episode)
        return row, entry

    def _entry(self, episode: Episode, state: State, seconds: float) -> Incident:
        episode.entries += 1
        duration = (episode.ended if state == "closed" else seconds) - episode.started
        return Incident(
            incident_id=episode.id,
            state=state,
            kind=episode.kind,
            event_id=f"{episode.id}-{episode.entries}",
            asset=episode.asset,
            sensors=episode.sensors,
            time=format_time(seconds),
            started=format_time(episode.started),
            duration_seconds=max(duration, 0.0),
            records=episode.records,
            peak=episode.peak or None,
            threshold=self._threshold,
            model=self._model.id,
            top_sensors=[],
        )
