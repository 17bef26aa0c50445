"""Read stream entries (blocks, JSON bodies and pairs, in any mix) as one batch."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter

import msgspec
import numpy as np

from latentwatch.batch import Batch, Floats
from latentwatch.errors import LatentwatchError
from latentwatch.formats import block
from latentwatch.formats.json import decode_any
from latentwatch.formats.records import RecordReader, Rows
from latentwatch.model.manifest import Columns

Entry = tuple[bytes, list[bytes]]  # its id; then name, value, name, value...

RESET = b"\x00LWR"  # then an asset. It travels with the records, so that it keeps its place.
MAX_BODY_BYTES = 16 * 2**20
PAIR_BYTES = 200  # as Python objects; counted so, few enough come at once to stay in the cache
READ_BYTES = 4 * 2**20  # one commit takes entries until it has this much...
READ_RECORDS = 8192  # ...or this many records, each of which may become an event

_decode_floats = msgspec.json.Decoder(list[float]).decode


@dataclass(slots=True)
class EntryBatch:
    """A run of one partition's entries, and where in them each record came from."""

    partition: int
    after: str  # the cursor that it follows
    batch: Batch = field(init=False)
    entries: Sequence[Entry] = ()
    starts: list[int] = field(default_factory=list)  # each entry's first row in the batch
    surplus: int = 0  # records in blocks, beyond one for each block
    size: int = 0  # bytes, roughly
    reset: str | None = None  # an asset whose history ends with this run

    @property
    def last(self) -> str:
        return self.entries[-1][0].decode() if self.entries else self.after

    def origin(self, row: int) -> tuple[Entry, int]:
        """The entry that held a row, and the row's place in it."""
        entry = bisect_right(self.starts, row) - 1
        return self.entries[entry], row - self.starts[entry]

    def arrivals(self) -> Floats:
        """When Redis received each record, in seconds."""
        ids = b",".join(map(itemgetter(0), self.entries)).replace(b"-", b",")
        arrived = np.array(_decode_floats(b"[%b]" % ids)[::2])  # milliseconds, sequence, ...
        return np.repeat(arrived / 1000, np.diff(np.array([*self.starts, len(self.batch)])))


def read_entries(
    entries: Sequence[Entry], reader: RecordReader, partition: int, after: str
) -> EntryBatch:
    """Take entries from the front until the budget is spent, or up to and with a reset."""
    entry_batch = EntryBatch(partition, after)
    bodies = [pairs[1] for _, pairs in entries if len(pairs) == 2 and pairs[0] == b"body"]
    size = sum(map(len, bodies))
    if len(bodies) == len(entries) and size < READ_BYTES and (clean := reader.read_each(bodies)):
        entry_batch.batch, entry_batch.entries, entry_batch.size = clean, entries, size
        entry_batch.starts = list(range(len(entries)))
        return entry_batch
    batches: list[Batch] = []
    rows, done = Rows(), 0  # records since the last block, and those before them
    for _, pairs in entries:
        start = done + len(rows.rows)
        if entry_batch.size >= READ_BYTES or start >= READ_RECORDS:
            break
        entry_batch.starts.append(start)
        names = pairs[::2]
        try:
            if b"body" not in names:
                entry_batch.size += PAIR_BYTES * len(names)
                reader.add_pairs(rows, names, pairs)
                continue
            body = pairs[2 * names.index(b"body") + 1]
            entry_batch.size += len(body)
            if len(body) > MAX_BODY_BYTES:
                raise LatentwatchError(f"the entry is over {MAX_BODY_BYTES // 2**20} MiB")
            if not body.startswith((block.MAGIC, RESET)):
                reader.add_json(rows, body)
            elif body.startswith(RESET):
                entry_batch.reset = body.removeprefix(RESET).decode(errors="replace")
                break
            else:
                batch = block.decode(body, reader.columns)
                batches += [reader.batch(rows), batch] if rows.rows else [batch]
                rows, done = Rows(), start + len(batch)
                entry_batch.surplus += len(batch) - 1
        except LatentwatchError as error:
            reader.reject(rows, str(error))
    if rows.rows or not batches:
        batches.append(reader.batch(rows))
    entry_batch.entries, entry_batch.batch = (
        entries[: len(entry_batch.starts)],
        Batch.concatenate(batches),
    )
    return entry_batch


def originals(entry: Entry, columns: Columns) -> Callable[[int], str]:
    """What was sent for each record of an entry: its part of an array or block, or the whole."""
    fields = dict(zip(entry[1][::2], entry[1][1::2], strict=True))
    body = fields.get(b"body")
    if body is None:
        pairs = {_as_text(name): _as_text(value) for name, value in fields.items()}
        return lambda _: _as_json(pairs)
    with suppress(LatentwatchError):
        if body.startswith(block.MAGIC):
            sensors, values, meta = block.unpack(body)
            return lambda row: _as_json(
                {key: column[row] for key, column in meta.items()}
                | dict(zip(sensors, values[row].tolist(), strict=True))
            )
        if len(body) <= MAX_BODY_BYTES and len(items := decode_any(body, columns)) > 1:
            return lambda row: _as_json(items[row])
    return lambda _: _as_text(body[: 2**20])


def _as_text(content: bytes) -> str:
    return content.decode(errors="backslashreplace")


def _as_json(record: object) -> str:
    return json.dumps(record, ensure_ascii=False)  # msgspec would write infinity as null
