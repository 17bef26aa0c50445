"""Merge an asset's partial records into one row for each period."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from latentwatch.batch import Ints, readings_needed
from latentwatch.feeds import holding
from latentwatch.feeds.holding import Habit, Tag
from latentwatch.feeds.types import Rate, Record, Row

QUIET = 0.6  # of a period with no record, after which the next period has begun
MIN_WAIT, USUAL_WAIT = 2.0, 5.0  # seconds from a row's last record until it is scored unfinished
CREDIT, MAX_CREDIT = 50, 1000  # other records for which each partial one keeps values held
PATIENCE, MAX_PATIENCE = 10, 500  # times a feed's longest quiet; and at most this many periods
YOUNG = 20  # records, in which one partial record already counts as often
LAG_BREAK, LAG_PERIODS = 20, 100  # stragglers keep coming: with no such break, for so many periods


@dataclass(frozen=True)
class Plan:
    rate: Rate
    width: int
    habits: Sequence[Habit] | None = None  # None if there is no model yet

    @cached_property
    def settings(self) -> Ints:
        """The sensors that mostly stand still. A feed by exception may send them only once."""
        return np.flatnonzero([habit.still_rows == math.inf for habit in self.habits or ()])


class Merger(msgspec.Struct, array_like=True):
    """It exists only while some of an asset's recent records are partial, or sent by exception."""

    tags: list[Tag]
    is_holding: bool = False  # an absent key means "unchanged", and not "missing"
    credit: int = 0
    shortest: float = math.inf  # seconds between two reports of a tag
    spread: float = 0.0  # the longest wait between two records of one period
    longest_quiet: float = 0.0  # seconds from one row to the next, where it sends by exception
    newest: float = -math.inf  # the latest record's time and arrival
    arrival: float = 0.0
    start: float = -math.inf  # the time of the open row, or else of the last
    sent: int = 0  # readings in the last row
    first: Record | None = None  # of the open row
    records: int = 0
    members: list[int] = []
    cells: dict[int, float] = {}
    named: set[int] = set()  # the sensors that have been sent for this period
    lagging: tuple[float, float] = (-math.inf, -math.inf)  # since when, and until, stragglers came

    def add(self, record: Record, plan: Plan, seen: int) -> Iterator[Row]:
        """The rows that it ends. `seen` is the number of the asset's records so far."""
        is_timed, cells = not math.isnan(record.time), record.cells()
        names = [*cells, *record.unchanged] if record.unchanged else cells
        time, period = record.time if is_timed else record.arrival, self.period(plan)
        completes = abs(time - self.start) < period / 2 and self.named.isdisjoint(names)
        if completes:
            self.spread = max(self.spread, record.arrival - self.arrival)
        is_holding = bool(record.unchanged) or (self.is_holding and self.credit > 1)
        stands_alone = not record.is_partial and (record.is_scored or not (is_holding and is_timed))
        if self.first and (stands_alone or self._has_ended(record, names, time, period)):
            yield self.close(plan)
        is_in_parts = record.is_partial or record.unchanged or (completes and is_timed)
        if is_in_parts or (
            record.has_absent and holding.are_sent_by_exception(self.tags, plan.habits)
        ):
            self.is_holding |= self.credit > 0 or seen < YOUNG or bool(record.unchanged)
            self.credit = min(self.credit + CREDIT, MAX_CREDIT)
        else:
            self.credit -= 1
            self.is_holding &= self.credit > 0
        if self.first is None:
            self._note_quiet(time - self.start, plan)
            self.first, self.start, self.newest, self.named = record, time, time, set()
        self.newest, self.arrival = max(self.newest, time), record.arrival
        self.records += 1
        if record.index >= 0:
            self.members.append(record.index)
        self.hold(cells, record.time)
        self.named.update(names)
        if stands_alone or len(self.named) == plan.width:
            yield self.close(plan, is_full=True)

    def has(self, record: Record) -> bool:
        """Whether each reading of a partial record is its tag's latest, with the same time."""
        cells = record.cells()
        return bool(cells) and all(
            self.tags[at].time == record.time and self.cells.get(at, self.tags[at].value) == value
            for at, value in cells.items()
        )

    def has_passed(self, record: Record, plan: Plan) -> bool:
        """Whether a record is of a period before that of the latest row."""
        return record.time < self.start - QUIET * self.period(plan)

    def note_straggler(self, plan: Plan) -> bool:
        """Note that a record came after its row. Returns whether such records keep coming."""
        (since, until), period = self.lagging, self.period(plan)
        if self.start - until > LAG_BREAK * period:
            since = self.start
        self.lagging = since, self.start
        return self.start - since >= LAG_PERIODS * period

    def hold(self, cells: dict[int, float], time: float) -> bool:
        """Take the readings that are their tags' newest. Returns whether all were."""
        are_newest = True
        for place, value in cells.items():
            tag = self.tags[place]
            if time < tag.time:
                are_newest = False
                continue
            if 0 < time - tag.time < self.shortest:
                self.shortest = time - tag.time
            self.cells[place], tag.time = value, time
        return are_newest

    def close(self, plan: Plan, is_full: bool = False) -> Row:
        assert self.first
        holding.update(self.tags, self.cells, self.named)
        row = Row(self.first, self.members, is_merged=self.records > 1, is_full=is_full)
        if self.is_holding:
            row.values = holding.held_values(self.tags, plan.habits)
            row.held = [not tag.fresh for tag in self.tags]
            row.reach = list(map(Tag.reach, self.tags, plan.habits or ()))
            row.patience = min(PATIENCE * self.longest_quiet, MAX_PATIENCE * plan.rate.period)
        else:
            row.values = [self.cells.get(place, math.nan) for place in range(plan.width)]
        self.sent = len(self.cells)
        self.first, self.records, self.members, self.cells = None, 0, [], {}
        return row

    def preview(self, plan: Plan) -> Row:
        """The open row as it stands. Nothing changes."""
        return msgspec.structs.replace(self, tags=list(map(copy.copy, self.tags))).close(plan)

    def period(self, plan: Plan) -> float:
        """The model's, or the feed's if that is slower."""
        is_slower = plan.rate.longest < self.shortest < math.inf
        return self.shortest if is_slower else plan.rate.period

    def deadline(self, plan: Plan) -> float:
        """When the open row is scored unfinished. NaN in a file, whose end decides."""
        wait = min(max(USUAL_WAIT, 3 * self.spread), self.period(plan) * QUIET)
        return self.arrival + max(wait, MIN_WAIT)

    def lacks_readings(self, plan: Plan) -> bool:
        """Whether the open row, as it stands, holds too little for a score."""
        known = sum(tag.reports > 0 for tag in self.tags) if self.is_holding else len(self.cells)
        return known < readings_needed(plan.width)

    def _has_ended(self, record: Record, names: Iterable[int], time: float, period: float) -> bool:
        """Whether a record is too late for the open row."""
        later = time - self.start
        if later > 0.999 * period or time - self.newest > QUIET * period:
            return True
        may_be_next = later >= period / 2 or math.isnan(record.time)
        return may_be_next and not self.named.isdisjoint(names)

    def _note_quiet(self, seconds: float, plan: Plan) -> None:
        """An outage teaches nothing, and nor does a feed that polls all its tags."""
        is_usual = not self.longest_quiet or seconds <= PATIENCE * self.longest_quiet
        if is_usual and self.longest_quiet < seconds < math.inf and 0 < self.sent < plan.width / 2:
            self.longest_quiet = seconds
