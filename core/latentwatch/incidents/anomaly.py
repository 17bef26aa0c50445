"""Anomaly incidents: on-delay, off-delay, deadband and re-alarm.

Numpy finds the few rows that can change an incident, and only those are visited one by one. The
rows of a backfill have an episode of their own, which gives no second incident for the same fault.
"""

from collections.abc import Iterator

import numpy as np

from latentwatch.batch import Ints, Mask
from latentwatch.feeds.types import FAR
from latentwatch.incidents.episodes import LAST_ALARM, Change, Episodes, SortedScores
from latentwatch.incidents.types import Episode, Incident, Rules, State
from latentwatch.model.attribution import Attribution, SensorShare

SETTLING = 10  # periods after an alarm, in which a fault may still grow and spread
PEAK_KEPT = 0.995  # of the recent peak, with each record
LEVEL_KEPT, FADING = 0.95, 0.5  # the same of a shorter memory; and the share of it that is a fall
CLEAR_LEAD = 0.5  # of the blame
BURST_DELAYS = 5  # off-delays for which a backfill may pause in the middle of a fault
MIN_FLAGGED, MIN_CALM = 3, 5  # records that the on- and off-delay take, however slow the feed


def track_anomalies(
    batch: SortedScores, attribution: Attribution, episodes: Episodes, rules: Rules, margin: float
) -> Iterator[Change]:
    """Faults that lie within `margin` seconds of each other are one."""
    if not len(attribution.rows) and not episodes.by_asset:
        return
    rows, runs, scores, flagged = batch.rows, batch.runs, batch.scores, attribution.by_row
    ongoing = runs.firsts[episodes.is_open(runs, "anomaly") | episodes.is_open(runs, "backfill")]
    starts, place = np.union1d(ongoing, _streaks(batch, rules)), -1
    for start, last in zip(starts.tolist(), runs.lasts[runs.run[starts]].tolist(), strict=True):
        if start <= place:
            continue  # it is part of an episode that began earlier
        asset = batch.assets[rows.item(start)]
        live, backfill = episodes.get(asset, "anomaly"), episodes.get(asset, "backfill")
        for place in range(start, last + 1):
            score, is_live = scores.score.item(row := rows.item(place)), batch.is_live.item(row)
            if backfill:
                backfill.idle = (backfill.idle + 1) * is_live
                if not is_live:
                    backfill.arrived = batch.arrivals.item(row)
                elif backfill.idle >= rules.off_delay * (1 if backfill.calm else BURST_DELAYS):
                    yield from ((row, x) for x in _end_backfill(episodes, asset, backfill, margin))
            episode = live if is_live else backfill
            if row in flagged:
                episode = episode or episodes.begin(batch, row, "anomaly", not is_live)
                episode.extend_to(batch.seconds.item(row), margin)
                state = _add_flagged(episode, score, flagged[row], batch.steps.item(row), rules)
                if state and not (
                    state == "opened"
                    and _is_known(
                        episodes, asset, episode, batch.aligned.is_replay.item(row), margin
                    )
                ):
                    yield episodes.change(batch, row, episode, state, flagged[row])
            elif episode and _add_unflagged(
                episode, score, scores.threshold, batch.steps.item(row), rules
            ):
                yield from ((row, x) for x in _late_opening(episodes, episode, margin))
                if episode.entries:
                    yield episodes.change(batch, row, episode, "closed")
                else:
                    episodes.remove(asset, episode)
            own = episodes.by_asset.get(asset, {})
            live, backfill = own.get("anomaly"), own.get("backfill")
            if not (live or backfill):
                break


def end_backfills(
    episodes: Episodes, idle_since: float, margin: float
) -> dict[str, list[Incident]]:
    """End the episodes of the backfills that have stopped during a fault."""
    return {
        asset: _end_backfill(episodes, asset, own["backfill"], margin)
        for asset, own in list(episodes.by_asset.items())
        if "backfill" in own and own["backfill"].arrived < idle_since
    }


def _end_backfill(
    episodes: Episodes, asset: str, episode: Episode, margin: float
) -> list[Incident]:
    entries = _late_opening(episodes, episode, margin)
    if episode.entries:
        entries.append(episodes.write_entry(episode, "closed", episode.ended))
        entries[-1].top_sensors = episode.top_sensors
    episodes.remove(asset, episode)
    return entries


def _streaks(batch: SortedScores, rules: Rules) -> Ints:
    """The starts of the streaks of flags that are long enough to open, or may continue later."""
    runs, places = batch.runs, np.flatnonzero(batch.scores.is_anomaly[batch.rows])
    if not batch.is_live.all():
        return places
    begins = np.flatnonzero((np.diff(places, prepend=-2) > 1) | runs.is_first[places])
    starts, lengths = places[begins], np.diff(begins, append=len(places))
    periods = np.add.reduceat(batch.steps[batch.rows[places]], begins)
    matters: Mask = (periods >= rules.on_delay) | (starts + lengths > runs.lasts[runs.run[starts]])
    return starts[matters]


def _add_flagged(
    episode: Episode, score: float, top: list[SensorShare], steps: int, rules: Rules
) -> State | None:
    """Returns the incident's new state, if this record changes it."""
    has_settled = _has_lasted(episode.since_alarm, episode.since_alarm_periods, SETTLING)
    episode.records += 1
    episode.periods += steps
    episode.calm = episode.calm_periods = 0
    episode.since_alarm += 1
    episode.since_alarm_periods += steps
    if score > episode.peak:
        episode.peak, episode.top_sensors = score, top
    leader = top[0]
    jumps = score > rules.realarm_factor * episode.recent_peak
    # A score takes a while to fall after a fault has ended, and no sensor is to blame for that.
    episode.level = max(LEVEL_KEPT * episode.level, score)
    is_new = leader.share > CLEAR_LEAD and leader.name not in episode.leaders
    is_new &= score > FADING * episode.level
    state: State | None = None
    if episode.entries and has_settled and (jumps or is_new):
        episode.surprising += 1
        episode.surprising_periods += steps
        if not _has_lasted(episode.surprising, episode.surprising_periods, rules.on_delay):
            return None
        state = "realarmed"
    elif not episode.is_alarm and _has_lasted(episode.records, episode.periods, rules.on_delay):
        state = "opened"
    episode.surprising = episode.surprising_periods = 0
    episode.recent_peak = max(PEAK_KEPT * episode.recent_peak, score)
    if is_new:
        episode.leaders.add(leader.name)
    if state:
        episode.since_alarm = episode.since_alarm_periods = 0
    return state


def _add_unflagged(
    episode: Episode, score: float, threshold: float, steps: int, rules: Rules
) -> bool:
    """Returns whether this record ends the episode."""
    is_calm = score <= (1 - rules.deadband) * threshold
    episode.surprising = episode.surprising_periods = 0
    episode.calm = (episode.calm + 1) * is_calm
    episode.calm_periods = (episode.calm_periods + steps) * is_calm
    has_lasted = _has_lasted(episode.calm, episode.calm_periods, rules.off_delay, MIN_CALM)
    return not episode.is_alarm or has_lasted


def _has_lasted(records: int, periods: int, delay: int, at_least: int = MIN_FLAGGED) -> bool:
    """Whether a streak fills a delay. In a slower feed, it still takes `at_least` records."""
    return records >= delay or (periods >= delay and records >= at_least)


def _is_known(
    episodes: Episodes, asset: str, episode: Episode, is_replay: bool, margin: float
) -> bool:
    """Whether an episode's alarm is withheld, since the asset's other line may have raised it.

    A backfill's fault then waits for its end, which shows if it ran into the live one. A live fault
    takes over the incident of a backfill that runs into it.
    """
    other = episodes.get(asset, "anomaly" if episode.is_backfill else "backfill")
    if episode.is_backfill:
        last_start, last_end = episodes.history[LAST_ALARM][episodes.history.slot(asset)].tolist()
        if other and other.entries:
            episode.withheld_for = other.start
        elif last_end and episode.start <= last_end and not is_replay:
            episode.withheld_for = last_start
        return episode.is_alarm
    if not (other and other.entries and _joins(other, episode.started, margin)):
        return False
    episodes.remove(asset, episode)
    episodes.remove(asset, other)
    other.is_backfill, other.calm = False, 0
    other.extend_to(episode.ended, margin)
    other.records += episode.records
    episodes.add(asset, other)
    return True


def _late_opening(episodes: Episodes, episode: Episode, margin: float) -> list[Incident]:
    """The entry that was withheld from an episode that ends, if it was a fault of its own."""
    if episode.withheld_for is None or _joins(episode, episode.withheld_for, margin):
        return []
    entry = episodes.write_entry(episode, "opened", episode.started)
    entry.top_sensors = episode.top_sensors
    return [entry]


def _joins(backfill: Episode, live_start: float, margin: float) -> bool:
    """Times that are very far apart come from a clock that is wrong, and tell nothing."""
    return not margin < live_start - backfill.ended < FAR
