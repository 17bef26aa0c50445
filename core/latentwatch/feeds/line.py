"""A line: a run of one asset's records whose times follow each other."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from latentwatch.batch import is_absent
from latentwatch.feeds.holding import Tag
from latentwatch.feeds.merging import Merger, Plan
from latentwatch.feeds.trial import Trial
from latentwatch.feeds.types import Rate, Record, Row

SLOW_REACH = 3  # a slow feed's next record comes within this many of its usual intervals
PACE_TOLERANCE = 0.3  # times keep pace with arrivals if their steps differ by less than this share
ON_TIME_SECONDS = 60.0  # at least: the most that a right clock differs from the arrivals


class Line(msgspec.Struct, array_like=True):
    newest: float = math.nan  # the time of its latest record
    arrival: float = math.nan  # of that record
    last_row: float = math.nan  # the time of its latest row
    advanced: float = math.nan  # and of the latest that advanced the state
    pause: float = 0.0  # before that one
    usual: float = 0.0  # the shorter of the last two pauses
    began: float = math.nan  # the time of its first record, or of the first after its last gap
    whole: bytes = b""  # its latest readings, while it has no merger
    merger: Merger | None = None
    is_filling: bool = False  # records came for the pause before its next row
    is_replay: bool = False  # it goes over the leading line from the start, which has paused
    trial: Trial | None = None  # for a while after its merger has gone

    def reaches(self, time: float, rate: Rate) -> bool:
        return 0 < time - self.newest <= max(rate.max_gap, SLOW_REACH * self.usual)

    def is_at(self, record: Record, plan: Plan) -> bool:
        """Whether a record is of the same moment as the latest."""
        period = self.merger.period(plan) if self.merger else plan.rate.period
        is_in_parts = record.is_partial or (self.merger and self.merger.is_holding)
        return 0 <= self.newest - record.time <= (period if is_in_parts else 0)

    def is_contradicted_by(self, record: Record, rate: Rate) -> bool:
        """Whether its clock has been right, and a record claims to be from the future."""
        tolerance = max(ON_TIME_SECONDS, rate.max_gap)
        return abs(self.newest - self.arrival) < tolerance < record.time - record.arrival

    def add(self, record: Record, plan: Plan, seen: int) -> Iterator[Row]:
        """The rows that a record gives or ends. `seen` is the number of its asset's records."""
        if self.merger is None and (
            record.is_partial or record.unchanged or self._lacked(record, plan)
        ):
            self.merger, self.trial = self._new_merger(plan), None
        elif self.trial:
            self.merger = self.trial.add(record, plan)
            if self.merger or self.trial.left <= 0:
                self.trial = None
        if not (math.isnan(record.time) or record.time < self.newest):
            if not record.time - self.newest <= plan.rate.max_gap:
                self.began = record.time
            self.newest, self.arrival = record.time, record.arrival
        if self.merger is None:
            self._keep(record, plan)
            yield Row(record, [record.index])
            return
        yield from self.merger.add(record, plan, seen)
        if self.merger.credit <= 0 and self.merger.first is None:
            self.trial = Trial(self.merger.tags)
            self.whole, self.merger = np.array([x.value for x in self.merger.tags]).tobytes(), None
            self._keep(record, plan)

    def _keep(self, record: Record, plan: Plan) -> None:
        """Remember a whole record, and the settings that it leaves out. Partial ones may follow."""
        if isinstance(record.readings, bytes) and not (record.has_absent and self.whole):
            self.whole = record.readings
            return
        values = record.values(plan.width).copy()
        unsent = plan.settings[is_absent(values)[plan.settings]]
        values[unsent] = np.frombuffer(self.whole)[unsent]
        self.whole = values.tobytes()

    def _lacked(self, record: Record, plan: Plan) -> bool:
        """Whether the last record was of the same moment, and had the other half of the sensors."""
        if not (
            record.has_absent and self.whole and record.time - self.newest < plan.rate.period / 2
        ):
            return False
        differ = is_absent(np.frombuffer(self.whole)) != is_absent(record.values(plan.width))
        differ[plan.settings] = True
        return bool(differ.all())

    def _new_merger(self, plan: Plan) -> Merger:
        merger = Merger([Tag() for _ in range(plan.width)], arrival=self.arrival)
        for place, value in Record(math.nan, math.nan, -1, self.whole).cells().items():
            merger.tags[place].report(value)
        if self.whole and not math.isnan(self.newest):
            merger.start = self.newest
            merger.named = set(np.flatnonzero(~is_absent(np.frombuffer(self.whole))).tolist())
            merger.named -= set(plan.settings.tolist())
        return merger

    def pace(self, row: Row, rate: Rate) -> None:
        """Decide whether a row advances the state: about once a period, however many come."""
        time = row.first.time
        if math.isnan(time):
            if not row.first.is_partial:
                row.advances = True
                return
            time = row.first.arrival
        pause, interval, self.last_row = time - self.advanced, time - self.last_row, time
        if pause == 0:  # a clock that is coarser than the feed
            row.advances = row.is_full or math.isnan(row.first.time)
        else:
            is_early = (
                interval < rate.shortest and -rate.period < pause < rate.period - interval / 2
            )
            row.advances = not is_early
        if row.advances:
            self.advanced = time
            if pause > 0:
                self.pause, self.usual = pause, min(pause, self.pause)
        row.is_replay = self.is_replay
        row.usual, row.is_filled, self.is_filling = self.usual, self.is_filling, False


def keeps_pace(passed: Any, by_other_clock: Any) -> Any:
    """Whether about as many seconds have passed by another clock. It takes numbers or arrays."""
    return abs(passed - by_other_clock) < PACE_TOLERANCE * passed
