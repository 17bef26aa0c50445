"""The rule for anomalies: on-delay, off-delay, deadband and re-alarm, one record at a time."""

import numpy as np

from latentwatch.incidents.types import Episode, Rules, State
from latentwatch.model.attribution import SensorShare
from latentwatch.model.state import Ints, Mask, Runs

SETTLING = 10  # records after an alarm, in which a fault may still grow and spread
PEAK_KEPT = 0.995  # of the recent peak, with each record
CLEAR_LEAD = 0.5  # of the blame


def streaks(flags: Mask, runs: Runs, rules: Rules) -> Ints:
    """Where flags in a row begin that open an incident, or that may go on in the next batch."""
    places = np.flatnonzero(flags)
    begins = np.flatnonzero((np.diff(places, prepend=-2) > 1) | runs.is_first[places])
    starts, lengths = places[begins], np.diff(begins, append=len(places))
    matters: Mask = (lengths >= rules.on_delay) | (starts + lengths > runs.lasts[runs.run[starts]])
    return starts[matters]


def flagged(episode: Episode, score: float, top: list[SensorShare], rules: Rules) -> State | None:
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


def unflagged(episode: Episode, score: float, threshold: float, rules: Rules) -> bool:
    """Whether the episode is over."""
    episode.surprising = 0
    episode.calm = episode.calm + 1 if score <= (1 - rules.deadband) * threshold else 0
    return not episode.entries or episode.calm >= rules.off_delay
