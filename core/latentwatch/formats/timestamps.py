"""The rule for times. A time is seconds since 1970, or NaN if it cannot be read for certain.

A time with no offset is local: it follows the time zone if there is one, and else UTC.
Day and month are never guessed.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from latentwatch.batch import Floats, Ints, Mask, Scalar
from latentwatch.columns import DateOrder
from latentwatch.formats.local_time import Times, from_wall_clock
from latentwatch.formats.numbers import read_number
from latentwatch.runs import by_slot

FIRST_UNIX_TIME = 1e8  # smaller times count cycles or steps, not seconds since 1970
LAST_UNIX_TIME = 1e11  # the year 5138. A larger number is in a smaller unit.

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
DATE = rf"(?i)^(?:[a-z]+,? )??((?:\d{{1,4}}|{_MONTH})[-/. ]+(?:\d\d?|{_MONTH})[-/., ]+\d{{1,4}})"
_OFFSET = r"(z|utc|gmt|[+-]\d\d:?(?:\d\d)?)"
_TIME_OF_DAY = rf"(\d\d?)[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))? ?([ap]m)? ?{_OFFSET}?"
MOMENT = rf"{DATE}(?:[t,_ ]+{_TIME_OF_DAY})?$"
CLOCK = r"(?i)^\d\d?(:\d\d(:\d\d([.,]\d+)?)?|\.\d\d\.\d\d)( ?[ap]m)?$"

_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_match_moment = re.compile(MOMENT).match


def to_times(times: Sequence[Scalar], order: DateOrder | None, zone: str | None) -> Times:
    """Like `to_seconds`, but local times follow the zone."""
    if zone and str in set(map(type, times)):
        return from_wall_clock(*to_wall_clock(times, order), zone)
    return Times(to_seconds(times, order))


def meanings(
    times: Sequence[Scalar], order: DateOrder | None, zone: str | None
) -> tuple[Floats, Floats]:
    """The earliest and the latest meaning of each time. They differ if the clocks repeat it."""
    seconds, folds = to_times(times, order, zone)
    return seconds, seconds if folds is None else seconds + np.nan_to_num(folds)


def to_wall_clock(times: Sequence[Scalar], order: DateOrder | None) -> tuple[Floats, Mask]:
    """The result of `to_seconds`, and which of the times are local."""
    places = {time: place for place, time in enumerate(set(times))}
    known = np.array([_parse(time, order) for time in places], float).reshape(-1, 2)
    seconds, is_local = known[np.fromiter(map(places.__getitem__, times), np.intp, len(times))].T
    return from_unix(seconds), is_local > 0


def to_seconds(times: Sequence[Scalar], order: DateOrder | None = None) -> Floats:
    """Read dates and Unix times. `order` settles the dates that could be read several ways."""
    if times and times[0] is None and times.count(None) == len(times):
        return np.full(len(times), np.nan)
    if set(map(type, times)) <= {int, float}:
        with suppress(OverflowError):
            return from_unix(np.array(times, float))
    known = {time: _parse(time, order)[0] for time in set(times)}  # a fleet shares its times
    return from_unix(np.fromiter(map(known.__getitem__, times), float, len(times)))


def from_unix(numbers: Floats) -> Floats:
    """Unix times in seconds, milli-, micro- or nanoseconds, as seconds."""
    for _ in range(4):
        if not (large := np.abs(numbers) >= LAST_UNIX_TIME).any():
            return numbers
        numbers = np.where(large, numbers / 1000, numbers)
    return np.where(large, np.nan, numbers)


def is_newest_first(seconds: Floats, slots: Ints) -> bool:
    """Whether the steps within each series go backward over twice as often as forward."""
    rows = by_slot(np.flatnonzero(~np.isnan(seconds)), slots)
    steps = np.diff(seconds[rows])[np.diff(slots[rows]) == 0]
    return bool(np.sum(steps < 0) > 2 * np.sum(steps > 0) + 1)  # one may be a clock change


def format_time(seconds: float, zone: str | None = None) -> Scalar:
    """ISO 8601 in UTC or in a zone, or the number itself if it counts cycles."""
    if FIRST_UNIX_TIME < seconds < LAST_UNIX_TIME:
        moment = datetime.fromtimestamp(seconds, ZoneInfo(zone) if zone else UTC)
        return moment.isoformat(timespec="milliseconds")
    return seconds


def possible_days(text: str) -> dict[DateOrder, int]:
    """The days since 1970 that a date means, under each order in which it is a valid date."""
    parts = re.findall(r"\d+|\w+", text.lower())
    orders: list[DateOrder] = ["dmy", "mdy", "ymd"]
    if parts[0].isdigit() and len(parts[0]) > 2:
        orders = ["ymd"]
    elif len(parts[2]) > 2 or parts[1].isalpha():
        orders = ["dmy"] if re.match(r"\d+\.\d+\.", text) else ["dmy", "mdy"]
    days = {}
    for order in orders:
        year, month, day = (parts[order.index(letter)] for letter in "ymd")
        with suppress(ValueError):
            century = 0 if len(year) > 2 else 2000 if int(year) < 69 else 1900
            number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
            days[order] = (date(century + int(year), number, int(day)) - _EPOCH.date()).days
    return days


def _parse(time: Scalar, order: DateOrder | None) -> tuple[float, bool]:
    """The seconds, and whether the time is local."""
    if not isinstance(time, str):
        return math.nan if isinstance(time, bool) else read_number(time), False
    text = time.strip()
    # ISO 8601 would read 20260101 as a date, and 12.30 as a fraction of twelve o'clock.
    if text[:4].isdigit() and text[13:14] != "." and not text.replace(".", "", 1).isdigit():
        try:
            moment = datetime.fromisoformat(text)
            seconds = (moment - (_UTC_EPOCH if moment.tzinfo else _EPOCH)).total_seconds()
            return seconds if seconds < LAST_UNIX_TIME else math.nan, not moment.tzinfo
        except ValueError:
            pass
    if found := _match_moment(text):
        seconds = _from_parts(order, *found.groups(""))
        return seconds if seconds < LAST_UNIX_TIME else math.nan, not found.groups()[-1]
    return math.nan if text.isalpha() else read_number(text), False


def _from_parts(order: DateOrder | None, day: str, *time_of_day: str) -> float:
    hour, minute, second, half, offset = time_of_day
    hours, minutes, seconds = int(hour or 0), int(minute or 0), float(second.replace(",", ".") or 0)
    if hours > 24 or minutes > 59 or seconds >= 61:
        return math.nan
    if half:
        hours = hours % 12 + 12 * (half.lower() == "pm")
    if offset.startswith(("+", "-")):
        ahead = 60 * int(offset[1:3]) + int(offset[3:].lstrip(":") or 0)
        minutes -= ahead if offset[0] == "+" else -ahead
    return _midnight(day, order) + 3600 * hours + 60 * minutes + seconds


@lru_cache(4096)
def _midnight(day: str, order: DateOrder | None) -> float:
    days = possible_days(day)
    meanings = {days[order]} if order in days else set(days.values())
    return 86_400 * meanings.pop() if len(meanings) == 1 else math.nan
