"""Sort out one asset's records by their own time.

The leading line is the live one. A backfill, or a file that is sent again, goes on a second line
with a state of its own. A record that fits neither is a *stray*, until another one follows it.
"""

import math
import time as clock
from collections import Counter
from collections.abc import Generator, Iterator

import msgspec

from latentwatch.batch import readings_needed
from latentwatch.feeds.holding import Tag
from latentwatch.feeds.line import SLOW_REACH, Line, keeps_pace
from latentwatch.feeds.merging import MIN_WAIT, Merger, Plan
from latentwatch.feeds.types import FAR, Rate, Record, Row

RECENT = 16  # records, among which a repeat is recognised
MAX_STRAYS = 3
STRAY_SECONDS = 60.0  # at least, for which a partial stray waits for a record that follows it
STRAGGLER_PERIODS = 10  # a tag that lags by no more still belongs to the leading line
NEAR = 2.5  # intervals from a stray, within which a record follows it
TAKE_OVER_SECONDS = 60.0  # at least; then a line that keeps pace replaces an idle leading line
STEADY_ROWS = 10  # a tag that has gone unsent for so long is a setting, which a new line shares
GLITCH_PERIODS, TAKE_OVER_PERIODS = 10, 20  # a line that stops so soon gives way to one so long

STRAY = "its time is far from those of its asset's other records, and no others came with it"


class Stray(msgspec.Struct, array_like=True):
    record: Record
    count: int  # of its asset's records, up to it
    newest: float  # the leading line's time then
    is_used: bool = False  # it was scored, or its readings are held
    deadline: float = math.inf  # the arrival at which it is given up. A file's end decides
    is_given_up: bool = False  # it is a dead letter, but a record may still follow its time

    @property
    def is_waiting(self) -> bool:
        return not (self.is_used or self.is_given_up)

    def give_up(self, counts: Counter[str]) -> Row:
        record, self.is_given_up = self.record, True
        counts["late"] += 0 < record.time - self.newest < FAR  # it might have ended a pause
        members = [record.index] * (record.index >= 0)
        return Row(record, members, rejected=STRAY, is_echo=self.is_used)


class Feed(msgspec.Struct, array_like=True):
    lines: list[Line]
    recent: list[int] = []  # a ring of fingerprints
    count: int = 0
    leader: int = 0
    current: int = 0  # the line of the latest record
    since: tuple[float, float] = (math.nan, math.nan)  # the time and arrival at which that began
    strays: list[Stray] = []

    def add(
        self, record: Record, fingerprint: int, plan: Plan, counts: Counter[str]
    ) -> Iterator[Row]:
        """The rows that a record gives or ends, in order."""
        if self._may_be_overdue(record.arrival):  # with or without a tick before it
            yield from self.close(record.arrival, plan, counts)
        if math.isnan(record.time):
            yield from self._append(self.leader, record, plan)
            return
        merger = self.lines[self.current].merger
        if fingerprint in self.recent or (merger and record.is_partial and merger.has(record)):
            counts["repeats"] += 1
            yield from self._without_own_row(self.current, record, plan)
            return
        self.recent[self.count % RECENT] = fingerprint
        self.count += 1
        number = self._line_for(record, plan)
        merger = None if number is None else self.lines[number].merger
        if number is not None and merger and record.is_partial and merger.has_passed(record, plan):
            counts["late"] += 1
            counts["lagging"] += merger.note_straggler(plan)
            merger.hold(record.cells(), record.time)
            yield from self._without_own_row(number, record, plan)
            return
        if number is None and (stray := self._confirmed_by(record, plan.rate)):
            strays = [*self._leading_to(stray), stray]
            number = yield from self._resume_at(strays[0], plan)
            for each in strays:
                yield from self._take_up(number, each, plan)
        leader = self.lines[self.leader]
        if number is None and keeps_pace(
            record.time - leader.newest, record.arrival - leader.arrival
        ):
            number = self.leader  # its arrival confirms the pause
        if number is None:
            yield from self._set_aside(record, plan, counts)
        else:
            yield from self._append(number, record, plan)

    def close(self, now: float, plan: Plan, counts: Counter[str]) -> Iterator[Row]:
        """End the rows and strays whose wait is over. Infinity ends all."""
        mergers = [(x.merger, at) for at, x in enumerate(self.lines) if x.merger and x.merger.first]
        for merger, number in sorted(mergers, key=lambda x: x[0].deadline(plan)):
            if not merger.deadline(plan) >= now:
                yield self._placed(number, merger.close(plan), plan)
        yield from (x.give_up(counts) for x in self.strays if x.is_waiting and x.deadline <= now)

    def previews(self, plan: Plan) -> Iterator[Row]:
        """A verdict for now, for the records of this batch that still wait."""
        for number, line in enumerate(self.lines):
            if line.merger and line.merger.first and line.merger.members:
                row = line.merger.preview(plan)
                row.line, row.is_echo = number, True
                yield row
        for stray in self.strays:
            if stray.record.is_partial and stray.record.index >= 0:
                yield Row(stray.record, [stray.record.index], rejected=STRAY, is_echo=True)

    def deadline(self, plan: Plan) -> float:
        """The first arrival at which an open row or a stray's wait ends; 0 if there is none."""
        waits = [x.merger.deadline(plan) for x in self.lines if x.merger and x.merger.first]
        waits += [stray.deadline for stray in self.strays if stray.is_waiting]
        return min((math.inf if math.isnan(x) else x for x in waits), default=0)

    def waiting(self, plan: Plan) -> Iterator[tuple[Record, bool]]:
        """The records that it keeps from this batch, and whether each may become a dead letter."""
        for merger in filter(None, (line.merger for line in self.lines)):
            if merger.first and merger.first.index >= 0:
                yield merger.first, merger.records == 1 and merger.lacks_readings(plan)
        yield from ((x.record, x.is_waiting) for x in self.strays if x.record.index >= 0)

    def _may_be_overdue(self, now: float) -> bool:
        """A quick test, for each record. It is never true in a file."""
        for line in self.lines:
            if line.merger and now - line.merger.arrival > MIN_WAIT:
                return True
        return bool(self.strays) and not math.isnan(now)

    def _line_for(self, record: Record, plan: Plan) -> int | None:
        time, leader, other = record.time, self.lines[self.leader], 1 - self.leader
        if math.isnan(leader.newest) or leader.reaches(time, plan.rate):
            return self.leader
        if self.lines[self.current].is_at(record, plan):
            return self.current
        if len(self.lines) > 1 and self.lines[other].reaches(time, plan.rate):
            return other
        if leader.is_at(record, plan):
            return self.leader
        if record.is_partial and len(self.lines) > 1 and self.lines[other].is_at(record, plan):
            return other
        is_straggler = (
            record.is_partial
            and leader.merger
            and 0 < leader.newest - time <= STRAGGLER_PERIODS * plan.rate.period
        )
        return self.leader if is_straggler else None

    def _confirmed_by(self, record: Record, rate: Rate) -> Stray | None:
        leader = self.lines[self.leader]
        for stray in reversed(self.strays):
            step, leap = record.time - stray.record.time, stray.record.time - leader.newest
            if 0 < step <= NEAR * max(rate.period, leader.usual):
                return stray
            earliest = -rate.period if record.is_partial else 0
            latest = max(rate.max_gap, SLOW_REACH * leap if leap < FAR else 0)
            if stray.count == self.count - 1 and earliest <= step <= latest:
                return stray
        return None

    def _leading_to(self, stray: Stray) -> list[Stray]:
        """The partial strays from within the pause that a stray ends. They are part of the feed."""
        newest, time = self.lines[self.leader].newest, stray.record.time
        waiting = (x for x in self.strays if x.is_waiting and x.newest == newest)
        within = (x for x in waiting if newest < x.record.time < time < newest + FAR)
        return sorted(within, key=lambda x: x.record.time)

    def _resume_at(self, stray: Stray, plan: Plan) -> Generator[Row, None, int]:
        """The line that goes on from a stray: the one that paused before it, or a new one."""
        time = stray.record.time
        behind = [
            (time - x.newest, at) for at, x in enumerate(self.lines) if 0 < time - x.newest < FAR
        ]
        number = min(behind)[1] if behind else 1 - self.leader
        is_filling = bool(behind) and stray.newest < self.lines[number].newest
        leader = self.lines[self.leader]
        spares_leader = is_filling or leader.is_contradicted_by(stray.record, plan.rate)
        if not behind or (number == self.leader and spares_leader):
            number = 1 - self.leader
            if number < len(self.lines) and (merger := self.lines[number].merger) and merger.first:
                yield self._placed(number, merger.close(plan), plan)
            line = Line(merger=self._held_by_leader(0 if is_filling else STEADY_ROWS))
            line.is_replay = time <= leader.began
            self.lines[number : number + 1] = [line]
        self.lines[number].is_filling = is_filling
        return number

    def _take_up(self, number: int, stray: Stray, plan: Plan) -> Iterator[Row]:
        self.strays.remove(stray)
        if stray.is_given_up:
            if merger := self.lines[number].merger:
                merger.hold(stray.record.cells(), stray.record.time)
            return
        for row in self._append(number, stray.record, plan):
            if row.first.is_scored:
                row.is_echo, row.members = True, []
            yield row

    def _held_by_leader(self, rows: int) -> Merger | None:
        """A merger with the values that the leading line has held for so many rows."""
        merger = self.lines[self.leader].merger
        if not (merger and merger.is_holding):
            return None
        tags = [Tag(x.value, reports=1) if x.unsent >= rows else Tag() for x in merger.tags]
        return Merger(tags, is_holding=True, credit=merger.credit)

    def _set_aside(self, record: Record, plan: Plan, counts: Counter[str]) -> Iterator[Row]:
        leader = self.lines[self.leader]
        leap = record.time - leader.newest
        if not 0 < leap < FAR:
            counts["late"] += 1
        self.strays.append(stray := Stray(record, self.count, leader.newest, not record.is_partial))
        if not math.isnan(record.arrival):
            interval = max(plan.rate.period, leader.usual)
            stray.deadline = record.arrival + max(STRAY_SECONDS, SLOW_REACH * interval)
        if not record.is_partial:
            record.is_scored = True
            row = self._with_held_values(self.leader, record, plan)
            row.is_live = 0 < leap < FAR
            yield row
        elif leader.merger and -FAR < leap < 0:  # such as a setting that last changed long ago
            stray.is_used = leader.merger.hold(record.cells(), record.time)
        if len(self.strays) > MAX_STRAYS:
            oldest = self.strays.pop(0)
            counts["strays"] += 1
            if oldest.record.is_partial and not oldest.is_given_up:
                yield oldest.give_up(counts)

    def _without_own_row(self, number: int, record: Record, plan: Plan) -> Iterator[Row]:
        """A repeat or a straggler shares the verdict of the open row, if there is one."""
        merger = self.lines[number].merger
        if merger and merger.is_holding and merger.first:
            merger.members.append(record.index)
        else:
            row = self._with_held_values(number, record, plan)
            row.is_echo = True
            yield row

    def _with_held_values(self, number: int, record: Record, plan: Plan) -> Row:
        """A row of one record, which changes nothing."""
        merger = self.lines[number].merger
        if merger and merger.is_holding:
            own = msgspec.structs.replace(merger, first=record, members=[record.index], records=1)
            own.cells = merger.cells | record.cells()
            row = own.preview(plan)
        else:
            row = Row(record, [record.index])
        row.line = number
        return row

    def _append(self, number: int, record: Record, plan: Plan) -> Iterator[Row]:
        if not math.isnan(record.time):
            if number != self.current:
                self.lines[self.current].is_replay &= number != self.leader
                self.current, self.since = number, (record.time, record.arrival)
            if number != self.leader and self._takes_over(record, plan.rate):
                self.leader, self.lines[number].is_replay = number, False
                self.lines[number].is_filling = True  # the step to its time is no silence
        for row in self.lines[number].add(record, plan, self.count):
            yield self._placed(number, row, plan)

    def _takes_over(self, record: Record, rate: Rate) -> bool:
        """Whether a record of the second line shows that this is the live one."""
        leader = self.lines[self.leader]
        if abs(record.time - leader.newest) >= FAR:
            now = clock.time() if math.isnan(record.arrival) else record.arrival
            return abs(record.time - now) < abs(leader.newest - now)
        if record.time > leader.newest and not leader.is_contradicted_by(record, rate):
            return True
        was_glitch = leader.newest - leader.began < GLITCH_PERIODS * rate.period
        if was_glitch and record.time - self.since[0] > TAKE_OVER_PERIODS * rate.period:
            return True
        passed, waited = record.time - self.since[0], record.arrival - self.since[1]
        has_waited = waited > max(TAKE_OVER_SECONDS, SLOW_REACH * rate.period)
        return has_waited and bool(keeps_pace(passed, waited))

    def _placed(self, number: int, row: Row, plan: Plan) -> Row:
        row.line, row.is_live = number, number == self.leader
        if row.values is None or sum(x == x for x in row.values) >= readings_needed(plan.width):
            self.lines[number].pace(row, plan.rate)
        return row
