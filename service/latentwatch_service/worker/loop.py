"""A worker scores one partition: read from the cursor, run the stages, commit, and repeat."""

import asyncio
import contextlib
import logging

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.storage.partition import Claim, Commit, Output, Partition, Span
from latentwatch_service.storage.settings import Settings
from latentwatch_service.worker import checkpoint
from latentwatch_service.worker.prefetch import Prefetcher
from latentwatch_service.worker.step import Step

log = logging.getLogger("latentwatch")

PAUSE = 0.1  # seconds before trying again
FAILURES_TO_ALARM = 3


class Worker:
    def __init__(self, detector: Detector, partition: int) -> None:
        self._detector, self._partition = detector, Partition(detector.store, partition)
        self._name = f"{detector.name}, partition {partition}"
        self._failures, self._last_warning = 0, ""
        self._committing = asyncio.Lock()
        self._task = asyncio.create_task(self._run_forever())

    @property
    def healthy(self) -> bool:
        return self._failures < FAILURES_TO_ALARM and not self._task.done()

    async def stop(self) -> None:
        # Python 3.11's `wait_for`, with which redis-py sends, can swallow a cancellation.
        while not self._task.done():
            async with self._committing:  # a commit that landed late would take the lease back
                self._task.cancel()
            await asyncio.wait([self._task], timeout=PAUSE)
        with contextlib.suppress(*REDIS_ERRORS):  # then the lease lapses by itself
            if self._failures:  # a replay would only fail again
                await self._partition.release()
            else:
                await checkpoint.save_and_release(self._detector, self._partition)

    async def _run_forever(self) -> None:
        """After any failure, drop the state in memory and start again from what Redis holds."""
        while True:
            try:
                if claim := await self._partition.claim():
                    await self._run(claim)
            except REDIS_ERRORS as error:
                self._warn(f"waiting for Redis: {error}")
            except Exception:
                self._failures += 1
                log.exception("%s: the worker failed, and starts again", self._name)
                await asyncio.sleep(min(self._failures, 10) * 5 * PAUSE)
            await asyncio.sleep(PAUSE)

    async def _run(self, claim: Claim) -> None:
        """Score batch after batch, until a commit is refused."""
        detector, cursor = self._detector, claim.cursor
        pipeline = await checkpoint.restore(detector, self._partition, claim)
        step = Step(pipeline, self._partition.number, detector.metrics)
        with contextlib.closing(Prefetcher(self._partition, cursor)) as prefetcher:
            while True:
                entries = await prefetcher.entries()
                await pipeline.apply_control(entries, detector)
                entry_batch, result, output = await detector.worker_threads.run(step.run, entries)
                await prefetcher.advance(entry_batch)
                span = entry_batch.span(cursor)
                commit = await self._commit(span, output, pipeline.loaded.settings)
                if commit.outcome != "committed":
                    return await detector.refresh()
                detector.metrics.count_commit(result.scores, entry_batch.arrivals, output, commit)
                cursor, self._failures, self._last_warning = span.last, 0, ""
                if not entries:
                    step.now = commit.at_ms / 1000
                if commit.lost:
                    message = "%s: %d unscored records were trimmed or deleted by someone else"
                    log.error(message, self._name, commit.lost)

    async def _commit(self, span: Span, output: Output, settings: Settings) -> Commit:
        while True:
            async with self._committing:
                commit = await self._partition.commit(span, output, settings)
            if commit.outcome != "paused":
                return commit
            self._warn(f"paused until consumer group {commit.paused_by!r} catches up")
            await asyncio.sleep(5 * PAUSE)

    def _warn(self, warning: str) -> None:
        if warning != self._last_warning:
            log.warning("%s: %s", self._name, warning)
        self._last_warning = warning
