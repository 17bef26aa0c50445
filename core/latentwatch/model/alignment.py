"""The align stage: make rows of records, and put each after its asset's earlier ones."""

import math
from dataclasses import replace

import numpy as np

from latentwatch.batch import Batch, Floats, Ints, Mask
from latentwatch.feeds.aligned import Aligned, Held
from latentwatch.feeds.clock_changes import CLOCK_CHANGE, follow_clock_changes
from latentwatch.feeds.feeds import Delivery, Feeds, reject_partial
from latentwatch.feeds.holding import Habit
from latentwatch.feeds.merging import Plan
from latentwatch.formats.local_time import Times
from latentwatch.model.manifest import SAMPLED_EVERY, Manifest
from latentwatch.model.timeline import Group, LineClock, Timeline
from latentwatch.runs import Runs, by_slot
from latentwatch.state import History

BROKEN_SPREADS = 1e15  # further than this from its centre, a reading's square may overflow


class ValidRange:
    """A reading outside this range, such as infinity, is *broken*."""

    def __init__(self, manifest: Manifest) -> None:
        centre, reach = np.array(manifest.centre), BROKEN_SPREADS * np.array(manifest.scale)
        reach[[manifest.sensors.index(name) for name in manifest.conditioning.counters]] = np.inf
        reach = np.minimum(reach, np.finfo(np.float32).max)
        self._lowest, self._highest = centre - reach, centre + reach
        self._shared = self._lowest.max(), self._highest.min()

    def broken(self, values: Floats) -> Mask:
        broken: Mask = (values <= self._lowest) | (values >= self._highest)
        return broken

    def holds_all(self, values: Floats) -> bool:
        """Whether no reading is missing or broken. The range that all sensors share is quicker."""
        low, high = self._shared
        if values.min(initial=high) > low and values.max(initial=low) < high:
            return True
        return bool(((values > self._lowest) & (values < self._highest)).all())


class Aligner:
    def __init__(self, manifest: Manifest, prefix: str, max_assets: int, has_history: bool) -> None:
        self.max_assets, self.rate = max_assets, manifest.conditioning.rate
        self._sensors, self._has_history = manifest.sensors, has_history
        self._range, self._is_fleet = ValidRange(manifest), manifest.conditioning.fleet
        still_rows = [SAMPLED_EVERY * samples or math.inf for samples in manifest.stuck_looks]
        spans = [high - low for low, high in manifest.usual_range]
        habits = list(map(Habit, still_rows, manifest.scale, spans))
        self._feeds = Feeds(manifest.sensors, Plan(self.rate, len(manifest.sensors), habits))
        self._clock = LineClock(self.rate, prefix)
        self.feed_state = [CLOCK_CHANGE, *self._feeds.state]  # for any model of its sensors
        self.state = [*self.feed_state, *self._clock.state]

    def align(
        self, batch: Batch, times: Times, history: History, delivery: Delivery
    ) -> tuple[Aligned, list[Group]]:
        """The rows, and the groups in which they are scored."""
        slots = history.assign_slots(batch.assets(), self.max_assets)
        seconds = follow_clock_changes(history, slots, times, delivery.arrivals)
        nameless = history.slot("") if self._is_fleet else -1  # it could be any of the fleet
        aligned = self._feeds.advance(history, batch, seconds, slots, slots == nameless, delivery)
        if not self._has_history:
            return aligned, self._groups_alone(aligned.batch, aligned.held)

        rows, is_complete = self._usable(aligned.batch)
        lines = aligned.slots.copy()
        if len(second := np.flatnonzero(aligned.is_second)):
            lines[second] = history.second_slots(aligned.batch.take(second.tolist()).assets())
        lines[aligned.slots == nameless] = -1
        rows = by_slot(rows, lines)
        alone, known = np.split(rows, [np.searchsorted(lines[rows], 0)])
        timeline = self._timeline(history, aligned, known, lines[known]) if len(known) else None
        return aligned, [
            _group(aligned.batch, aligned.held, own, own_timeline, is_complete)
            for own, own_timeline in ((alone, None), (known, timeline))
            if len(own)
        ]

    def stand_alone(self, batch: Batch) -> tuple[Batch, list[Group]]:
        """With no history, each record is a row, and nothing completes a partial one."""
        batch = reject_partial(batch, self._sensors)
        return batch, self._groups_alone(batch, None)

    def _groups_alone(self, batch: Batch, held: Held | None) -> list[Group]:
        if not batch.rejected and held is None and self._range.holds_all(batch.values):
            values = np.ascontiguousarray(batch.values)
            return [Group(slice(None), values, None, True)] if len(values) else []
        rows, is_complete = self._usable(batch)
        return [_group(batch, held, rows, None, is_complete)] if len(rows) else []

    def _usable(self, batch: Batch) -> tuple[Ints, bool]:
        """The rows that go in a group, and whether the batch is complete.

        Rejected and broken rows must reach neither the history nor the graph, where the effect of
        NaN and infinity differs by device.
        """
        if not batch.rejected and self._range.holds_all(batch.values):
            return np.arange(len(batch)), True
        is_usable = np.logical_not(self._range.broken(batch.values).any(axis=1))
        is_usable[list(batch.rejected)] = False
        return np.flatnonzero(is_usable), False

    def _timeline(self, history: History, aligned: Aligned, rows: Ints, lines: Ints) -> Timeline:
        seconds, arrivals, moves = (
            aligned.seconds[rows],
            aligned.arrivals[rows],
            aligned.advances[rows],
        )
        by_arrival, steps = np.isnan(seconds), aligned.steps[rows]
        runs = Runs(lines, None if moves.all() else moves)
        seconds = np.where(by_arrival, arrivals, seconds)
        timeline = self._clock.advance(history, runs, seconds, steps, by_arrival)
        is_aside = (aligned.is_second | ~aligned.is_live)[rows]
        if not is_aside.any():
            return timeline
        order = np.lexsort((rows, aligned.slots[rows]))
        by_asset = order, Runs(aligned.slots[rows][order], moves[order])
        return replace(timeline, is_aside=is_aside, by_asset=by_asset)


def _group(
    batch: Batch, held: Held | None, rows: Ints, timeline: Timeline | None, is_complete: bool
) -> Group:
    values = batch.values.take(rows, axis=0)
    if held is None:
        return Group(rows, values, timeline, is_complete)
    held = held.take(rows)
    return Group(rows, values, timeline, False, held, held.reach * held.is_held)
