import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from prometheus_client import REGISTRY

from latentwatch_service.detector.detector import Detector
from latentwatch_service.storage import connection
from latentwatch_service.storage.store import Store
from latentwatch_service.worker.loop import Worker
from tests.records import HEALTHY


@pytest.mark.parametrize("turns", range(4))
def test_a_worker_stops_and_frees_its_lease_also_just_after_a_commit(redis, name, model, turns):
    async def stop_after_a_commit():
        async with connection.connect(redis.url) as client:
            detector = Detector(name, model, Store(client, name, "one", 10**6, 2**20))
            await detector.register(1)
            await client.xadd(detector.store.keys.records(0), HEALTHY)
            worker = Worker(detector, 0)
            while not REGISTRY.get_sample_value(
                "latentwatch_records_scored_total", {"detector": name}
            ):
                await asyncio.sleep(0)
            for _ in range(turns):  # of the event loop, in which it sends its next read
                await asyncio.sleep(0)
            async with asyncio.timeout(5):
                await worker.stop()
            return await client.exists(detector.store.keys.lease(0))

    with ThreadPoolExecutor(1) as thread:  # the browser's driver may hold this thread's loop
        assert not thread.submit(uvloop.run, stop_after_a_commit()).result()
