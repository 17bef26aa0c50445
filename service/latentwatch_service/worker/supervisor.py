"""This replica's workers for one detector: one for each partition that falls to it."""

import asyncio
import contextlib
import logging
import zlib

from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.outputs.webhook import Webhook, deliver
from latentwatch_service.worker.loop import Worker

log = logging.getLogger("latentwatch")

HEARTBEAT = 0.25  # seconds


class Supervisor:
    def __init__(
        self, detector: Detector, metrics: Metrics, output_budget: int, webhook: Webhook | None
    ) -> None:
        self._detector, self._metrics, self._budget = detector, metrics, output_budget
        self._workers: dict[int, Worker] = {}
        self._webhook, self._delivery = webhook, list[asyncio.Task[None]]()
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        stopped = any(task.done() for task in (self._task, *self._delivery))
        return not stopped and all(worker.healthy for worker in self._workers.values())

    @property
    def partitions(self) -> list[int]:
        return sorted(self._workers)

    async def stop(self) -> None:
        """Hand everything back, so that the other replicas need not wait for a lease to lapse."""
        self._stopping.set()
        await asyncio.wait([self._task])
        await self._staff(set())
        with contextlib.suppress(*REDIS_ERRORS):
            await self._detector.store.leave()

    async def _run(self) -> None:
        name, reachable = self._detector.name, True
        while not self._stopping.is_set():
            try:
                await self._detector.refresh(heartbeat=True)
            except REDIS_ERRORS as error:
                if reachable:
                    log.warning("%s: Redis is out of reach: %s", name, error)
                reachable = False
            except Exception:
                # The partitions must not stay with a replica that cannot follow the settings.
                log.exception("%s: cannot follow the settings in Redis; restart this replica", name)
                await self._staff(set())
                return
            else:
                if not reachable:
                    log.info("%s: Redis is back", name)
                reachable = True
                await self._staff(self._share())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), HEARTBEAT)

    def _share(self) -> set[int]:
        """Partitions are dealt out in turn. Each detector starts its deal at another replica."""
        detector = self._detector
        first, replicas = zlib.crc32(detector.name.encode()), detector.replicas
        return {
            partition
            for partition in range(detector.active.settings.partitions)
            if replicas[(first + partition) % len(replicas)] == detector.store.replica
        }

    async def _staff(self, partitions: set[int]) -> None:
        for partition in partitions - self._workers.keys():
            self._workers[partition] = Worker(
                self._detector, partition, self._metrics, self._budget
            )
        leaving = [self._workers.pop(partition) for partition in self._workers.keys() - partitions]
        if self._webhook and 0 in partitions and not self._delivery:  # so one replica delivers
            self._delivery.append(
                asyncio.create_task(deliver(self._webhook, self._detector, self._metrics))
            )
        elif 0 not in partitions and self._delivery:
            delivery = self._delivery.pop()
            while delivery.cancel():  # until it holds, as in `Worker.stop`
                await asyncio.wait([delivery], timeout=HEARTBEAT)
        await asyncio.gather(*(worker.stop() for worker in leaving))
