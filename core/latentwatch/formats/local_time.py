"""The rule for local times: from the wall clock of a time zone to seconds since 1970.

A time that the clocks skip goes by the offset before the change. One that they repeat has two
meanings, and the order of its series tells which.
"""

from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from latentwatch.batch import Floats, Ints, Mask
from latentwatch.errors import LatentwatchError
from latentwatch.runs import Runs, by_slot

DAY = 86_400
JITTER = 60.0  # seconds. Records that are this close to the one before are one burst.
STATE_WIDTH = 6  # the numbers that `resolve` keeps of a series

_DAYS = -700_000, 2_900_000  # since 1970: those that `datetime` can hold


class Times(NamedTuple):
    """Seconds since 1970, with each repeated time in its first meaning.

    `folds` is what its second meaning adds. It is 0 for the other local times within about a day,
    which show the pace of their series, and NaN for the rest. None stands for all NaN.
    """

    seconds: Floats
    folds: Floats | None = None

    def reversed(self) -> "Times":
        return Times(self.seconds[::-1], None if self.folds is None else self.folds[::-1])


def check_zone(zone: str | None) -> None:
    try:
        if zone is not None:
            ZoneInfo(zone)
    except (KeyError, ValueError, OSError, TypeError):
        raise LatentwatchError(
            f"{zone!r:.80} is not a time zone; give one such as Europe/Berlin"
        ) from None


def from_wall_clock(seconds: Floats, is_local: Mask | bool, zone: str) -> Times:
    """Correct the local times, which have been read as if they were in UTC."""
    rows = np.flatnonzero(is_local & np.isfinite(seconds))
    if not len(rows):
        return Times(seconds)
    wall = seconds[rows]
    days = Runs(np.floor(wall / DAY).clip(*_DAYS).astype(np.intp))
    distinct, of_run = np.unique(days.slots, return_inverse=True)
    offsets = np.array([_offsets(zone, day) for day in distinct.tolist()])
    before, after, change = offsets[of_run].T.repeat(days.lasts - days.firsts + 1, axis=1)
    is_before = wall < change + np.maximum(before, after)
    seconds = seconds.copy()
    seconds[rows] = wall - np.where(is_before, before, after)
    if not (is_near := before > after).any():
        return Times(seconds)
    folds, is_repeated = np.full(len(seconds), np.nan), is_before & (wall >= change + after)
    folds[rows[is_near]] = ((before - after) * is_repeated)[is_near]
    return Times(seconds, folds)


def resolve(times: Times, slots: Ints, state: Floats, arrivals: Floats | None = None) -> Floats:
    """Give each repeated time its meaning. `state` has a row for each series, and is updated.

    A series is in the first pass until its time steps back, or repeats if it is hourly.
    """
    if times.folds is None or not len(rows := np.flatnonzero(~np.isnan(times.folds))):
        return times.seconds
    rows = by_slot(rows, slots)
    runs, seconds, folds = Runs(slots[rows]), times.seconds[rows], times.folds[rows]
    steps = seconds - runs.advance_last(seconds, state[:, 0])
    intervals, repeats = _advance_bursts(runs, seconds, steps, folds, state)
    # Swapped neighbours step back by about one interval, and the clocks by the fold less one.
    disorder = np.maximum(JITTER, np.minimum(2 * intervals, folds / 2 - intervals))
    to_second = (steps < -disorder) | repeats
    to_first = (folds == 0) | (steps > folds - JITTER)  # the latter is a straggler
    if arrivals is not None:
        lateness = arrivals[rows] - seconds
        resumes = steps > np.maximum(JITTER, 2 * intervals)
        to_second |= resumes & (np.abs(lateness - folds) < folds / 2)
        to_second &= np.abs(lateness) >= folds / 2  # or the second pass has not begun
    decides = to_first | to_second
    is_second = np.where(decides, to_second, runs.advance_held(to_second, decides, state[:, 1]))
    resolved = times.seconds.copy()
    resolved[rows] += folds * is_second
    return resolved


def _advance_bursts(
    runs: Runs, seconds: Floats, steps: Floats, folds: Floats, state: Floats
) -> tuple[Floats, Mask]:
    """The last interval between bursts before each row, or 0; and the rows that repeat an hour.

    An hourly series repeats when a burst outgrows the one before, so duplicates do not count.
    """
    begins = np.abs(steps) > JITTER
    counted = state[:, 2].copy()
    places = runs.advance_count(begins, state[:, 2])
    sizes = runs.advance_last(places + 1, counted)
    bursts = np.column_stack([np.where((steps > 0) & (steps < DAY), steps, 0), seconds, sizes])
    intervals, began, size_before = runs.advance_held(bursts, begins, state[:, 3:]).T
    is_hourly = (intervals > 0) & ((intervals + JITTER) % np.maximum(folds, 1) <= 2 * JITTER)
    is_same_time = ~begins & (np.abs(seconds - began) <= JITTER)
    return intervals, is_hourly & is_same_time & (places >= size_before)


@lru_cache(4096)
def _offsets(zone: str, day: int) -> tuple[float, float, float]:
    """The offsets from UTC a day before and a day after this one, and when they change."""

    def offset_at(seconds: int) -> float:
        offset = datetime.fromtimestamp(seconds, ZoneInfo(zone)).utcoffset()
        return offset.total_seconds() if offset else 0

    early, late = (day - 1) * DAY, (day + 2) * DAY
    before, after = offset_at(early), offset_at(late)
    while before != after and late - early > 1:
        middle = (early + late) // 2
        early, late = (middle, late) if offset_at(middle) == before else (early, middle)
    return before, after, late
