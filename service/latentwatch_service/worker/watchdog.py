"""Check once a second for the problems that no single request or batch shows."""

import asyncio

from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.redis_health import check_redis

CHECK_SECONDS = 1.0


async def watch(detector: Detector) -> None:
    while True:
        await check_redis(detector.store, detector.problems)
        await detector.problems.sync()
        detector.problems.current()
        await asyncio.sleep(CHECK_SECONDS)
