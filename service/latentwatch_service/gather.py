"""Let concurrent requests share one piece of work."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from latentwatch.batch import Batch

Result = TypeVar("Result")


class Gatherer(Generic[Result]):
    """Nothing waits on a timer: a round takes whatever gathered during the one before."""

    def __init__(self, work: Callable[[Sequence[Batch]], Awaitable[Sequence[Result]]]) -> None:
        self._work = work
        self._batches: list[Batch] = []
        self._futures: list[asyncio.Future[Result]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, batch: Batch) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        self._batches.append(batch)
        self._futures.append(future := loop.create_future())
        if self._task is None:
            self._task = loop.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        while self._batches:
            batches, futures = self._batches, self._futures
            self._batches, self._futures = [], []
            try:
                for future, result in zip(futures, await self._work(batches), strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
        self._task = None
