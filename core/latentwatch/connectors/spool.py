"""The records that wait on disk for the service, and what a source must remember with them."""

import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from latentwatch.client.retry import new_idempotency_key
from latentwatch.connectors.records import Record
from latentwatch.errors import LatentwatchError

ROW_VALUES = 1000  # a row is closed when it holds this many
ROW_OVERHEAD = 16  # bytes that SQLite adds to each
REQUEST_BYTES = 300_000  # of rows. As JSON they stay well under the 1 MiB that nginx allows.

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS waiting (id INTEGER PRIMARY KEY AUTOINCREMENT, readings, records);
CREATE TABLE IF NOT EXISTS request (request);
CREATE TABLE IF NOT EXISTS marks (kind, name, value, PRIMARY KEY (kind, name)) WITHOUT ROWID;
COMMIT;
"""
_TOTALS = f"SELECT total(length(records) + {ROW_OVERHEAD}), total(readings) FROM waiting"
_decode_records = msgspec.msgpack.Decoder(list[Record]).decode

Marks = dict[tuple[str, str], object]  # by kind and name


class SpoolError(LatentwatchError):
    pass


class Request(msgspec.Struct, array_like=True):
    key: str
    body: bytes
    sizes: list[int]  # the number of readings in each record


class Spool:
    """A queue in one SQLite file, which one process holds. Every change is synced to disk.

    *Marks* are a source's own state, such as how far it has read. They are stored in one
    transaction with the records, so that after a crash the two agree.
    """

    def __init__(self, path: Path, budget: int) -> None:
        self.path, self._budget, self._lock = path, budget, threading.Lock()
        with self._explained():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=2, check_same_thread=False)
            self._db.executescript(_SCHEMA)
            self._bytes, self._readings = map(int, self._db.execute(_TOTALS).fetchone())
            row = self._db.execute("SELECT request FROM request").fetchone()
        self.request = msgspec.msgpack.decode(row[0], type=Request) if row else None
        self.id: str = self.marks("spool").get("id") or secrets.token_hex(6)
        self.append([], {("spool", "id"): self.id})

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def waiting(self) -> int:
        """How many readings the service has yet to answer for."""
        request = self.request
        return self._readings + (sum(request.sizes) if request else 0)

    def marks(self, kind: str) -> dict[str, Any]:
        with self._transaction():
            rows = self._db.execute("SELECT name, value FROM marks WHERE kind = ?", [kind])
            return {name: msgspec.msgpack.decode(value) for name, value in rows}

    def append(self, records: Sequence[Record], marks: Marks) -> int:
        """Returns how many of the oldest readings were dropped to stay within the budget."""
        rows = list(_rows(records))
        changed = [(*key, msgspec.msgpack.encode(value)) for key, value in marks.items()]
        with self._transaction():
            self._db.executemany("INSERT INTO waiting (readings, records) VALUES (?, ?)", rows)
            self._db.executemany("REPLACE INTO marks VALUES (?, ?, ?)", changed)
            self._bytes += sum(len(blob) + ROW_OVERHEAD for _, blob in rows)
            self._readings += sum(readings for readings, _ in rows)
            if self._bytes <= self._budget:
                return 0
            return self._remove(self._oldest(self._bytes - self._budget)[0])

    def seal(self, encode: Callable[[list[Record]], tuple[bytes, list[int]]]) -> None:
        """Replace the oldest records by a request, which every retry then sends unchanged."""
        with self._transaction():
            last, blobs = self._oldest(REQUEST_BYTES)
            body, sizes = encode([record for blob in blobs for record in _decode_records(blob)])
            if sizes:
                self.request = Request(new_idempotency_key(), body, sizes)
                row = [msgspec.msgpack.encode(self.request)]
                self._db.execute("INSERT INTO request VALUES (?)", row)
            self._remove(last)

    def finish_request(self) -> None:
        with self._transaction():
            self._db.execute("DELETE FROM request")
            self.request = None

    def _oldest(self, size: int) -> tuple[int, list[bytes]]:
        last, blobs = 0, []
        rows = self._db.execute("SELECT id, records FROM waiting ORDER BY id")
        while size > 0 and (row := rows.fetchone()):
            last = row[0]
            blobs.append(row[1])
            size -= len(row[1]) + ROW_OVERHEAD
        rows.close()
        return last, blobs

    def _remove(self, last: int) -> int:
        size, readings = map(int, self._db.execute(f"{_TOTALS} WHERE id <= ?", [last]).fetchone())
        self._db.execute("DELETE FROM waiting WHERE id <= ?", [last])
        self._bytes -= size
        self._readings -= readings
        return readings

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._explained(), self._db:
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if code == "SQLITE_BUSY":
                raise SpoolError(
                    "the same connector is already running on this machine, and a second would "
                    "send every reading twice; stop it, or give this one a --name of its own"
                ) from None
            is_damaged = code in ("SQLITE_CORRUPT", "SQLITE_NOTADB")
            remedy = "move it away" if is_damaged else "make room, or choose another --data-dir"
            raise SpoolError(f"cannot use the spool {self.path}: {error}; {remedy}") from None


def _rows(records: Sequence[Record]) -> Iterator[tuple[int, bytes]]:
    start = readings = 0
    for end, record in enumerate(records, 1):
        readings += len(record.values)
        if readings >= ROW_VALUES or end == len(records):
            yield readings, msgspec.msgpack.encode(records[start:end])
            start, readings = end, 0
