"""Records' times as seconds, to tell a gap by. A time that cannot be read is NaN."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from latentwatch.batch import Floats, Scalar

FIRST_UNIX_TIME = 1e8  # smaller times count cycles or steps, and say nothing of days

_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_LATEST = 1e11  # seconds: the year 5138. A larger number is in a smaller unit.


def to_seconds(times: Sequence[Scalar]) -> Floats:
    """From ISO 8601, or from Unix time in seconds, milli-, micro- or nanoseconds."""
    if times and times[0] is None and times.count(None) == len(times):
        return np.full(len(times), np.nan)
    try:
        numbers = np.array(times, float)
    except (ValueError, OverflowError):
        known = {time: _seconds(time) for time in set(times)}  # a fleet shares its times
        numbers = np.fromiter(map(known.__getitem__, times), float, len(times))
    return from_unix(numbers)


def from_unix(numbers: Floats) -> Floats:
    for _ in range(3):
        if not (large := np.abs(numbers) >= _LATEST).any():
            return numbers
        numbers = np.where(large, numbers / 1000, numbers)
    return np.where(np.isinf(numbers), np.nan, numbers)


def format_time(seconds: float) -> Scalar:
    """As ISO 8601 in UTC; or as the number, if it counts cycles and not seconds since 1970."""
    if FIRST_UNIX_TIME < seconds < _LATEST:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    return seconds


def _seconds(time: Scalar) -> float:
    try:
        if isinstance(time, str) and not time.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(time)
            return (moment - (_UTC_EPOCH if moment.tzinfo else _EPOCH)).total_seconds()
        return math.nan if time is None else float(time)
    except (ValueError, OverflowError):
        return math.nan
