"""Incidents for assets that stop sending.

Only a *live* asset can fall silent: one whose times keep pace with its arrivals, whatever the
offset of its clock. A replay of old data is not live, so its end is no silence. A gap in it is
reported only once the records have gone on from there, since a few may just be stamped ahead.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from latentwatch.batch import Floats, Mask
from latentwatch.feeds.line import SLOW_REACH, keeps_pace
from latentwatch.feeds.ordering import GLITCH_PERIODS
from latentwatch.feeds.types import FAR
from latentwatch.incidents.episodes import Change, Episodes, SortedScores
from latentwatch.incidents.types import Episode, Incident, Rules
from latentwatch.model.manifest import Manifest
from latentwatch.runs import Runs
from latentwatch.state import History, StateArray

SHORTEST_SILENCE = 60.0  # seconds, unless the rules give one
MAX_INTERRUPTIONS = 32

LAST_TIME, LAST_ARRIVAL = StateArray("time"), StateArray("arrived")
LAST_HEARD = StateArray("heard")  # the arrival of an early or late row, which only shows life
FIRST_ARRIVAL, IS_LIVE = StateArray("began"), StateArray("live", (), bool)
DELIVERY = StateArray("delivery", (2,))  # arrival and offset of the latest second's first record
CLOCK_OFFSET = StateArray("clock offset")  # arrival less time, when they last kept pace
PATIENCE = StateArray("patience")  # seconds for which a feed by exception may send nothing
INTERVALS = StateArray("intervals", (2,))  # the last two between its times, newest first


class Interruptions:
    """The periods in which records could not be received. They do not count as silence."""

    def __init__(self) -> None:
        self.periods: list[tuple[float, float]] = []

    def add(self, start: float, end: float) -> None:
        if self.periods and start <= self.periods[-1][1]:
            start = self.periods.pop()[0]
        self.periods = [*self.periods[1 - MAX_INTERRUPTIONS :], (start, end)]

    def between(self, first: Floats, last: Floats | float) -> Floats:
        seconds = np.zeros(len(first))
        for start, end in self.periods:
            seconds += np.maximum(np.minimum(last, end) - np.maximum(first, start), 0)
        return seconds


class Silence:
    state = (
        LAST_TIME,
        LAST_ARRIVAL,
        FIRST_ARRIVAL,
        IS_LIVE,
        DELIVERY,
        CLOCK_OFFSET,
        INTERVALS,
        LAST_HEARD,
        PATIENCE,
    )

    def __init__(self, manifest: Manifest, rules: Rules, interruptions: Interruptions) -> None:
        gap, given = manifest.conditioning.max_gap, rules.silent_seconds
        period = manifest.conditioning.period or math.inf
        by_model = max(gap, SHORTEST_SILENCE) if gap else math.inf
        self.seconds = by_model if given is None else given or math.inf
        self._slow = max(SLOW_REACH * period, (gap or 0) / 2)  # seconds between records
        if manifest.conditioning.counters:  # which are not watched at any slower rate
            self._slow = manifest.conditioning.rate.longest
        self._glitch = GLITCH_PERIODS * manifest.conditioning.rate.period  # seconds
        self._interruptions, self._is_given = interruptions, given is not None

    def track(
        self, batch: SortedScores, episodes: Episodes, counts: Counter[str]
    ) -> Iterator[Change]:
        """Close the incidents of assets that are back, and report the gaps between records."""
        rows, runs, history = batch.rows, batch.runs, episodes.history
        seconds, arrivals = batch.seconds[rows], batch.arrivals[rows]
        earlier = runs.advance_last(seconds, history[LAST_TIME])
        arrived = runs.advance_last(arrivals, history[LAST_ARRIVAL])
        is_open = episodes.is_open(runs, "silent")
        if self.seconds == self._slow == math.inf and not is_open.any():
            return
        live = self._advance_live(runs, history, seconds, arrivals, arrived)
        was_live = runs.advance_last(live, history[IS_LIVE])
        # The step from a replay to live records, or of a clock that is put forward, is no gap.
        same_clock = np.where(seconds == arrivals, was_live, live == was_live) & (arrived != 0)
        same_clock &= (seconds - earlier < FAR) & ~batch.aligned.is_filled[rows]
        intervals = np.where(same_clock, seconds - earlier, 0)
        last = runs.advance_held(intervals, intervals > 0, history[INTERVALS][:, 0])
        usual = _usual(last, runs.advance_held(last, intervals > 0, history[INTERVALS][:, 1]))
        is_slow = np.minimum(intervals, usual) > min(self._slow, self.seconds)
        counts["slow"] += int(np.sum(is_slow & (batch.aligned.patience[rows] == 0)))
        intervals -= self._interruptions.between(arrived, arrivals)
        patience = runs.advance_last(batch.aligned.patience[rows], history[PATIENCE])
        gaps = (intervals > self._limit(usual, patience)) & (usual > 0)
        for place in np.flatnonzero(gaps | (runs.is_first & is_open[runs.run])).tolist():
            row = rows.item(place)
            episode = episodes.get(batch.assets[row], "silent")
            if episode and not episode.unconfirmed:
                episode.ended = seconds.item(place)
                yield episodes.change(batch, row, episode, "closed")
                continue
            later = range(place, runs.lasts[runs.run[place]] + 1)
            if episode:
                yield from self._confirm(batch, episodes, episode, later, gaps)
            if gaps[place]:
                episode = self._gap(batch, episodes, row, earlier.item(place))
                waited = batch.aligned.arrivals[row] - arrived[place]  # NaN in a file
                if keeps_pace(episode.ended - episode.started, waited):
                    yield from ((row, x) for x in _report(episodes, batch.assets[row], episode))
                else:
                    yield from self._confirm(batch, episodes, episode, later[1:], gaps)

    def report_gaps(self, episodes: Episodes, now: float) -> list[Incident]:
        """The entries of the unconfirmed gaps that no record has come to decide."""
        return [
            entry
            for asset, own in list(episodes.by_asset.items())
            if (gap := own.get("silent")) and gap.unconfirmed and not self._may_wait(gap, now)
            for entry in _report(episodes, asset, gap)
        ]

    def overdue(self, history: History, now: float, at_least: float = 0) -> Mask:
        """By slot, whether nothing has arrived for too long."""
        arrived = np.maximum(history[LAST_ARRIVAL], history[LAST_HEARD])[: len(history)]
        intervals = history[INTERVALS]
        idle = now - arrived - self._interruptions.between(arrived, now)
        limit = self._limit(_usual(*intervals[: len(history)].T), history[PATIENCE][: len(history)])
        overdue: Mask = idle > (
            np.maximum(limit, at_least) if self.seconds < math.inf else at_least
        )
        return overdue

    def open_overdue(self, episodes: Episodes, now: float) -> list[Incident]:
        """Open an incident for each live asset that is overdue."""
        history, known = episodes.history, len(episodes.history)
        incidents = self.report_gaps(episodes, now)
        if self.seconds == math.inf:
            return incidents
        overdue = history[IS_LIVE][:known] & self.overdue(history, now)
        slots = np.flatnonzero(overdue & ~episodes.by_slot("silent")[:known]).tolist()
        assets = history.assets if slots else []
        for slot in slots:
            started, arrived = history[LAST_TIME].item(slot), history[LAST_ARRIVAL].item(slot)
            episode = Episode("silent", assets[slot] or None, started, arrived)
            episodes.add(assets[slot], episode)
            incidents.append(episodes.write_entry(episode, "opened", started + self.seconds))
        return incidents

    def _gap(self, batch: SortedScores, episodes: Episodes, row: int, started: float) -> Episode:
        """An episode for the gap before a row, which holds its entries back."""
        gap = episodes.begin(batch, row, "silent")
        gap.started = started
        opened = episodes.write_entry(gap, "opened", started + self.seconds)
        _, closed = episodes.change(batch, row, gap, "closed")
        gap.unconfirmed, gap.entries = [opened, closed], 0
        return episodes.add(batch.assets[row], gap)

    def _confirm(
        self, batch: SortedScores, episodes: Episodes, gap: Episode, places: range, gaps: Mask
    ) -> Iterator[Change]:
        """Report a gap once its line has gone on. Forget it if the line steps back instead."""
        for place in places:
            row = batch.rows.item(place)
            asset, passed = batch.assets[row], batch.seconds.item(row) - gap.ended
            if (
                gaps[place]
                or passed >= self._glitch
                or not self._may_wait(gap, batch.arrivals[row])
            ):
                yield from ((row, entry) for entry in _report(episodes, asset, gap))
                return
            if passed < 0:
                episodes.remove(asset, gap)
                return

    def _may_wait(self, gap: Episode, now: float) -> bool:
        return now - gap.arrived < self.seconds < math.inf

    def _advance_live(
        self, runs: Runs, history: History, seconds: Floats, arrivals: Floats, arrived: Floats
    ) -> Mask:
        began, offsets = history[FIRST_ARRIVAL], arrivals - seconds
        is_start = (arrived == 0) | (np.abs(arrivals - arrived) > FAR)
        began = np.where(is_start, arrivals, runs.advance_held(arrivals, is_start, began))
        # Records that arrive in the same second are one delivery. It keeps pace if its first
        # record is about as old as that of the delivery before.
        is_first = np.floor(arrivals) != np.floor(arrived)
        before = runs.advance_held(np.c_[arrivals, offsets], is_first, history[DELIVERY])
        waited = arrivals - before[:, 0]
        in_step = keeps_pace(waited, waited - (offsets - before[:, 1]))
        in_step &= is_first & (before[:, 0] != 0)
        clock = runs.advance_held(offsets, in_step, history[CLOCK_OFFSET])
        on_time = in_step | (np.minimum(np.abs(offsets), np.abs(offsets - clock)) < self.seconds)
        # Records with no time of their own are live once they have kept coming for a while.
        lasted = arrivals - began >= self.seconds
        live: Mask = np.where(offsets == 0, lasted, on_time)
        return live

    def _limit(self, usual: Floats, patience: Floats) -> Floats:
        """An asset that always pauses for longer than the rule allows is slow, and not silent."""
        if self._is_given:
            return np.where(usual > self.seconds, SLOW_REACH * usual, self.seconds)
        return np.maximum(np.maximum(SLOW_REACH * usual, patience), self.seconds)


def _report(episodes: Episodes, asset: str, gap: Episode) -> list[Incident]:
    episodes.remove(asset, gap)
    return gap.unconfirmed


def _usual(last: Floats, before_last: Floats) -> Floats:
    """The shorter of two intervals, so that one gap does not count. 0 if neither is known."""
    return np.where(before_last > 0, np.minimum(last, before_last), last)
