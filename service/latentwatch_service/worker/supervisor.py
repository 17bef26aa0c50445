"""Run this replica's workers for one detector: one for each partition that is assigned to it."""

import asyncio
import contextlib
import logging
import zlib

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.outputs.webhook import Webhook, deliver
from latentwatch_service.worker.loop import Worker
from latentwatch_service.worker.watchdog import watch

log = logging.getLogger("latentwatch")

HEARTBEAT = 0.25  # seconds


class Supervisor:
    def __init__(self, detector: Detector, webhook: Webhook | None) -> None:
        self.detector, self._webhook = detector, webhook
        detector.store.has_webhook = webhook is not None
        self._workers: dict[int, Worker] = {}
        self._delivery: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()
        self._watchdog = asyncio.create_task(watch(detector))
        self._task = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        stopped = any(task and task.done() for task in (self._task, self._watchdog, self._delivery))
        return not stopped and all(worker.healthy for worker in self._workers.values())

    @property
    def partitions(self) -> list[int]:
        return sorted(self._workers)

    async def stop(self) -> None:
        """Release the partitions, so that other replicas need not wait for the leases to lapse."""
        self._stopping.set()
        await asyncio.wait([self._task])
        await self._work_on(set())
        await _cancel(self._watchdog)
        with contextlib.suppress(*REDIS_ERRORS):
            await self.detector.store.leave()

    async def _run(self) -> None:
        name = self.detector.name
        while not self._stopping.is_set():
            try:
                self.detector.replicas = await self.detector.store.heartbeat(self._workers)
                await self.detector.refresh()
            except REDIS_ERRORS:
                pass  # the watchdog reports it
            except Exception as error:
                text = f"A replica cannot follow the settings, and needs a restart: {error}"
                self.detector.problems.report(
                    Kind.worker_failing, text, self.detector.store.replica
                )
                log.exception("%s: cannot follow the settings in Redis; restart this replica", name)
                await self._work_on(set())  # so that other replicas take the partitions
                return
            else:
                await self._work_on(self._assigned())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), HEARTBEAT)

    def _assigned(self) -> set[int]:
        """Partitions go round robin to the replicas. Each detector starts at another one."""
        detector = self.detector
        first, replicas = zlib.crc32(detector.name.encode()), detector.replicas
        return {
            partition
            for partition in range(detector.active.settings.partitions)
            if replicas[(first + partition) % len(replicas)] == detector.store.replica
        }

    async def _work_on(self, partitions: set[int]) -> None:
        """The replica that has partition 0 also delivers the webhook."""
        for partition in partitions - self._workers.keys():
            self._workers[partition] = Worker(self.detector, partition)
        leaving = [self._workers.pop(partition) for partition in self._workers.keys() - partitions]
        if self._webhook and 0 in partitions and not self._delivery:
            self._delivery = asyncio.create_task(deliver(self._webhook, self.detector))
        elif 0 not in partitions and self._delivery:
            delivery, self._delivery = self._delivery, None
            await _cancel(delivery)
        await asyncio.gather(*(worker.stop() for worker in leaving))


async def _cancel(task: asyncio.Task[None]) -> None:
    while task.cancel():  # again if it is swallowed, as in `Worker.stop`
        await asyncio.wait([task], timeout=HEARTBEAT)
