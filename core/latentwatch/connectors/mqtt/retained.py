"""Retained values with no time of their own, which may be of any age."""

import math
from collections.abc import Iterator

from latentwatch.batch import Scalar
from latentwatch.connectors.records import Record
from latentwatch.formats.timestamps import to_seconds

WAIT_PERIODS = 1.5


class RetainedValues:
    """They count only once their asset has been sending for a period without replacing them.

    So a set point that was published once is used, and a dead device does not look alive.
    """

    def __init__(self) -> None:
        self._held: dict[Scalar, dict[str, Record]] = {}
        self._live_since: dict[Scalar, float] = {}

    def hold(self, record: Record) -> None:
        held = self._held.setdefault(record.asset, {})
        for name, value in record.values.items():
            held[name] = Record(record.asset, None, {name: value}, record.quality)
        self._live_since.pop(record.asset, None)

    def release(self, live: Record, period: float) -> Iterator[Record]:
        """The values that have become current, at the time of a live record of their asset."""
        if not (held := self._held.get(live.asset)):
            return
        for name in live.values:
            held.pop(name, None)
        if math.isnan(now := to_seconds([live.time])[0]):
            return
        if now - self._live_since.setdefault(live.asset, now) >= WAIT_PERIODS * period:
            for record in self._held.pop(live.asset).values():
                record.time = live.time
                yield record
