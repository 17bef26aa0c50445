"""A model's sampling rate, the records that a feed takes, and the rows that it gives."""

import math
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from latentwatch.batch import ABSENT, Floats, Ints, Scalar, is_absent, is_unchanged

SHORTEST, LONGEST = 0.55, 1.75  # intervals at the model's rate, in periods
FAR = 5 * 365 * 86_400.0  # seconds. A longer leap is another clock, and never a pause.


@dataclass(frozen=True, slots=True)
class Rate:
    """In seconds. The defaults are for a model that was trained without times."""

    period: float = 1.0
    shortest: float = 0.0  # a record that comes sooner is early
    longest: float = math.inf  # one that comes later follows a pause
    max_gap: float = FAR  # and after this, the pause must be confirmed

    @classmethod
    def of(cls, period: float, max_gap: float, usual: tuple[float, float] | None = None) -> Self:
        """`usual` is the range of intervals in training."""
        low, high = usual or (period, period)
        return cls(period, min(SHORTEST * period, low), max(LONGEST * period, high), max_gap)

    def steps(self, usual: Floats) -> Ints:
        """How many periods a row stands for, by the usual interval of its line."""
        periods = np.where(usual > self.longest, usual / self.period, 1)
        steps: Ints = periods.clip(1, 2**20).round().astype(np.intp)
        return steps


class Origin(msgspec.Struct, array_like=True):
    """What is kept of a record that waits for a later batch."""

    meta: dict[str, Scalar]
    id: str  # the caller's name for it
    text: str | None  # as it was sent, if it may become a dead letter


class Record(msgspec.Struct, array_like=True, gc=False):
    time: float  # its own, or NaN
    arrival: float  # NaN in a file
    index: int  # in the batch; -1 if it is from an earlier one
    readings: dict[int, float] | bytes  # by sensor if it is partial, or else as float64
    unchanged: list[int] = []  # the sensors that it names as such
    has_absent: bool = False
    is_scored: bool = False  # as a stray, so it may only catch up on the state
    origin: Origin | None = None

    @property
    def is_partial(self) -> bool:
        return type(self.readings) is dict

    def values(self, width: int) -> Floats:
        if isinstance(self.readings, bytes):
            return np.frombuffer(self.readings)
        values = np.full(width, ABSENT)
        values[list(self.readings)] = list(self.readings.values())
        return values

    def cells(self) -> dict[int, float]:
        """The readings that it gives, by sensor."""
        if isinstance(self.readings, dict):
            return self.readings
        values = np.frombuffer(self.readings)
        places = np.flatnonzero(~(is_absent(values) | is_unchanged(values)))
        return dict(zip(places.tolist(), values[places].tolist(), strict=True))


class Row(msgspec.Struct, gc=False):
    """What is scored: a whole record, or the partial records of one period."""

    first: Record  # which gives it its time and id
    members: list[int]  # the indices of its records, of those in this batch
    values: list[float] | None = None  # None: those of `first`
    held: list[bool] | None = None  # by sensor, where its asset's values are held
    reach: list[float] | None = None  # how far each true value may be from it
    is_merged: bool = False  # of several records
    is_full: bool = True  # every sensor was named, or it is a whole record
    rejected: str | None = None
    is_echo: bool = False  # it has its verdict from another row, and gives no event
    line: int = 0
    is_live: bool = False  # on the leading line
    advances: bool = False  # the state
    is_replay: bool = False  # its line repeats the live one from the start, like a file sent again
    is_filled: bool = False  # a backfill is closing the gap before it
    patience: float = 0.0  # seconds for which its asset may now send nothing, if by exception
    usual: float = 0.0  # the shorter of its line's last two pauses
