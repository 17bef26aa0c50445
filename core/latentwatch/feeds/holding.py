"""Hold the last value of each tag that is not sent, until the tag is dead."""

import math
from collections.abc import Mapping, Sequence

import msgspec

DEAD_FACTOR = 10  # times the longest that the tag has gone unsent
DEAD_FACTOR_OF_OTHERS = 3  # the same for any tag of its asset
MIN_REPORTS = 20  # to know a tag's habit


class Tag(msgspec.Struct, array_like=True, gc=False):
    """Durations are in rows of its asset, so that a pause of the whole asset kills no tag."""

    value: float = math.nan
    time: float = -math.inf  # of its last report
    reports: int = 0
    unsent: int = 0
    longest_unsent: int = 0
    is_polled: bool = False  # it is sent whether or not it has changed
    is_held: bool = False  # it has gone unsent since its last change
    smallest_change: float = math.inf

    def report(self, value: float) -> None:
        if value == self.value:
            self.is_polled |= not self.is_held
        else:
            self.is_held = False
            if (change := abs(value - self.value)) < math.inf:  # and so not NaN
                self.smallest_change = min(self.smallest_change, change)
        if self.unsent > self.longest_unsent and self.reports:
            self.longest_unsent = self.unsent
        self.value, self.unsent = value, 0
        self.reports += 1


def update(tags: Sequence[Tag], cells: Mapping[int, float]) -> None:
    """Add one row, with the readings that were sent for it."""
    for place, tag in enumerate(tags):
        if place in cells:
            tag.report(cells[place])
        else:
            tag.unsent += 1
            tag.is_held = True


def held_values(tags: Sequence[Tag], trained: Sequence[float] | None) -> list[float]:
    """Each tag's value, or NaN if it is dead. `trained` is how long each may stand still."""
    others = DEAD_FACTOR_OF_OTHERS * max([tag.longest_unsent for tag in tags])

    def is_dead(place: int, tag: Tag) -> bool:
        if tag.unsent <= DEAD_FACTOR * (tag.longest_unsent + 1):
            return False
        if tag.is_polled:
            return True
        if tag.reports < MIN_REPORTS and (others or not trained):  # it may keep within its deadband
            return False
        return tag.unsent > max(others, trained[place] if trained else 0)

    return [
        math.nan if tag.unsent > DEAD_FACTOR and is_dead(place, tag) else tag.value
        for place, tag in enumerate(tags)
    ]


def deadbands(tags: Sequence[Tag]) -> list[float]:
    """The largest change that each tag may have left unsent. 0 if it is always sent."""
    return [tag.smallest_change if tag.is_held or tag.longest_unsent else 0.0 for tag in tags]
