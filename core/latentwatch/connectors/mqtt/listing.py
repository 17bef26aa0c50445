"""Listen to a broker for a while, and list what it carries."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from latentwatch.connectors.address import Address
from latentwatch.connectors.mqtt import sparkplug_payloads as sparkplug
from latentwatch.connectors.mqtt.broker import Broker, topic_of
from latentwatch.connectors.mqtt.source import Selection

MAX_SAMPLE = 300  # characters of a payload


@dataclass
class Heard:
    messages: int = 0
    sample: str = ""
    is_retained: bool = True  # no live message has come


def list_topics(address: Address, selection: Selection, seconds: float) -> dict[str, Heard]:
    """By topic, or by `GROUP/NODE/DEVICE/METRIC` for Sparkplug. Nothing is published."""
    heard: dict[str, Heard] = {}
    aliases: dict[tuple[str, str, int], tuple[str, int]] = {}
    with Broker(address) as broker:
        broker.subscribe(selection.filters() or ["#"], qos=0)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for message in broker.receive(0.1):
                for name, sample in _contents(topic_of(message), bytes(message.payload), aliases):
                    entry = heard.setdefault(name, Heard())
                    entry.messages += 1
                    entry.sample = sample[:MAX_SAMPLE]
                    entry.is_retained &= message.retain
    return dict(sorted(heard.items()))


def _contents(
    topic: str, content: bytes, aliases: dict[tuple[str, str, int], tuple[str, int]]
) -> Iterator[tuple[str, str]]:
    parts = sparkplug.read_topic(topic) if topic.startswith(sparkplug.NAMESPACE) else None
    try:
        metrics = sparkplug.decode(content).metrics if parts else None
    except ValueError:
        metrics = None
    if not parts or metrics is None:
        yield topic, " ".join(content[: 4 * MAX_SAMPLE].decode(errors="replace").split())
        return
    for metric in metrics:
        key = parts.node, parts.device, metric.alias
        if metric.name:
            aliases[key] = sparkplug.name_of(metric), metric.datatype
        outer, datatype = aliases.get(key, (f"(alias {metric.alias})", 0))
        for name, member in sparkplug.members(outer, metric):
            value = sparkplug.value_of(member, member.datatype or datatype)
            yield "/".join(filter(None, (parts.node, parts.device, name))), f"Sparkplug: {value}"
