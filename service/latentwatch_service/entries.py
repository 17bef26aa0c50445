"""Read stream entries (blocks, JSON bodies and pairs, in any mix) as one batch."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from latentwatch import block
from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError
from latentwatch.records import RecordReader, Rows

Entry = tuple[bytes, list[bytes]]  # its id; then name, value, name, value...

MAX_BODY_BYTES = 16 * 2**20
READ_BYTES = 4 * 2**20  # one commit takes entries until it has this much...
READ_RECORDS = 8192  # ...or this many records, each of which may become an event


@dataclass(slots=True)
class Intake:
    """A run of one partition's entries, and where in them each record came from."""

    partition: int
    after: str  # the cursor that it follows
    batch: Batch = field(init=False)
    ids: list[bytes] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # each entry's first row in the batch
    originals: dict[int, str] = field(default_factory=dict)  # of the rejected rows
    surplus: int = 0  # records in blocks, beyond one for each block
    size: int = 0  # bytes, roughly

    @property
    def last(self) -> str:
        return self.ids[-1].decode() if self.ids else self.after

    def origin(self, row: int) -> tuple[str, int]:
        """The id of the entry that held a row, and the row's place in it."""
        entry = bisect_right(self.starts, row) - 1
        return self.ids[entry].decode(), row - self.starts[entry]


def read_entries(
    entries: Sequence[Entry], reader: RecordReader, partition: int, after: str
) -> Intake:
    """Take entries from the front until the budget is spent."""
    intake = Intake(partition, after)
    batches: list[Batch] = []
    rows, done = Rows(), 0  # records since the last block, and those before them
    for entry_id, pairs in entries:
        start = done + len(rows.rows)
        if intake.size >= READ_BYTES or start >= READ_RECORDS:
            break
        intake.ids.append(entry_id)
        intake.starts.append(start)
        names = pairs[::2]
        body = pairs[2 * names.index(b"body") + 1] if b"body" in names else None
        intake.size += 10 * len(pairs) if body is None else len(body)
        rejected = len(rows.rejected)
        try:
            if body is None:
                reader.add_pairs(rows, names, pairs)
            elif len(body) > MAX_BODY_BYTES:
                raise LatentwatchError(f"the entry is over {MAX_BODY_BYTES // 2**20} MiB")
            elif not body.startswith(block.MAGIC):
                reader.add_json(rows, body)
            else:
                batch = block.decode(body, reader.columns)
                batches += [reader.batch(rows), batch] if rows.rows else [batch]
                rows, done = Rows(), start + len(batch)
                intake.surplus += len(batch) - 1
                if batch.rejected:
                    _keep_block_originals(intake, start, body, batch)
                continue
        except LatentwatchError as error:
            reader.reject(rows, None, str(error))
        if len(rows.rejected) > rejected:
            _keep_originals(intake, start, body, rows, start - done)
    if rows.rows or not batches:
        batches.append(reader.batch(rows))
    intake.batch = Batch.concatenate(batches)
    return intake


def _keep_originals(intake: Intake, start: int, body: bytes | None, rows: Rows, first: int) -> None:
    """A lone record is kept as it was sent; of an array, only the items that failed."""
    if body is not None and len(rows.rows) == first + 1:
        intake.originals[start] = body[:MAX_BODY_BYTES].decode(errors="backslashreplace")
        return
    for row in range(first, len(rows.rows)):
        if row in rows.rejected:
            intake.originals[start + row - first] = _as_json(rows.originals[row])


def _keep_block_originals(intake: Intake, start: int, body: bytes, batch: Batch) -> None:
    sensors, values, meta = block.unpack(body)
    for row in batch.rejected:
        record = {key: column[row] for key, column in meta.items()}
        record.update(zip(sensors, values[row].tolist(), strict=True))
        intake.originals[start + row] = _as_json(record)


def _as_json(record: object) -> str:
    return json.dumps(record, ensure_ascii=False)  # msgspec would write infinity as null
