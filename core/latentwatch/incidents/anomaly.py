"""Anomaly incidents: on-delay, off-delay, deadband and re-alarm.

Numpy finds the few rows that can change an incident, and only those are visited one by one.
"""

from collections.abc import Iterator

import numpy as np

from latentwatch.batch import Ints, Mask
from latentwatch.incidents.episodes import Change, Episodes, SortedScores
from latentwatch.incidents.types import Episode, Rules, State
from latentwatch.model.attribution import Attribution, SensorShare
from latentwatch.runs import Runs

SETTLING = 10  # records after an alarm, in which a fault may still grow and spread
PEAK_KEPT = 0.995  # of the recent peak, with each record
CLEAR_LEAD = 0.5  # of the blame


def track_anomalies(
    batch: SortedScores, attribution: Attribution, episodes: Episodes, rules: Rules
) -> Iterator[Change]:
    if not len(attribution.rows) and not episodes.by_asset:
        return
    rows, runs, scores, flagged = batch.rows, batch.runs, batch.scores, attribution.by_row
    ongoing = runs.firsts[episodes.is_open(runs, "anomaly")]
    starts, place = np.union1d(ongoing, _streaks(scores.is_anomaly[rows], runs, rules)), -1
    for start, last in zip(starts.tolist(), runs.lasts[runs.run[starts]].tolist(), strict=True):
        if start <= place:
            continue  # it is part of an episode that began earlier
        asset = batch.assets[first := rows.item(start)]
        episode = episodes.get(asset, "anomaly") or episodes.begin(batch, first, "anomaly")
        for place in range(start, last + 1):
            score = scores.score.item(row := rows.item(place))
            if row in flagged:
                episode.ended = batch.seconds.item(row)
                if state := _add_flagged(episode, score, flagged[row], rules):
                    yield episodes.change(batch, row, episode, state, flagged[row])
            elif _add_unflagged(episode, score, scores.threshold, rules):
                if episode.entries:
                    yield episodes.change(batch, row, episode, "closed")
                else:
                    episodes.remove(asset, episode)
                break


def _streaks(flags: Mask, runs: Runs, rules: Rules) -> Ints:
    """The starts of the streaks of flags that are long enough to open, or may continue later."""
    places = np.flatnonzero(flags)
    begins = np.flatnonzero((np.diff(places, prepend=-2) > 1) | runs.is_first[places])
    starts, lengths = places[begins], np.diff(begins, append=len(places))
    matters: Mask = (lengths >= rules.on_delay) | (starts + lengths > runs.lasts[runs.run[starts]])
    return starts[matters]


def _add_flagged(
    episode: Episode, score: float, top: list[SensorShare], rules: Rules
) -> State | None:
    """Returns the incident's new state, if this record changes it."""
    episode.records += 1
    episode.calm = 0
    episode.since_alarm += 1
    if score > episode.peak:
        episode.peak, episode.top_sensors = score, top
    leader = top[0]
    jumps = score > rules.realarm_factor * episode.recent_peak
    is_new = leader.share > CLEAR_LEAD and leader.name not in episode.leaders
    state: State | None = None
    if episode.entries and episode.since_alarm > SETTLING and (jumps or is_new):
        episode.surprising += 1
        if episode.surprising < rules.on_delay:
            return None
        state = "realarmed"
    elif not episode.entries and episode.records >= rules.on_delay:
        state = "opened"
    episode.surprising = 0
    episode.recent_peak = max(PEAK_KEPT * episode.recent_peak, score)
    if is_new:
        episode.leaders.add(leader.name)
    if state:
        episode.since_alarm = 0
    return state


def _add_unflagged(episode: Episode, score: float, threshold: float, rules: Rules) -> bool:
    """Returns whether this record ends the episode."""
    episode.surprising = 0
    episode.calm = episode.calm + 1 if score <= (1 - rules.deadband) * threshold else 0
    return not episode.entries or episode.calm >= rules.off_delay
