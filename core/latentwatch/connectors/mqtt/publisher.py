"""Publish a table's rows as a plant would: a topic for each tag."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from paho.mqtt.client import MQTTMessageInfo

from latentwatch.connectors.mqtt.broker import Broker

TOPIC = "plant/{asset}/{sensor}"
MAX_UNCONFIRMED = 20


def publish_rows(broker: Broker, rows: Iterable[Mapping[str, Any]]) -> None:
    """Rows have `asset`, `time` and readings. Returns when the broker has confirmed them all."""
    unconfirmed: deque[MQTTMessageInfo] = deque()

    def wait(limit: int) -> None:
        while len(unconfirmed) > limit:
            if unconfirmed[0].rc or not unconfirmed[0].is_published():
                broker.receive(0.1)  # raises if the connection is lost
            else:
                unconfirmed.popleft()

    for row in rows:
        for sensor in (name for name in row if name not in ("asset", "time")):
            payload = msgspec.json.encode({"value": row[sensor], "time": row["time"]})
            topic = TOPIC.format(asset=row["asset"], sensor=sensor)
            unconfirmed.append(broker.publish(topic, payload, qos=1))
            wait(MAX_UNCONFIRMED)
    wait(0)
