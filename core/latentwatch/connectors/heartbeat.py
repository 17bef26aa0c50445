"""Repeat unchanged values while their source is alive, so that "unchanged" differs from "dead".

Two clocks are involved. Readings carry the *source's*. The caller's `now` is any steady clock,
such as a server's. The offset between them is measured for each asset from its live readings.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from latentwatch.connectors.records import Reading
from latentwatch.formats.numbers import UNCHANGED_WORD

MARGIN_SECONDS = 1.0, 10.0  # the least and the most that a repeat waits for a real reading
UNCHANGED_PERIODS = 1.5  # so that jitter in a tag that changes every period causes no repeat
REPEAT_PERIODS = 0.9
CATCH_UP_SECONDS = 5.0  # repeats that fell due longer ago are skipped, except the last
MAX_CATCH_UP = 20
VALUE_EVERY = 10  # repeats. The others say only "unchanged", or the sensor would seem stuck


@dataclass
class _Held:
    reading: Reading
    changed: float  # the time of the reading
    sent: float  # that, or the time of its last repeat
    repeats: int = 0


@dataclass
class _Asset:
    latest: float  # the time of its newest reading or repeat
    offset: float = 0.0  # the source's clock less the caller's
    measured: float = -math.inf  # when, by the caller's clock
    held: dict[str, _Held] = field(default_factory=dict)

    def hold(self, reading: Reading) -> None:
        """A value that is not good is not repeated: a device that has only those is dead."""
        if reading.quality is not None or reading.value is None:
            self.held.pop(reading.name, None)
        else:
            self.held[reading.name] = _Held(reading, reading.seconds, reading.seconds)

    def repeat(self, seconds: float, unchanged: float, spacing: float) -> Iterator[Reading]:
        for name, held in self.held.items():
            if seconds - held.changed >= unchanged and seconds - held.sent >= spacing:
                held.sent, held.repeats = seconds, held.repeats + 1
                value = UNCHANGED_WORD if held.repeats % VALUE_EVERY else held.reading.value
                yield Reading(held.reading.asset, name, seconds, value)

    def catch_up(self, until: float, period: float) -> Iterator[Reading]:
        """Repeat every value for each whole period between `latest` and `until`."""
        if (due := math.floor((until - self.latest) / period)) > 0:
            most = min(math.ceil(CATCH_UP_SECONDS / period), MAX_CATCH_UP)
            for step in range(max(due - most, 0) + 1, due + 1):
                yield from self.repeat(self.latest + step * period, 0, 0)
            self.latest += due * period


class Heartbeat:
    def __init__(self) -> None:
        self._assets: dict[str, _Asset] = {}

    def source_time(self, asset: str, now: float) -> float:
        return now + (self._assets[asset].offset if asset in self._assets else 0.0)

    def clock(self, asset: str) -> tuple[float, float]:
        """What `restore` needs after a restart."""
        return self._assets[asset].latest, self._assets[asset].offset

    def restore(self, asset: str, latest: float, offset: float) -> None:
        self._assets[asset] = _Asset(latest, offset)

    def hold(self, readings: Iterable[Reading], now: float) -> None:
        """Take current values of any age, which say little about the source's clock."""
        for reading in readings:
            asset = self._assets.setdefault(reading.asset, _Asset(now))
            asset.hold(reading)
            asset.offset = max(asset.offset, reading.seconds - now)
            asset.latest = max(asset.latest, reading.seconds)

    def forget(self, asset: str, name: str) -> None:
        if asset in self._assets:
            self._assets[asset].held.pop(name, None)

    def follow(self, readings: Sequence[Reading], now: float, period: float) -> list[Reading]:
        """Take live readings. Returns the repeats that belong in their rows, or just before."""
        repeats: list[Reading] = []
        begun: set[str] = set()
        for reading in sorted(readings, key=attrgetter("seconds")):
            asset = self._assets.setdefault(reading.asset, _Asset(reading.seconds))
            if (
                reading.asset not in begun
                and reading.seconds - asset.latest > UNCHANGED_PERIODS * period
            ):
                # Those that the margin held back. The clock's estimate bounds a leap in time.
                until = min(reading.seconds, now + asset.offset) - REPEAT_PERIODS * period
                repeats += asset.catch_up(until, period)
            begun.add(reading.asset)
            asset.hold(reading)
        for name, seconds in _newest(readings).items():
            asset = self._assets[name]
            if seconds < asset.latest:
                if now - asset.measured < period + margin(period):
                    continue  # a tag that lags behind the others
                for held in asset.held.values():  # the clock was set back, or guessed wrong
                    if held.sent > seconds + period + margin(period):
                        held.changed = held.sent = -math.inf
            asset.latest, asset.offset, asset.measured = seconds, seconds - now, now
        return repeats + self.accompany(readings, period)

    def accompany(self, readings: Sequence[Reading], period: float) -> list[Reading]:
        """The repeats that are due at the time of each asset's newest reading among these."""
        limits = UNCHANGED_PERIODS * period, REPEAT_PERIODS * period
        newest = _newest(readings).items()
        return [x for name, seconds in newest for x in self._assets[name].repeat(seconds, *limits)]

    def beat(self, now: float, period: float) -> list[Reading]:
        """The repeats of assets that are quiet. Call it only when the source is known to be alive.

        They keep to the times of the asset's last reading plus whole periods, and stay a margin
        behind its clock, so that a real reading that is on its way is never overtaken.
        """
        until, assets = now - margin(period), self._assets.values()
        return [x for asset in assets for x in asset.catch_up(until + asset.offset, period)]


def margin(period: float) -> float:
    return min(max(period / 2, MARGIN_SECONDS[0]), MARGIN_SECONDS[1])


def _newest(readings: Iterable[Reading]) -> dict[str, float]:
    return {x.asset: x.seconds for x in sorted(readings, key=attrgetter("seconds"))}
