"""Micro-batching: small concurrent requests share one run of the model, or one write to Redis."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from fastapi import Response

from latentwatch.limits import MAX_CELLS
from latentwatch_service.api.body import is_json
from latentwatch_service.detector.detector import Detector

Handler = Callable[[Detector, Sequence[bytes]], Awaitable[list[Response]]]

MAX_BATCH_BYTES = 2**17


class Batcher:
    """There is no timer: each batch takes the requests that arrived during the one before."""

    def __init__(self, detector: Detector, handle: Handler) -> None:
        self._detector, self._handle = detector, handle
        self._waiting = deque[tuple[bytes, asyncio.Future[Response]]]()
        self._task: asyncio.Task[None] | None = None
        # Three bytes, `{},`, can become a row with a cell for every sensor.
        self._max_bytes = min(MAX_BATCH_BYTES, 3 * MAX_CELLS // len(detector.active.model.sensors))

    async def submit(self, body: bytes) -> Response:
        if len(body) > self._max_bytes or not is_json(body):
            return (await self._handle(self._detector, [body]))[0]
        future: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._waiting.append((body, future))
        self._task = self._task or asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            requests, size = [], 0
            while self._waiting and size + len(self._waiting[0][0]) <= self._max_bytes:
                requests.append(self._waiting.popleft())
                size += len(requests[-1][0])
            try:
                responses = await self._handle(self._detector, [body for body, _ in requests])
                for (_, future), response in zip(requests, responses, strict=True):
                    if not future.done():
                        future.set_result(response)
            except Exception as error:
                for _, future in requests:
                    if not future.done():
                        future.set_exception(error)
        self._task = None
