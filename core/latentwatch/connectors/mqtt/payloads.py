"""Read the payload of a plain MQTT message: one value, or JSON that may be nested."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from pydantic_core import from_json

from latentwatch.batch import Scalar
from latentwatch.connectors.mqtt.topics import Match
from latentwatch.connectors.records import Record
from latentwatch.formats.names import fold
from latentwatch.limits import MAX_BODY_BYTES, MAX_NAME_LENGTH

# The keys that mean something, most trusted first.
KEYS = {
    "time": ("time", "timestamp", "ts", "sourcetimestamp", "datetime"),
    "quality": ("quality",),
    "asset": ("asset",),
}
HEADERS = ("header", "meta", "metadata", "tags")  # objects that may hold a time or an asset
# An object with a value is one reading. In it these count too.
VALUE_KEYS = {"value": ("value", "v", "val")}
READING_KEYS = {"time": ("t",), "quality": ("q",), "name": ("sensor", "name", "tag", "id")}
_KNOWN_KEYS = set(chain(*KEYS.values(), *VALUE_KEYS.values(), *READING_KEYS.values()))
_MAX_INTEGER = 2**63
_CACHED_KEYS = 50  # objects with more keys are not worth caching


def read_payload(payload: bytes, topic: Match) -> list[Record]:
    """A record's time is None if the payload has none. Raises `ValueError` with the reason."""
    if len(payload) > MAX_BODY_BYTES:
        raise ValueError(f"it is over {MAX_BODY_BYTES // 2**20} MiB")
    try:
        content = from_json(payload)
    except ValueError:
        content = _lenient(payload)
    if not isinstance(content, dict | list):
        return [Record(topic.asset, None, {topic.sensor or topic.rest: _scalar(content)})]
    around = Record(topic.asset, None, {})
    records = [*_read(content, topic.sensor or "", around, topic), around]
    if not (records := [record for record in records if record.values]):
        raise ValueError("it holds no value")
    return records


def _lenient(payload: bytes) -> Any:
    """Bare words such as ON, and what PLCs add: a byte order mark, or zeros as padding."""
    try:
        text = payload.decode("utf-8-sig").strip("\0 \t\r\n")
    except UnicodeDecodeError:
        raise ValueError("it is not text; if it is Sparkplug B, give --sparkplug") from None
    if text.startswith(("{", "[", '"')):
        try:
            return from_json(text)
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
    if not text.isprintable() or len(text) > MAX_NAME_LENGTH:
        raise ValueError("it is neither a value nor JSON")
    return text


def _read(content: Any, path: str, around: Record, topic: Match) -> Iterator[Record]:
    """Add plain values to `around`. Yields the records that have a time or quality of their own."""
    if isinstance(content, dict):
        yield from _read_object(content, path, around, topic, has_key=bool(path))
    elif isinstance(content, list):
        for place, item in enumerate(content):
            if isinstance(item, dict):  # a batch of rows, or of readings
                row = Record(around.asset, around.time, {}, around.quality)
                yield from _read_object(item, path, row, topic, has_key=bool(topic.sensor))
                yield row
            else:
                yield from _read(item, f"{path or topic.rest}.{place}", around, topic)
    else:
        around.values[path] = _scalar(content)


def _read_object(
    content: dict[str, Any], path: str, around: Record, topic: Match, has_key: bool
) -> Iterator[Record]:
    roles, own = _described(content)
    for key in HEADERS:
        if isinstance(header := content.get(key), dict):
            own = {
                role: x for role, x in _described(header)[1].items() if role in ("time", "asset")
            } | own
    asset = own.get("asset") if around.asset is None else around.asset
    time, quality = own.get("time", around.time), own.get("quality", around.quality)
    record = around
    if (asset, time, quality) != (around.asset, around.time, around.quality):
        yield (record := Record(asset, time, {}, quality))
    if "value" in own:
        is_named = not has_key and own.get("name") is not None
        name = f"{path}.{own['name']}".lstrip(".") if is_named else path
        record.values[name or topic.rest] = own["value"]
        return
    taken = {roles.get(role) for role in own}
    for key, item in content.items():
        if key not in taken:
            yield from _read(item, f"{path}.{key}" if path else key, record, topic)


def _described(content: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """By role, the key that plays it, and its value unless that is nested."""
    keys = tuple(content)
    roles = (_cached_roles if len(keys) <= _CACHED_KEYS else _roles)(keys)
    plain = (x for x in roles.items() if not isinstance(content[x[1]], dict | list))
    return roles, {role: _scalar(content[key]) for role, key in plain}


def _roles(keys: tuple[str, ...]) -> dict[str, str]:
    """The key that plays each role."""
    folded = {fold(key): key for key in keys}

    def find(table: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
        return {
            role: folded[name]
            for role, names in table.items()
            for name in reversed(names)
            if name in folded
        }

    value = find(VALUE_KEYS)
    if value and (fold(value["value"]) == "value" or folded.keys() <= _KNOWN_KEYS):
        return find(READING_KEYS) | find(KEYS) | value
    return find(KEYS)  # beside other keys, `v` is rather a voltage


_cached_roles = lru_cache(1024)(_roles)


def _scalar(value: Any) -> Scalar:
    """Within what the spool can store. The service refuses a name that is cut here."""
    if type(value) is str:
        return value[: MAX_NAME_LENGTH + 1]
    if type(value) is int and abs(value) >= _MAX_INTEGER:
        return float(str(value))
    return value  # type: ignore[no-any-return]
