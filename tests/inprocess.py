"""A real worker on a real Redis, inside the test's process, where its parts can be made to fail."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from latentwatch_service.detector.detector import Detector
from latentwatch_service.storage import connection
from latentwatch_service.storage.store import Store
from latentwatch_service.worker.loop import Worker


def with_worker(redis, name, model, scene):
    """Run `scene(detector, worker)` while the worker scores partition 0."""

    async def play():
        async with connection.connect(redis.url) as client:
            detector = Detector(name, model, Store(client, name, "one", 10**6, 2**24))
            await detector.register(1)
            worker = Worker(detector, 0)
            try:
                return await scene(detector, worker)
            finally:
                await worker.stop()

    return run_async(play())


def run_async(coroutine):
    with ThreadPoolExecutor(1) as thread:  # the browser's driver may hold this thread's loop
        return thread.submit(asyncio.run, coroutine).result()


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.01)


def kinds(detector):
    """Wait for these with `until`: a worker lists or clears a problem only after its commit."""
    return {problem.kind for problem in detector.problems.current()}
