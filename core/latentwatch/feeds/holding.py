"""Hold the last value of each tag that is not sent, and say how far the true one may be from it."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import msgspec

DEAD_FACTOR = 10  # times the longest that the tag has gone unsent
DEAD_FACTOR_OF_OTHERS = 3  # the same for any tag of its asset
MIN_REPORTS, MIN_CHANGES = 20, 3  # to know a tag's habit, and its deadband
MIN_RETURNS = 5  # with a small change after a gap, to know that a tag is sent by exception
LOST_SHARE = 0.2  # a tag that misses fewer rows is sent for each, and some messages are lost
EVEN_SHARE = 0.8  # of its longest interval, that a polled tag's mean one reaches
MOVES, SLOW_MOVES = 3, 6  # usual changes by which a tag may move in a row; or between slow polls
SLOW_ROWS = 10  # between the polls of a tag whose changes take long to learn
MOVE_MEMORY = 20  # changes
MAX_DEADBAND = 0.02  # of a value or its range
HELD_SPREADS = 4.5  # a healthy sensor lies no further than this from its held value
FORECAST_ROWS = 3  # in which a value that was held still bears on the jump


class Habit(NamedTuple):
    """What training showed of a sensor."""

    still_rows: float  # the longest that it may stand still. Infinity for a setting
    spread: float
    span: float  # of its usual range

    def widest_deadband(self, value: float) -> float:
        return MAX_DEADBAND * max(self.span, abs(value))


class Tag(msgspec.Struct, array_like=True, gc=False):
    """Durations are in rows of its asset, so that a pause of the whole asset kills no tag."""

    value: float = math.nan
    time: float = -math.inf  # of its last report
    reports: int = 0
    unsent: int = 0
    longest_unsent: int = 0
    missed: int = 0  # rows between its reports
    fresh: int = 0  # rows in a row for which it has not been held
    is_polled: bool = False  # it is sent whether or not it has changed
    changes: int = 0
    smallest_change: float = math.inf
    usual_change: float = 0.0
    small_returns: int = 0  # after two rows or more, with under twice its smallest change

    @property
    def is_regular(self) -> bool:
        """Whether it is sent for each row, but for messages that are lost."""
        return self.missed <= LOST_SHARE * self.reports

    @property
    def _is_uneven(self) -> bool:
        return self.missed < EVEN_SHARE * self.longest_unsent * (self.reports - 1)

    def report(self, value: float) -> None:
        is_refresh = value == self.value and self.unsent > 0 and not self.is_polled
        self.fresh = 0 if is_refresh else self.fresh + 1
        if value == self.value:
            self.is_polled |= not self.unsent
        elif (change := abs(value - self.value)) < math.inf:  # and so not NaN
            if self.unsent > 1 and change < 2 * self.smallest_change < math.inf:
                self.small_returns += 1
            self.changes += 1
            self.smallest_change = min(self.smallest_change, change)
            if self.changes > MIN_CHANGES:  # a fault's step must not widen what is tolerated
                change = min(change, MOVES * self.usual_change)
            self.usual_change += (change - self.usual_change) / min(self.changes, MOVE_MEMORY)
        if self.unsent and self.reports:
            self.longest_unsent = max(self.longest_unsent, self.unsent)
            self.missed += self.unsent
        self.value, self.unsent = value, 0
        self.reports += 1

    def reach(self, habit: Habit) -> float:
        """How far the true value may be, or have lately been, from the held one."""
        if self.fresh > FORECAST_ROWS or self.fresh == self.reports:
            return 0.0
        if habit.still_rows == math.inf:
            reach = min(self.smallest_change, habit.widest_deadband(self.value))
        elif self.changes < MIN_CHANGES:
            reach = math.inf
        elif self.is_regular:
            reach = MOVES * self.usual_change * max(self.unsent, 1)
        elif self._has_deadband(habit):
            reach = self.smallest_change
        elif self._is_uneven or self.longest_unsent < SLOW_ROWS:
            reach = SLOW_MOVES * self.usual_change
        else:  # it is polled far more slowly than the others, and its first changes may be small
            moved = self.changes * self.usual_change + MIN_CHANGES * habit.spread
            reach = SLOW_MOVES * moved / (self.changes + MIN_CHANGES)
        return min(reach, HELD_SPREADS * habit.spread)

    def is_sent_by_exception(self, habit: Habit) -> bool:
        """A tag whose readings are lost has changes of any size, or that grow with the gap."""
        has_proof = self.small_returns >= MIN_RETURNS and self.changes >= MIN_REPORTS
        return has_proof and not self.is_polled and self._has_deadband(habit)

    def _has_deadband(self, habit: Habit) -> bool:
        """Whether it comes at uneven intervals, and always with about the same small change."""
        is_small = self.smallest_change <= habit.widest_deadband(self.value)
        return self._is_uneven and is_small and self.usual_change < MOVES * self.smallest_change


def update(tags: Sequence[Tag], cells: Mapping[int, float], on_time: Container[int]) -> None:
    """Add one row, with the readings that came for it. Those not `on_time` are of earlier rows."""
    for place, tag in enumerate(tags):
        if place in cells:
            tag.report(cells[place])
        else:
            tag.unsent += 1
        if tag.unsent or place not in on_time:
            tag.fresh = 0


def are_sent_by_exception(tags: Sequence[Tag], habits: Sequence[Habit] | None) -> bool:
    return any(map(Tag.is_sent_by_exception, tags, habits or ()))


def held_values(tags: Sequence[Tag], habits: Sequence[Habit] | None) -> list[float]:
    """Each tag's value, or NaN if it is dead."""
    values = [tag.value for tag in tags]
    overdue = [at for at, x in enumerate(tags) if x.unsent > DEAD_FACTOR * (x.longest_unsent + 1)]
    if overdue:
        others = max((tag.longest_unsent for tag in tags if not tag.is_regular), default=0)
        for place in overdue:
            if tags[place].unsent > _dead_after(
                tags[place], habits[place] if habits else None, others
            ):
                values[place] = math.nan
    return values


def _dead_after(tag: Tag, habit: Habit | None, others: int) -> float:
    """`others` is the longest quiet of the asset's tags that are not sent for each row."""
    if tag.is_polled:
        return 0
    rows = max(DEAD_FACTOR_OF_OTHERS * others, habit.still_rows if habit else 0)
    if tag.reports >= MIN_REPORTS or (habit and not others):
        return rows
    if not habit or HELD_SPREADS * habit.spread < habit.widest_deadband(tag.value):
        return math.inf  # it may never leave its deadband
    return DEAD_FACTOR * rows
