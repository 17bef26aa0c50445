"""Decode Sparkplug B topics and metrics, and encode the request for a rebirth."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from latentwatch.batch import Scalar
from latentwatch.connectors.mqtt.sparkplug_schema import Payload
from latentwatch.formats.timestamps import LAST_UNIX_TIME
from latentwatch.limits import MAX_NAME_LENGTH

NAMESPACE = "spBv1.0"
KINDS = ("NBIRTH", "DBIRTH", "NDATA", "DDATA", "NDEATH", "DDEATH")

_SIGNED_BITS = {1: 8, 2: 16, 3: 32, 4: 64}  # by data type. They travel as unsigned.
_BOOLEAN = 11
_GOOD, _STALE = 192, 500  # of the property `Quality`
_VALUE_FIELDS = {"int_value", "long_value", "float_value", "double_value", "boolean_value"}
_CONTROLS = ("bdSeq", "Node Control/", "Device Control/")


class Topic(NamedTuple):
    kind: str
    node: str  # GROUP/NODE
    device: str  # empty for the node's own metrics


def read_topic(topic: str) -> Topic | None:
    """None for what holds no readings: commands, and the state of host applications."""
    levels = topic.split("/")
    if len(levels) not in (4, 5) or levels[2] not in KINDS:
        return None
    return Topic(levels[2], f"{levels[1]}/{levels[3]}", "".join(levels[4:]))


def decode(payload: bytes) -> Any:
    try:
        return Payload.FromString(payload)
    except DecodeError:
        raise ValueError("it is not a Sparkplug B payload") from None


def name_of(metric: Any) -> str:
    return str(metric.name.decode(errors="replace"))


def members(name: str, metric: Any) -> Iterator[tuple[str, Any]]:
    """The metric, or the members of a template's instance. Controls are left out."""
    if not metric.HasField("template_value"):
        if not name.startswith(_CONTROLS):
            yield name, metric
    elif not metric.template_value.is_definition:
        for member in metric.template_value.metrics:
            yield from members(f"{name}/{name_of(member)}", member)


def seconds_of(message: Any) -> float | None:
    """The time of a payload or a metric, if it has one."""
    seconds: float = message.timestamp / 1000
    return seconds if 0 < seconds < LAST_UNIX_TIME else None


def value_of(metric: Any, datatype: int) -> Scalar:
    """None for a null, and for types that are no reading, such as a data set."""
    if metric.is_null:
        return None
    for field, value in metric.ListFields():
        if field.name == "string_value":
            return str(value[:MAX_NAME_LENGTH].decode(errors="replace"))
        if field.name in _VALUE_FIELDS:
            if type(value) is int and (bits := _SIGNED_BITS.get(datatype)):
                value = (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
            return float(value)
    return None


def quality_of(metric: Any) -> Scalar:
    """None if it is good."""
    for key, value in zip(metric.properties.keys, metric.properties.values, strict=False):
        if key.lower() == b"quality" and value.HasField("int_value") and value.int_value != _GOOD:
            return "BadStale" if value.int_value == _STALE else int(value.int_value)
    return None


def birth_number(payload: Any) -> Scalar:
    """`bdSeq`, which ties a node's death to its birth."""
    return next((value_of(x, 0) for x in payload.metrics if x.name == b"bdSeq"), None)


def rebirth_request(node: str, now: float) -> tuple[str, bytes]:
    group, name = node.split("/")
    payload = Payload(timestamp=int(now * 1000))
    payload.metrics.add(
        name=b"Node Control/Rebirth",
        timestamp=payload.timestamp,
        datatype=_BOOLEAN,
        boolean_value=True,
    )
    return f"{NAMESPACE}/{group}/NCMD/{name}", payload.SerializeToString()
