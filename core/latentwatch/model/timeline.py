"""Where each row stands among its line's earlier rows, for the stages that use the recent past."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latentwatch.batch import Floats, Ints, Mask
from latentwatch.feeds.aligned import Held
from latentwatch.feeds.line import SLOW_REACH
from latentwatch.feeds.types import Rate
from latentwatch.runs import Runs
from latentwatch.state import History, StateArray


@dataclass(frozen=True, slots=True)
class Timeline:
    """The arrays are by row, and the rows are sorted by line."""

    history: History
    runs: Runs
    pauses: Floats  # seconds since the row before; NaN if unknown
    ages: Ints  # the rows since the last gap
    steps: Ints  # the periods that it stands for
    stretch: Floats  # how many times as old as in training the last two rows are; at least 1
    is_aside: Mask | bool = False  # a stray, or on a line that began beside another
    is_cold: Mask | bool = False  # its baselines are not known yet
    by_asset: tuple[Ints, Runs] | None = None  # the same rows by asset, if any has two lines

    def part(self, rows: slice) -> "Timeline":
        """For scoring, which must take the parts in order."""
        runs = self.runs
        own = Runs(runs.slots[runs.run[rows]], None if runs.moves is None else runs.moves[rows])
        columns = self.pauses[rows], self.ages[rows], self.steps[rows], self.stretch[rows]
        is_cold = np.broadcast_to(self.is_cold, len(self.ages))[rows]
        return Timeline(self.history, own, *columns, is_cold=is_cold)


@dataclass(frozen=True, slots=True)
class Group:
    """Rows of a batch that are scored together: those with history, or those without."""

    rows: Ints | slice
    values: Floats
    timeline: Timeline | None
    is_complete: bool  # known to hold no NaN
    held: Held | None = None
    reach: Floats | None = None  # how far each true value may be, if any is held or rounded
    rounded: dict[str, int] | None = None  # by sensor, the readings that surely are

    def parts(self, most: int) -> Iterator["Group"]:
        """Of at most so many rows each, if it has history. They score as the whole does."""
        if self.timeline is None or isinstance(self.rows, slice) or len(self.rows) <= most:
            yield self
            return
        for start in range(0, len(self.rows), most):
            own = slice(start, start + most)
            yield Group(
                self.rows[own],
                self.values[own],
                self.timeline.part(own),
                self.is_complete,
                self.held and Held(self.held.is_held[own], self.held.reach[own]),
                None if self.reach is None else self.reach[own],
            )


class LineClock:
    """Keeps each line's last time, and counts its rows since the last gap."""

    def __init__(self, rate: Rate, prefix: str = "") -> None:
        self._rate = rate
        self.state = (
            StateArray(f"{prefix}time"),
            StateArray(f"{prefix}age", (), int),
            StateArray(f"{prefix}pause"),
        )

    def advance(
        self, history: History, runs: Runs, seconds: Floats, steps: Ints, by_arrival: Mask | bool
    ) -> Timeline:
        """Arrivals are uneven, so a row that goes by one is aged only if the feed stays slow."""
        rate, (last_time, age, last_pause) = self._rate, map(history.__getitem__, self.state)
        pauses = seconds - runs.advance_last(seconds, last_time)
        before = runs.advance_last(pauses, last_pause)
        is_gap = (pauses < 0) | (
            pauses > np.maximum(rate.max_gap, SLOW_REACH * rate.period * steps)
        )
        ages = runs.advance_count(is_gap, age)
        ages[is_gap] = 0
        spans = np.where(by_arrival, np.minimum(pauses, before), (pauses + before) / 2)
        is_late = np.where(by_arrival, spans, np.maximum(pauses, before)) > rate.longest
        stretch = np.where(is_late, np.maximum(spans / rate.period, 1), 1)
        return Timeline(history, runs, pauses, ages, steps, stretch)
