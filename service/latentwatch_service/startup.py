"""Connect the detectors to Redis, and start and stop their workers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from latentwatch.model.model import Model
from latentwatch.streams.connect import REDIS_ERRORS
from latentwatch_service.config import Config
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring import redis_health
from latentwatch_service.outputs.webhook import Webhook
from latentwatch_service.storage import connection
from latentwatch_service.storage.store import Store
from latentwatch_service.worker.recovery import prepare_repartition
from latentwatch_service.worker.supervisor import Supervisor

log = logging.getLogger("latentwatch")

OUTPUT_SHARE = 1 / 16  # of Redis's memory, for each of the four large output streams


@asynccontextmanager
async def running(
    config: Config, models: Mapping[str, Model], url: str, replica: str, webhook: Webhook | None
) -> AsyncIterator[dict[str, Supervisor]]:
    redis_health.watch_disk(None if config.redis_url else config.data_dir)
    async with connection.connect(url) as redis:
        try:
            memory = await connection.check_server(redis)
            budget = config.output_budget or int(OUTPUT_SHARE * memory / len(models))
            detectors = [
                Detector(name, model, Store(redis, name, replica, config.max_backlog, budget))
                for name, model in models.items()
            ]
            for detector in detectors:
                await detector.try_stored_shadow()
                await prepare_repartition(detector, config.partitions)
                await detector.register(config.partitions, config.replace_sensors, config.time_zone)
                await redis_health.check_redis(detector.store, detector.problems)
                if webhook:
                    await webhook.register(detector)
        except REDIS_ERRORS as error:
            raise connection.explain(error, url) from None

        for detector in detectors:
            model = detector.active.model
            log.info(
                "%s: model %s, threshold %.4g, time zone %s, device %s (%s)",
                *(detector.name, model.id, detector.active.threshold),
                model.manifest.time_zone or "UTC",
                *(model.runtime.device, model.runtime.reason),
            )
        supervisors = {detector.name: Supervisor(detector, webhook) for detector in detectors}
        try:
            yield supervisors
        finally:
            await asyncio.gather(*(supervisor.stop() for supervisor in supervisors.values()))
