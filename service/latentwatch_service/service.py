"""The detectors that one replica serves, each with its workers and its meters."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from latentwatch.errors import listing
from latentwatch.model.model import Model
from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.config import Config
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.outputs.webhook import Webhook
from latentwatch_service.storage import connection
from latentwatch_service.storage.store import Store
from latentwatch_service.worker.checkpoint import wind_up
from latentwatch_service.worker.supervisor import Supervisor

log = logging.getLogger("latentwatch")

OUTPUT_SHARE = 1 / 4  # of Redis's memory, for all the output streams together


@dataclass(frozen=True, eq=False)
class Served:
    detector: Detector
    supervisor: Supervisor
    metrics: Metrics


@dataclass(frozen=True)
class Service:
    served: Mapping[str, Served]
    max_backlog: int

    def find(self, name: str | None) -> Served:
        if name is None and len(self.served) == 1:
            return next(iter(self.served.values()))
        if name is not None and name in self.served:
            return self.served[name]
        names = listing(list(self.served), 20)
        if name is None:
            raise HTTPException(400, f"several detectors are served; add ?detector= one of {names}")
        raise HTTPException(404, f"no detector has that name; this service has {names}")


@asynccontextmanager
async def running(
    config: Config, models: Mapping[str, Model], url: str, replica: str, webhook: Webhook | None
) -> AsyncIterator[Service]:
    async with connection.connect(url) as redis:
        detectors = [Detector(name, m, Store(redis, name, replica)) for name, m in models.items()]
        try:
            memory = await connection.check_server(redis)
            for detector in detectors:
                await wind_up(detector, config.partitions)
                await detector.enrol(config.partitions)
                if webhook:
                    await detector.store.webhook_cursor()
        except REDIS_ERRORS as error:
            raise connection.explain(error, url) from None
        budget = config.output_budget or int(OUTPUT_SHARE * memory / (4 * len(detectors)))

        served = {}
        for detector in detectors:
            active, metrics = detector.active, Metrics()
            served[detector.name] = Served(
                detector, Supervisor(detector, metrics, budget, webhook), metrics
            )
            log.info(
                "%s: model %s, threshold %.4g, device %s (%s)",
                *(detector.name, active.model.id, active.threshold),
                *(active.model.runtime.device, active.model.runtime.reason),
            )
        try:
            yield Service(served, config.max_backlog)
        finally:
            await asyncio.gather(*(one.supervisor.stop() for one in served.values()))
