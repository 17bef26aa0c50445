"""Run CPU-bound work so that it cannot hold up the event loop for long."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

BLOCKING_SECONDS = 0.02
THREADS = 4


class Threads:
    """The loop waits briefly for each job, and goes on with other work if the job takes longer.

    Waiting is faster for a short job, because the two threads then do not compete for the GIL.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS)
        self._long_jobs = 0

    def start(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Awaitable[Result]:
        """Like `run`, but the loop goes on at once, for a caller that has I/O to overlap."""
        return asyncio.wrap_future(self._pool.submit(job, *args, **kwargs))

    async def run(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        future = self._pool.submit(job, *args, **kwargs)
        if self._long_jobs:  # this one may have to queue
            return await asyncio.wrap_future(future)
        with suppress(TimeoutError):
            return future.result(BLOCKING_SECONDS)
        self._long_jobs += 1
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._long_jobs -= 1
