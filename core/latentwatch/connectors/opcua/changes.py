"""Turn a subscription's notifications into readings, and keep the values that stand."""

import math
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec
from asyncua import ua

from latentwatch.batch import Scalar
from latentwatch.connectors.connector import Connector
from latentwatch.connectors.heartbeat import Heartbeat, margin
from latentwatch.connectors.opcua.nodes import Tag
from latentwatch.connectors.records import Reading
from latentwatch.connectors.report import Count
from latentwatch.connectors.spool import Marks
from latentwatch.formats.timestamps import LAST_UNIX_TIME
from latentwatch.limits import MAX_NAME_LENGTH

_OVERFLOW = 0x480  # the bits of a status code that say that the server's queue dropped values
_SEVERITY = 0xC000_0000  # none of these bits is set in a good status code


class Changes:
    """Times are the source's. The server's clock, which each notification carries, is `now`."""

    def __init__(self, connector: Connector, tags: Sequence[Tag]) -> None:
        self._connector, self._tags = connector, tags
        self._last = {
            key: msgspec.convert(reading, Reading)
            for key, reading in connector.spool.marks("node").items()
        }
        self._heartbeat = Heartbeat()
        self._initial: set[int] = set()  # tags whose next value is the one they had already
        self._is_catching_up = False

    def restart(self, is_resumed: bool) -> None:
        """A resumed subscription reports all that changed, so the other values still stand."""
        self._heartbeat, self._is_catching_up = Heartbeat(), is_resumed
        clocks = self._connector.spool.marks("clock")
        for asset, clock in clocks.items():
            self._heartbeat.restore(asset, *clock)
        self._initial = set(range(len(self._tags)))
        for handle, tag in enumerate(self._tags if is_resumed else ()):
            if last := self._last.get(_key(tag)):
                self._initial.remove(handle)
                self._heartbeat.hold([last], math.inf)

    def deliver(self, message: ua.NotificationMessage, is_complete: bool, marks: Marks) -> None:
        """`is_complete` says that the server has nothing more: all other values are unchanged."""
        now, period = _seconds(message.PublishTime) or time.time(), self._connector.period
        live: list[Reading] = []
        earlier: list[Reading] = []  # to be sent, but no measure of the source's clock
        standing: list[Reading] = []  # to be sent only as repeats
        for item in _items(message):
            tag, data = self._tags[item.ClientHandle], item.Value
            current = self._heartbeat.source_time(tag.asset, now)
            reading, last = self._reading(tag, data, current), self._last.get(_key(tag))
            marks["node", _key(tag)] = self._last[_key(tag)] = reading
            if item.ClientHandle in self._initial:
                self._initial.remove(item.ClientHandle)
                is_recent = current - reading.seconds < period + margin(period)
                if reading.quality is not None and not is_recent:
                    earlier.append(msgspec.structs.replace(reading, seconds=current))
                elif reading != last and (is_recent or (last and reading.seconds > last.seconds)):
                    earlier.append(reading)
                else:
                    standing.append(reading)
            elif last and reading.seconds == last.seconds:  # the change came with no new time
                earlier.append(msgspec.structs.replace(reading, seconds=current))
            else:
                (earlier if self._is_catching_up else live).append(reading)
        self._heartbeat.hold(standing + earlier, now)
        repeats = self._heartbeat.accompany(earlier, period)
        repeats += self._heartbeat.follow(live, now, period)
        if is_complete:
            self._is_catching_up = False
            repeats += self._heartbeat.beat(now, period)
        readings = earlier + live + (repeats if self._connector.has_heartbeat else [])
        for asset in {reading.asset for reading in standing + readings}:
            marks["clock", asset] = self._heartbeat.clock(asset)
        self._connector.deliver([reading.record() for reading in readings], marks)

    def _reading(self, tag: Tag, data: ua.DataValue, current: float) -> Reading:
        seconds = _seconds(data.SourceTimestamp) or _seconds(data.ServerTimestamp) or current
        code = data.StatusCode.value if data.StatusCode else 0
        if code & _OVERFLOW == _OVERFLOW:
            self._connector.report.count(Count.GAP, f"the server's queue overflowed for {tag.node}")
        quality = _quality(code) if code & _SEVERITY else None
        value = _scalar(data.Value.Value if data.Value else None)
        return Reading(tag.asset, tag.sensor, seconds, value, quality)


def _items(message: ua.NotificationMessage) -> Iterator[ua.MonitoredItemNotification]:
    for notification in message.NotificationData or ():
        if isinstance(notification, ua.DataChangeNotification):
            yield from notification.MonitoredItems or ()


def _key(tag: Tag) -> str:
    return "\n".join(tag)


def _seconds(moment: datetime | None) -> float | None:
    """Servers write the year 1601 or 9999 for no time."""
    seconds = moment.timestamp() if moment else 0
    return seconds if 0 < seconds < LAST_UNIX_TIME else None


def _quality(code: int) -> str:
    """The status code's name, or its severity if it has none."""
    severity = "Bad" if code >> 31 else "Uncertain"
    name: str = ua.StatusCode(ua.UInt32(code & 0xFFFF_0000)).name
    return name if name.startswith(severity) else severity


def _scalar(value: object) -> Scalar:
    if isinstance(value, int | float):
        return float(value)
    return None if value is None else str(value)[:MAX_NAME_LENGTH]
