"""Score one partition: read from the cursor, judge, commit, and again."""

import asyncio
import contextlib
import logging
import time

import msgspec

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.history.retraining_buffer import RetrainingBuffer
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.summaries import SummaryBuilder
from latentwatch_service.storage.store import Cursors, Output
from latentwatch_service.worker.checkpoint import hand_over
from latentwatch_service.worker.entries import (
    READ_BYTES,
    READ_RECORDS,
    Entry,
    EntryBatch,
    read_entries,
)
from latentwatch_service.worker.events import judge
from latentwatch_service.worker.pipeline import Memory

log = logging.getLogger("latentwatch")

PAUSE = 0.1  # seconds before trying again
SUMMARY_SECONDS = 1.0  # between checkpoints, pulses and looks for silent assets
FEWEST_ENTRIES, MOST_ENTRIES = 4, 4096  # in one read
FAILURES_TO_ALARM = 3
TURNS_TO_SEND = 4  # of the event loop, before redis-py has written a command


class Worker:
    def __init__(self, detector: Detector, partition: int, metrics: Metrics, budget: int) -> None:
        self._detector, self._partition = detector, partition
        self._metrics, self._budget = metrics, budget
        self._name = f"{detector.name}, partition {partition}"
        self._failures = 0
        self._complaint = ""
        self._ahead: asyncio.Task[list[Entry]] | None = None
        self._committing = asyncio.Lock()
        self._task = asyncio.create_task(self._supervise())

    @property
    def healthy(self) -> bool:
        return self._failures < FAILURES_TO_ALARM and not self._task.done()

    async def stop(self) -> None:
        # Python 3.11's `wait_for`, with which redis-py sends, can swallow a cancellation.
        while not self._task.done():
            async with self._committing:  # a commit that landed late would take the lease back
                self._task.cancel()
                if self._ahead:
                    self._ahead.cancel()
            await asyncio.wait([self._task], timeout=PAUSE)
        with contextlib.suppress(*REDIS_ERRORS):  # then the lease lapses by itself
            if self._failures:  # a replay would only fail again
                await self._detector.store.release(self._partition)
            else:
                await hand_over(self._detector, self._detector.active, self._partition)

    async def _supervise(self) -> None:
        """Whatever goes wrong, drop what is in hand and start again from Redis's cursor."""
        while True:
            try:
                cursors = await self._detector.store.claim(self._partition)
                if cursors and await self._work(cursors):
                    continue
            except REDIS_ERRORS as error:
                self._complain(f"waiting for Redis: {error}")
            except Exception:
                self._failures += 1
                log.exception("%s: the worker failed, and starts again", self._name)
                await asyncio.sleep(min(self._failures, 10) * 5 * PAUSE)
            await asyncio.sleep(PAUSE)

    async def _work(self, cursors: Cursors) -> bool:
        """Go on until a commit is refused or the settings change. True: start again at once."""
        store, active, partition = self._detector.store, self._detector.active, self._partition
        memory = await Memory.recall(self._detector, active, partition, cursors)
        retraining_buffer, summary_builder = (
            RetrainingBuffer(active.model.sensors),
            SummaryBuilder(active.model),
        )
        self._ahead = None
        cursor, count, now, summed_up = cursors.scored, FEWEST_ENTRIES, 0.0, time.monotonic()
        while True:
            entries = await (self._ahead or store.read(partition, cursor, count))
            entry_batch = read_entries(entries, active.reader, partition, cursor)
            await self._read_ahead(entry_batch, behind=len(entries) == count)
            with self._metrics.inference(len(entry_batch.batch)):
                found = memory.take_in(entry_batch)
            retraining_buffer.add(entry_batch.batch, found.seconds)
            summary_builder.add(found.scores, list(found.tops))
            now = float(found.arrivals[-1]) if len(found.arrivals) else now

            if sums_up := not entries or time.monotonic() > summed_up + SUMMARY_SECONDS:
                summed_up = time.monotonic()
            incidents = found.incidents + (memory.silences(now) if sums_up else [])
            output = Output(
                len(entry_batch.batch) - len(entry_batch.batch.rejected),
                found.comparison,
                *judge(entry_batch, found.scores, found.tops),
                incidents=list(map(msgspec.json.encode, incidents)),
                recent=retraining_buffer.take(sums_up),
                pulse=summary_builder.take(time.time()) if sums_up else [],
                checkpoint=memory.checkpoint(sums_up),
            )
            async with self._committing:  # with no entries, this mostly just renews the lease
                commit = await store.commit(
                    entry_batch, output, active.settings.revision, self._budget
                )
                if commit.outcome != "committed":
                    break
                self._metrics.committed(found.scores, found.arrivals, output, commit)
            cursor, count = entry_batch.last, _next_count(entry_batch)
            now = now if entries else commit.at_ms / 1000
            self._failures, self._complaint = 0, ""
            if commit.lost:
                message = "%s: %d unscored records were trimmed or deleted by someone else"
                log.error(message, self._name, commit.lost)

        if commit.outcome == "resettled":
            await self._detector.refresh()
        elif commit.outcome == "paused":
            self._complain(f"paused until consumer group {commit.paused_by!r} catches up")
            await asyncio.sleep(5 * PAUSE)
        return commit.outcome == "resettled"

    async def _read_ahead(self, entry_batch: EntryBatch, behind: bool) -> None:
        """With a backlog, Redis prepares the next entries while these are scored."""
        self._ahead = None
        if behind:
            store, count = self._detector.store, _next_count(entry_batch)
            self._ahead = asyncio.create_task(store.read(self._partition, entry_batch.last, count))
            self._ahead.add_done_callback(lambda read: read.cancelled() or read.exception())
            for _ in range(TURNS_TO_SEND):
                await asyncio.sleep(0)

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            log.warning("%s: %s", self._name, complaint)
        self._complaint = complaint


def _next_count(entry_batch: EntryBatch) -> int:
    """XREAD limits only the number of entries, so guess how many the budget holds."""
    spent = max(entry_batch.size / READ_BYTES, len(entry_batch.batch) / READ_RECORDS, 1 / 8)
    return max(FEWEST_ENTRIES, min(MOST_ENTRIES, int(len(entry_batch.entries) / spent)))
