"""A worker scores one partition: read from the cursor, run the stages, commit, and repeat."""

import asyncio
import contextlib
import logging
import time

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.redis_health import check_redis, diagnose
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage.partition import Claim, Commit, Output, Partition, Span
from latentwatch_service.storage.settings import Settings
from latentwatch_service.worker import recovery
from latentwatch_service.worker.prefetch import MAX_ENTRIES, Prefetcher
from latentwatch_service.worker.uptime import Uptime

log = logging.getLogger("latentwatch")

PAUSE = 0.1  # seconds before trying again
FAILURES_TO_ALARM = 3
ISOLATING_SECONDS = 60  # after a failure, in which each batch is tried out first


class Worker:
    def __init__(self, detector: Detector, partition: int) -> None:
        self._detector, self._partition = detector, Partition(detector.store, partition)
        self._failures = 0  # in a row
        self._isolate_until = 0.0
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
        self._detector.problems.resolve(Kind.worker_failing, self._partition.number)
        with contextlib.suppress(*REDIS_ERRORS):  # then the lease lapses by itself
            if self._failures:  # a replay might only fail again
                await self._partition.release()
            else:
                await recovery.save_and_release(self._detector, self._partition)

    async def _run_forever(self) -> None:
        """After any error, drop the state in memory and start again from what Redis holds."""
        while True:
            try:
                if claim := await self._partition.claim():
                    await self._run(claim)
            except Exception as error:
                if not await self._is_redis_at_fault(error):
                    self._count_failure(error)
            await asyncio.sleep(PAUSE * 2 ** min(self._failures, 5))

    async def _run(self, claim: Claim) -> None:
        """Score batch after batch, until a commit is refused."""
        detector, cursor, threads = self._detector, claim.cursor, self._detector.worker_threads
        uptime = Uptime(claim, detector.problems)
        step = await recovery.restore(detector, self._partition, claim, bool(self._failures))
        with contextlib.closing(Prefetcher(self._partition, cursor)) as prefetcher:
            while True:
                now = uptime.now()
                # A batch may fail for its size alone, so each failure halves it.
                entries = (await prefetcher.entries())[: max(1, MAX_ENTRIES >> self._failures)]
                uptime.check(step)
                ended = await step.pipeline.apply_control(entries, detector)
                isolate = bool(self._failures) or time.monotonic() < self._isolate_until
                run = threads.start if prefetcher.is_reading else threads.run
                done = await run(step.run, entries, now, isolate, ended)
                prefetcher.advance(done.entry_batch)
                span, settings = done.entry_batch.span(cursor), step.pipeline.loaded.settings
                commit = await self._commit(span, done.output, settings)
                if commit.outcome != "committed":
                    return await detector.refresh()
                cursor = span.last
                uptime.set_clock(commit.at_ms)
                arrivals = done.result.arrivals
                detector.metrics.count_commit(done.result.scores, arrivals, done.output, commit)
                for problem in done.problems:
                    detector.problems.count(*problem)
                if self._failures or done.isolated:
                    self._failures, self._isolate_until = 0, time.monotonic() + ISOLATING_SECONDS
                    detector.problems.resolve(Kind.worker_failing, self._partition.number)

    async def _commit(self, span: Span, output: Output, settings: Settings) -> Commit:
        """Waits for as long as a consumer group holds up the output."""
        count = self._detector.problems.count
        while True:
            async with self._committing:
                commit = await self._partition.commit(span, output, settings)
            text = "unscored record(s) were trimmed or deleted by someone else"
            count(Kind.records_lost, commit.lost, text)
            text = "incident entries were trimmed before the webhook had them"
            count(Kind.webhook_dropped, commit.undelivered, text)
            trimmed = commit.trimmed_fresh
            text = "dead letter(s) were trimmed, and their records are lost"
            count(Kind.dead_letters_trimmed, trimmed.get("dead_letters", 0), text)
            for stream in ("anomalies", "incidents"):
                text = f"entries of `{stream}` were trimmed within an hour of being written"
                count(Kind.output_trimmed, trimmed.get(stream, 0), text, stream)
            if commit.outcome != "paused":
                return commit
            await asyncio.sleep(5 * PAUSE)

    async def _is_redis_at_fault(self, error: Exception) -> bool:
        """A refusal by a Redis that takes other writes is this worker's, such as a script error."""
        if not isinstance(error, REDIS_ERRORS):
            return False
        store, problems = self._detector.store, self._detector.problems
        return diagnose(error)[0] is not Kind.redis_refuses or bool(
            await check_redis(store, problems)
        )

    def _count_failure(self, error: Exception) -> None:
        self._failures += 1
        detector, number = self._detector, self._partition.number
        log.error("%s: the worker of partition %d restarts", detector.name, number, exc_info=error)
        if not self.healthy:
            text = f"Partition {number} is not being scored: {type(error).__name__}: {error}"
            detector.problems.report(Kind.worker_failing, text, number)
