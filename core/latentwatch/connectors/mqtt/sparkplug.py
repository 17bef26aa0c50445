"""Follow Sparkplug B edge nodes and their devices from birth to death."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from latentwatch.batch import Scalar
from latentwatch.connectors.connector import Connector
from latentwatch.connectors.heartbeat import Heartbeat
from latentwatch.connectors.mqtt import sparkplug_payloads as payloads
from latentwatch.connectors.mqtt.sparkplug_payloads import Topic
from latentwatch.connectors.mqtt.topics import Pattern, first_match
from latentwatch.connectors.records import Reading
from latentwatch.connectors.report import Count
from latentwatch.connectors.spool import Marks

REBIRTH_SECONDS = 30.0  # the least between two requests to one node
SEQUENCE_NUMBERS = 256


class Birth(msgspec.Struct):
    """What a birth declares and data messages leave out. It is kept in the spool."""

    names: dict[int, str] = {}  # by alias
    datatypes: dict[str, int] = {}  # by name


@dataclass
class _Node:
    births: dict[str, Birth] = field(default_factory=dict)  # by device
    held: dict[str, set[tuple[str, str]]] = field(default_factory=dict)  # assets and names
    birth_number: Scalar = None
    sequence: int | None = None  # of its last message
    is_dead: bool = False
    needs_rebirth: bool = False
    asked: float = -math.inf  # for a rebirth


class Sparkplug:
    """`patterns` find the asset and sensor in `GROUP/NODE/DEVICE/METRIC`.

    With none, the asset is the device, or the node for its own metrics.
    """

    def __init__(self, connector: Connector, patterns: Sequence[Pattern]) -> None:
        self._connector, self._report, self._patterns = connector, connector.report, patterns
        self._heartbeat = Heartbeat()
        self._nodes: dict[str, _Node] = {}
        self._node_of: dict[str, str] = {}  # by asset
        for path, birth in connector.spool.marks("birth").items():
            node, _, device = path.rpartition("/")
            self._nodes.setdefault(node, _Node()).births[device] = msgspec.convert(birth, Birth)

    def connected(self) -> None:
        """Changes and deaths may have been missed, so each node must show again that it lives."""
        self._heartbeat = Heartbeat()
        for node in self._nodes.values():
            node.needs_rebirth, node.asked = not node.is_dead, -math.inf
            node.birth_number = None

    def read(self, topic: Topic, content: bytes, is_retained: bool, marks: Marks) -> list[Reading]:
        """Adds to `marks` what must be stored with the readings."""
        payload, node = payloads.decode(content), self._nodes.setdefault(topic.node, _Node())
        if topic.kind.endswith("BIRTH"):
            birth = node.births[topic.device] = _declared(payload)
            marks["birth", f"{topic.node}/{topic.device}"] = birth
        if is_retained:  # against the standard. It may be of any age, and proves no life.
            self._report.count(Count.RETAINED, f"{topic.node}/{topic.device}".rstrip("/"))
            node.needs_rebirth = True
            return []
        if topic.kind == "NDEATH":
            number = payloads.birth_number(payload)
            if None in (number, node.birth_number) or number == node.birth_number:
                self._release(node, *node.held)
                node.is_dead, node.needs_rebirth = True, False
            return []
        if topic.kind == "NBIRTH":
            self._release(node, *node.held)
            node.birth_number, node.sequence = payloads.birth_number(payload), None
            node.is_dead = node.needs_rebirth = False
        self._check_sequence(topic, node, payload)
        if topic.kind in ("DBIRTH", "DDEATH"):
            self._release(node, topic.device)
        if topic.kind == "DDEATH":
            return []
        if node.is_dead or topic.device not in node.births:
            node.needs_rebirth = True
        return self._readings(topic, node, payload)

    def heartbeats(self) -> list[Reading]:
        repeats = self._heartbeat.beat(time.monotonic(), self._connector.period)
        return self._worth_sending(repeats)

    def rebirth_requests(self) -> Iterator[tuple[str, bytes]]:
        for name, node in self._nodes.items():
            if node.needs_rebirth and time.monotonic() - node.asked >= REBIRTH_SECONDS:
                node.needs_rebirth, node.asked = False, time.monotonic()
                yield payloads.rebirth_request(name, time.time())

    def _readings(self, topic: Topic, node: _Node, payload: Any) -> list[Reading]:
        birth, period = node.births.get(topic.device, Birth()), self._connector.period
        sent = payloads.seconds_of(payload)
        live: list[Reading] = []
        historical: list[Reading] = []
        for metric in payload.metrics:
            if not (outer := payloads.name_of(metric) or birth.names.get(metric.alias)):
                self._report.count(Count.NO_BIRTH, f"{topic.node}/{topic.device}")
                node.needs_rebirth = True
                continue
            for name, member in payloads.members(outer, metric):
                if not (tag := self._tag(topic, name)):
                    continue
                own = payloads.seconds_of(member) or payloads.seconds_of(metric)
                seconds = own or sent or time.time()
                is_historical = metric.is_historical or member.is_historical
                # A birth gives current values, however long ago they last changed.
                if topic.kind.endswith("BIRTH") and sent and not is_historical:
                    seconds = seconds if sent - seconds < period else sent
                value = payloads.value_of(member, member.datatype or birth.datatypes.get(name, 0))
                reading = Reading(*tag, seconds, value, payloads.quality_of(member))
                (historical if is_historical else live).append(reading)
        if node.is_dead:
            return historical + live
        node.held.setdefault(topic.device, set()).update((x.asset, x.name) for x in live)
        repeats = self._heartbeat.follow(live, time.monotonic(), period)
        return historical + live + self._worth_sending(repeats)

    def _worth_sending(self, repeats: list[Reading]) -> list[Reading]:
        """A node may have thousands of metrics that the model does not read."""
        connector = self._connector
        return [x for x in repeats if connector.has_heartbeat and connector.may_read(x.name)]

    def _tag(self, topic: Topic, metric: str) -> tuple[str, str] | None:
        """The asset and the name."""
        asset = topic.device or topic.node.partition("/")[2]
        if not self._patterns:
            if self._node_of.setdefault(asset, topic.node) != topic.node:
                advice = "To keep them apart, give --metric '{asset}/{asset}/{asset}/{sensor}'."
                message = f"Several edge nodes have a device of the same name. {advice}"
                self._report.state("assets", message, is_problem=True)
            return asset, metric
        path = "/".join(filter(None, (topic.node, topic.device, metric)))
        if match := first_match(self._patterns, path):
            return match.asset or asset, match.sensor or metric
        self._report.count(Count.UNMATCHED, path)
        return None

    def _check_sequence(self, topic: Topic, node: _Node, payload: Any) -> None:
        if not payload.HasField("seq"):
            return
        if node.sequence is not None and (payload.seq - node.sequence) % SEQUENCE_NUMBERS > 1:
            self._report.count(Count.GAP, f"{topic.node} skipped sequence numbers")
            node.needs_rebirth = True
        node.sequence = payload.seq

    def _release(self, node: _Node, *devices: str) -> None:
        """Stop repeating the values of these devices."""
        for device in devices:
            for asset, name in node.held.pop(device, ()):
                self._heartbeat.forget(asset, name)


def _declared(payload: Any) -> Birth:
    birth = Birth()
    for metric in payload.metrics:
        outer = payloads.name_of(metric)
        if metric.HasField("alias"):
            birth.names[metric.alias] = outer
        birth.datatypes |= {name: x.datatype for name, x in payloads.members(outer, metric)}
    return birth
