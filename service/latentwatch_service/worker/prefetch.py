"""Read a partition's entries. With a backlog, Redis prepares the next ones during scoring."""

import asyncio

from latentwatch_service.storage.partition import Entry, Partition
from latentwatch_service.worker.entries import BATCH_BYTES, BATCH_RECORDS, EntryBatch

MIN_ENTRIES, MAX_ENTRIES = 4, 4096  # in one read


class Prefetcher:
    def __init__(self, partition: Partition, cursor: str) -> None:
        self._partition, self._last_read = partition, cursor
        self._queue: list[Entry] = []
        self._count, self._is_behind = MIN_ENTRIES, False
        self._reading: asyncio.Task[None] | None = None

    async def entries(self) -> list[Entry]:
        """The entries that follow the last batch. Empty if none comes within a second."""
        if self._reading and len(self._queue) < self._count:
            reading, self._reading = self._reading, None
            await reading
        if not self._queue:
            await self._read(wait=True)
        if self._is_behind and not self._reading:
            self._reading = asyncio.create_task(self._read(wait=False))
        return self._queue[: self._count]

    @property
    def is_reading(self) -> bool:
        return self._reading is not None

    def advance(self, done: EntryBatch) -> None:
        del self._queue[: len(done.entries)]
        # XREAD limits only the number of entries, so estimate how many fill a batch.
        filled = max(done.size / BATCH_BYTES, len(done.batch) / BATCH_RECORDS, 1 / 8)
        self._count = max(MIN_ENTRIES, min(MAX_ENTRIES, int(len(done.entries) / filled)))

    def close(self) -> None:
        if self._reading and not self._reading.cancel():
            self._reading.exception()  # or asyncio would log that nobody looked at it

    async def _read(self, wait: bool) -> None:
        count = self._count
        entries = await self._partition.read(self._last_read, count, wait)
        self._queue += entries
        self._is_behind = len(entries) == count
        self._last_read = entries[-1][0].decode() if entries else self._last_read
