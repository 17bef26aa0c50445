"""Read a broker: decode each delivery, store it in the spool, and only then acknowledge it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from paho.mqtt.client import MQTTMessage

from latentwatch.connectors.address import Address
from latentwatch.connectors.connector import Connector
from latentwatch.connectors.mqtt import sparkplug_payloads
from latentwatch.connectors.mqtt.broker import Broker, topic_of
from latentwatch.connectors.mqtt.payloads import read_payload
from latentwatch.connectors.mqtt.redelivery import Redeliveries
from latentwatch.connectors.mqtt.retained import RetainedValues
from latentwatch.connectors.mqtt.sparkplug import Sparkplug
from latentwatch.connectors.mqtt.topics import Pattern, first_match, subscriptions
from latentwatch.connectors.records import Record, iso_time
from latentwatch.connectors.report import Count
from latentwatch.connectors.spool import Marks

TICK_SECONDS = 0.1
CACHED_TOPICS = 2**17

_SPARKPLUG = f"{sparkplug_payloads.NAMESPACE}/"


@dataclass(frozen=True)
class Selection:
    """What to read from a broker."""

    topics: Sequence[str] = ()
    sparkplug: bool = False
    metrics: Sequence[str] = ()  # patterns for Sparkplug's GROUP/NODE/DEVICE/METRIC

    def filters(self) -> list[str]:
        """Raises `LatentwatchError` if a pattern cannot be read."""
        filters = [Pattern(text).filter for text in self.topics]
        if self.sparkplug:
            for text in self.metrics or ["#"]:
                levels = Pattern(text).filter.replace("#", "+/+").split("/")
                group, node = [*levels, "+"][:2]
                filters.append(f"{_SPARKPLUG}{group}/+/{node}/#")
        return subscriptions(filters)


class MqttSource:
    def __init__(
        self,
        connector: Connector,
        address: Address,
        selection: Selection,
        client_id: str | None = None,
        may_ask_rebirth: bool = True,
    ) -> None:
        self._connector, self._address, self._filters = connector, address, selection.filters()
        self._client_id = client_id or f"latentwatch{connector.spool.id}"  # 23 characters at most
        patterns = [Pattern(text) for text in selection.topics]
        self._match = lru_cache(CACHED_TOPICS)(partial(first_match, patterns))
        metrics = [Pattern(text, is_open=True) for text in selection.metrics]
        self._sparkplug = Sparkplug(connector, metrics) if selection.sparkplug else None
        self._may_ask_rebirth = may_ask_rebirth
        self._redeliveries, self._retained = Redeliveries(connector.spool), RetainedValues()
        self._receipt = self._next_tick = 0.0

    def read(self) -> None:
        """Read until the connector stops, or the connection is lost."""
        with Broker(self._address, self._client_id) as broker:
            self._subscribe(broker)
            while not self._connector.stop.is_set():
                messages = broker.receive(TICK_SECONDS)
                marks: Marks = {}
                records = [record for x in messages for record in self._decode(x, marks)]
                records += self._tick(broker)
                self._connector.deliver(records, marks)
                broker.acknowledge(messages)

    def _subscribe(self, broker: Broker) -> None:
        connector = self._connector
        earlier = connector.spool.marks("mqtt").get("filters", [])
        broker.unsubscribe(set(earlier).difference(self._filters))
        broker.subscribe(self._filters)
        connector.deliver([], {("mqtt", "filters"): self._filters})
        if earlier and not broker.has_session:
            connector.report.count(Count.GAP, "the broker did not keep the connector's session")
        self._redeliveries.connected(broker.has_session)
        if self._sparkplug:
            self._sparkplug.connected()
        connector.connected(
            f"Subscribed to {', '.join(self._filters)} at {self._address}.",
            exposes_password=bool(self._address.password) and not self._address.uses_tls,
        )

    def _decode(self, message: MQTTMessage, marks: Marks) -> list[Record]:
        topic, payload = topic_of(message), bytes(message.payload)
        if not self._redeliveries.is_new(topic, message, marks):
            return []
        try:
            if self._sparkplug and topic.startswith(_SPARKPLUG):
                parts = sparkplug_payloads.read_topic(topic)
                readings = (
                    self._sparkplug.read(parts, payload, message.retain, marks) if parts else []
                )
                return [reading.record() for reading in readings]
            if not (match := self._match(topic)):
                self._connector.report.count(Count.UNMATCHED, topic)
            elif payload:  # an empty one only clears a retained message
                records = read_payload(payload, match)
                if message.retain and any(record.time is None for record in records):
                    self._redeliveries.expect_again(topic, marks)
                return list(self._stamped(records, message.retain))
        except ValueError as error:
            self._connector.report.count(Count.UNREADABLE, f"{topic}: {error}")
        return []

    def _stamped(self, records: list[Record], is_retained: bool) -> Iterator[Record]:
        """No two messages get the same time of receipt, so that neither is taken for a repeat."""
        now = time.time()
        self._receipt = self._receipt + 1e-5 if 0 <= self._receipt + 1e-5 - now < 1 else now
        for record in records:
            if record.time is None:
                if is_retained:
                    self._retained.hold(record)
                    continue
                record.time = iso_time(self._receipt)
            yield record
            if not is_retained:
                yield from self._retained.release(record, self._connector.period)

    def _tick(self, broker: Broker) -> list[Record]:
        if not self._sparkplug or time.monotonic() < self._next_tick:
            return []
        self._next_tick = time.monotonic() + TICK_SECONDS
        if self._may_ask_rebirth:
            for topic, payload in self._sparkplug.rebirth_requests():
                broker.publish(topic, payload, qos=0)
        return [reading.record() for reading in self._sparkplug.heartbeats()]
