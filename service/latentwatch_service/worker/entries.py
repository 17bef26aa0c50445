"""The decode stage on the stream: read entries (blocks, JSON and pairs, in any mix) as a batch."""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter

import numpy as np

from latentwatch.batch import Batch, Floats, is_absent
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.formats import block
from latentwatch.formats.json import JsonReader, parse_records
from latentwatch.formats.pairs import PairsReader
from latentwatch.formats.records import Decoded, combine
from latentwatch.limits import MAX_BODY_BYTES
from latentwatch_service.storage import control
from latentwatch_service.storage.partition import Entry, Span

PAIR_BYTES = 200  # the memory of one pair as Python objects
BATCH_BYTES = 4 * 2**20  # one commit takes entries until it has this much...
BATCH_RECORDS = 8192  # ...or this many records, each of which may become an event


@dataclass
class EntryBatch:
    """A run of one partition's entries, decoded."""

    entries: Sequence[Entry]
    batch: Batch
    starts: list[int]  # each entry's first row in the batch
    arrivals: Floats  # when Redis received each record, in seconds
    size: int  # bytes, roughly
    extra_records: int = 0  # records in blocks, beyond one for each block

    def span(self, after: str) -> Span:
        last = self.entries[-1][0].decode() if self.entries else after
        return Span(after, last, len(self.entries), self.extra_records)

    def rows_from(self, first: int) -> int:
        """How many rows the entry has that starts at this row."""
        following = bisect_right(self.starts, first)
        return (self.starts[following] if following < len(self.starts) else len(self.batch)) - first

    def origin(self, row: int) -> tuple[Entry, int]:
        """The entry that held a row, and the row's place in it."""
        entry = bisect_right(self.starts, row) - 1
        return self.entries[entry], row - self.starts[entry]


def decode_entries(
    entries: Sequence[Entry], reader: JsonReader, failed: Mapping[bytes, str] = {}
) -> EntryBatch:
    """Take entries from the front until the batch is full, or up to the next control message.

    The `failed` entries, given by id with a reason, are rejected unread.
    """
    bodies = [pairs[1] for _, pairs in entries if len(pairs) == 2 and pairs[0] == b"body"]
    size = sum(map(len, bodies))
    is_plain = 0 < len(bodies) == len(entries) and size < BATCH_BYTES and not failed
    if is_plain and (batch := reader.read_each(bodies)):
        return EntryBatch(entries, batch, list(range(len(entries))), arrivals_of(entries), size)

    columns, parts, starts = reader.columns, list[Decoded](), list[int]()
    size = records = extra_records = 0
    pairs_reader = None
    for entry_id, pairs in entries:
        names = pairs[::2]
        body = pairs[2 * names.index(b"body") + 1] if b"body" in names else None
        is_control = len(pairs) == 2 and body and body.startswith(control.PREFIXES)
        if size >= BATCH_BYTES or records >= BATCH_RECORDS or (is_control and starts):
            break
        starts.append(records)
        size += PAIR_BYTES * len(names) if body is None else len(body)
        try:
            if entry_id in failed:
                raise LatentwatchError(failed[entry_id])
            if body is None:
                if pairs_reader is None or pairs_reader.names != names:
                    pairs_reader = PairsReader(columns, names)
                parts.append(pairs_reader.read(pairs))
            elif len(body) > MAX_BODY_BYTES:
                raise LatentwatchError(f"the entry is over {MAX_BODY_BYTES // 2**20} MiB")
            elif is_control and control.decode(body):
                continue
            elif body.startswith(block.MAGIC):
                parts.append(block.decode(body, columns))
                extra_records += max(len(parts[-1]) - 1, 0)
            else:
                parts.append(reader.read(body))
        except LatentwatchError as error:
            parts.append(Batch.rejection(columns, str(error)))
        records += len(parts[-1])
    entries = entries[: len(starts)]
    arrivals = np.repeat(arrivals_of(entries), np.diff([*starts, records]))
    return EntryBatch(entries, combine(parts, columns), starts, arrivals, size, extra_records)


def arrivals_of(entries: Sequence[Entry]) -> Floats:
    """An entry's id starts with the millisecond of its arrival."""
    ids = b"-".join(map(itemgetter(0), entries))
    arrivals: Floats = np.fromiter(map(float, ids.split(b"-")[::2]), float, len(entries)) / 1000
    return arrivals


def control_message(entry: Entry) -> control.Control | None:
    """None for any other entry. A damaged message becomes a dead letter in `decode_entries`."""
    if (
        len(pairs := entry[1]) == 2
        and pairs[0] == b"body"
        and pairs[1].startswith(control.PREFIXES)
    ):
        with suppress(LatentwatchError):
            return control.decode(pairs[1])
    return None


def originals(entry: Entry, rows: int, columns: Columns) -> Callable[[int], str]:
    """What was sent for each of an entry's rows. One that was rejected whole has a single row."""
    fields = dict(zip(entry[1][::2], entry[1][1::2], strict=True))
    body = fields.get(b"body")
    if body is None:
        pairs = {_as_text(name): _as_text(value) for name, value in fields.items()}
        return lambda _: _as_json(pairs)
    with suppress(Exception):  # it may be a dead letter because it cannot be decoded
        if body.startswith(block.MAGIC):
            sensors, values, meta = block.unpack(body)
            if len(values) == rows:
                return lambda row: as_record(Batch(values, meta), row, sensors)
        elif rows > 1 and len(items := parse_records(body, columns)) == rows:
            return lambda row: _as_json(items[row])
    return lambda _: _as_text(body[: 2**20])


def as_record(batch: Batch, row: int, sensors: Sequence[str]) -> str:
    """One row as JSON, with the sensors that it names."""
    values, meta = batch.values[row], {role: column[row] for role, column in batch.meta.items()}
    readings = compress(zip(sensors, values.tolist(), strict=True), ~is_absent(values))
    return _as_json(meta | dict(readings))


def _as_text(content: bytes) -> str:
    return content.decode(errors="backslashreplace")


def _as_json(record: object) -> str:
    return json.dumps(record, ensure_ascii=False)  # msgspec would write infinity as null
