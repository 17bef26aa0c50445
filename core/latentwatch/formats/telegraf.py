"""Merge Telegraf's metrics into flat records."""

from typing import Any

from latentwatch.columns import Columns
from latentwatch.formats.names import fold
from latentwatch.formats.quality import is_bad
from latentwatch.formats.records import layout_of
from latentwatch.limits import check_table_size

NESTED_KEYS = {"metrics", "fields"}  # an array or object under one of them marks Telegraf's JSON
ASSET_TAGS = ("device", "host")  # if no tag names the asset as the model does


def flatten(content: Any, columns: Columns) -> list[Any]:
    """The records of a JSON document. Telegraf's metrics of one asset and time become one record.

    A sensor that comes again starts another record, since times may be rounded to the second.
    """
    if _holds(content, "metrics", list, columns):
        content = content["metrics"]
    items = content if isinstance(content, list) else [content]
    check_table_size(len(items))
    if not items or not _holds(items[0], "fields", dict, columns):
        return items
    sensors, records = set(map(fold, columns.sensors)), list[Any]()
    asset_tags = [fold(name) for name in (*columns.meta["asset"], *ASSET_TAGS)]
    other_tags = set(map(fold, columns.tag_columns))
    open_records: dict[str, dict[str, Any]] = {}
    for item in items:
        if not (isinstance(item, dict) and isinstance(item.get("fields"), dict)):
            records.append(item)
            continue
        tags = item["tags"] if isinstance(item.get("tags"), dict) else {}
        folded = {fold(tag): value for tag, value in tags.items()}
        asset = next((folded[tag] for tag in asset_tags if folded.get(tag, "") != ""), None)
        readings, series = _readings(item, folded, sensors), repr((asset, item.get("timestamp")))
        record = open_records.get(series)
        if record is None or not record.keys().isdisjoint(readings):
            record = open_records[series] = {"asset": asset, "time": item.get("timestamp")}
            records.append(record)
        record |= readings | {tag: tags[tag] for tag in tags if fold(tag) in other_tags}
    return records


def _holds(content: Any, key: str, kind: type, columns: Columns) -> bool:
    """Whether an object has this key of Telegraf's, and is not a flat record that has it too."""
    is_nested = isinstance(content, dict) and isinstance(content.get(key), kind)
    return is_nested and len(layout_of(columns, content).reading_keys) < 2


def _readings(item: dict[str, Any], tags: dict[str, Any], sensors: set[str]) -> dict[str, Any]:
    """The fields that are sensors, by their own name or with the measurement's."""
    readings, measurement, quality = {}, str(item.get("name"))[:1000], tags.get("quality")
    for field, value in item["fields"].items():
        names = [field, f"{measurement}_{field}"]
        names += [measurement, str(tags.get("sensor"))] * (fold(field) == "value")
        if sensor := next((name for name in names if fold(name) in sensors), None):
            readings[sensor] = value
        elif fold(field) == "quality":
            quality = value
    return dict.fromkeys(readings) if len(readings) == 1 and is_bad(quality) else readings
