"""Split records into chunks that each fit in one request."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from latentwatch.batch import Batch
from latentwatch.columns import Columns
from latentwatch.formats import block
from latentwatch.formats.json import JsonReader
from latentwatch.formats.records import combine

JSON_RECORDS = 1000  # in one request
JSON_VALUES = 100_000
MAX_BYTES = 1_000_000  # nginx refuses a body over 1 MiB, unless it is told otherwise

Chunk = bytes | tuple[Batch, Columns]


def chunks(
    records: object, ask_columns: Callable[[], Columns], as_batches: bool
) -> Iterator[tuple[Chunk, range | None]]:
    """Tables become batches. Dicts become JSON, which needs no columns, unless `as_batches`.

    Tables go oldest first, so each of their chunks comes with its rows' numbers in the input.
    """
    if isinstance(records, Mapping):
        records = [records]
    if isinstance(records, Sequence) and all(isinstance(x, Mapping) for x in records):
        limit = records_per_chunk(records)
        parts = (list(records[start : start + limit]) for start in range(0, len(records), limit))
        if not as_batches:
            for part in parts:
                yield from ((body, None) for body in _json_bodies(part))
            return
        reader = JsonReader(columns := ask_columns())
        yield from (((combine([reader.read(as_json(x))], columns), columns), None) for x in parts)
        return
    from latentwatch.formats.frame import to_batch  # polars loads only when it is needed
    from latentwatch.tables.sources import pieces

    columns = ask_columns()
    for table, rows in pieces(records, columns):
        start = 0
        for batch in block.split(to_batch(table, columns, columns.meta)):
            for fitting in _blocks(batch, columns):
                yield (fitting, columns), rows[start : (start := start + len(fitting))]


def _json_bodies(records: list[Any]) -> Iterator[bytes]:
    if len(body := as_json(records)) <= MAX_BYTES or len(records) == 1:
        yield body
    else:
        yield from _json_bodies(records[: len(records) // 2])
        yield from _json_bodies(records[len(records) // 2 :])


def _blocks(batch: Batch, columns: Columns) -> Iterator[Batch]:
    size = batch.values.nbytes + len(msgspec.json.encode((columns.sensors, batch.meta)))
    if size <= MAX_BYTES or len(batch) == 1:
        yield batch
    else:
        yield from _blocks(batch.slice(0, len(batch) // 2), columns)
        yield from _blocks(batch.slice(len(batch) // 2, len(batch)), columns)


def records_per_chunk(records: Sequence[Mapping[str, Any]]) -> int:
    widest = max(map(len, records), default=1)
    return max(1, min(JSON_RECORDS, JSON_VALUES // max(widest, 1)))


def as_json(content: object) -> bytes:
    encoded = msgspec.json.encode(content, enc_hook=_to_builtin)
    if b"null" not in encoded:
        return encoded
    # msgspec writes infinity as null, which would be imputed instead of flagged.
    return json.dumps(content, separators=(",", ":"), default=_to_builtin).encode()


def _to_builtin(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, float):
        return float(value)
    return value.item() if hasattr(value, "item") else str(value)
