"""Merge Telegraf's metrics into flat records."""

from typing import Any

from latentwatch.model.manifest import Columns

ASSET_TAGS = ("asset", "device", "host")  # after the model's own asset column


def is_metric(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("fields"), dict)


def merge(items: list[Any], columns: Columns) -> list[Any]:
    """Items of one asset and time become one record, for some inputs send one sensor in each.

    A sensor that comes again starts another record, since times may be rounded to the second.
    """
    sensors, records = set(columns.sensors), list[Any]()
    open_records: dict[str, dict[str, Any]] = {}
    for item in items:
        if not is_metric(item):
            records.append(item)
            continue
        tags = item["tags"] if isinstance(item.get("tags"), dict) else {}
        asset = next(
            (tags[tag] for tag in (columns.asset_column, *ASSET_TAGS) if tag in tags), None
        )
        readings = {}
        for field, value in item["fields"].items():
            name = str(item.get("name"))
            spellings = (field, f"{name}_{field}", name if field == "value" else field)
            if sensor := next(filter(sensors.__contains__, spellings), None):
                readings[sensor] = value
        key = repr((asset, item.get("timestamp")))
        record = open_records.get(key)
        if record is None or not record.keys().isdisjoint(readings):
            record = open_records[key] = {"asset": asset, "time": item.get("timestamp")}
            records.append(record)
        record |= readings | {tag: tags[tag] for tag in columns.tag_columns if tag in tags}
    return records
