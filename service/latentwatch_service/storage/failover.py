"""Follow the primary, and confirm that writes would outlast it. See `streams/replication.py`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from redis.exceptions import RedisError

from latentwatch.streams.replication import (
    HOLD_SECONDS,
    Primary,
    check_primary,
    is_replicated,
    wait_for_replicas,
)
from latentwatch.streams.scripts import read_reply
from latentwatch_service.storage.connection import reconnect
from latentwatch_service.storage.store import Store

PAUSE = 0.2  # seconds between looks for a new primary
CONFIRM_SECONDS = 3 * HOLD_SECONDS

_settling: dict[Store, asyncio.Task[Primary]] = {}


class UnconfirmedError(RedisError):
    """A write may or may not have been kept."""


async def find_primary(store: Store) -> Primary:
    """Look at the primary. If it may have been replaced, look again over new connections."""
    primary = read_reply(await check_primary(store.redis, store.keys), Primary)
    if not primary.in_doubt:
        return primary
    await reconnect(store.redis)
    return read_reply(await check_primary(store.redis, store.keys, reconnected=True), Primary)


async def settle(store: Store) -> Primary:
    """Wait for a primary that is safe to write to. Concurrent callers share one search."""

    async def search() -> Primary:
        while (primary := await find_primary(store)).in_doubt:
            await asyncio.sleep(PAUSE)
        return primary

    if store not in _settling or _settling[store].done():
        _settling[store] = asyncio.create_task(search())
    return await asyncio.shield(_settling[store])


async def confirm(store: Store, server: str, replicas: int) -> None:
    """Wait until the live replicas have all that was written to `server`."""
    deadline = time.monotonic() + CONFIRM_SECONDS
    while replicas:
        if is_replicated(await wait_for_replicas(store.redis, store.keys, replicas), server):
            return
        primary = await settle(store)
        if primary.server != server:
            raise UnconfirmedError("Redis failed over before its replicas confirmed the write")
        if time.monotonic() > deadline:
            raise UnconfirmedError("Redis's replicas are too far behind to confirm the write")
        replicas = primary.replicas


@asynccontextmanager
async def replicated(store: Store) -> AsyncIterator[None]:
    """Make the writes inside outlast a planned failover, or raise."""
    primary = await settle(store)
    yield
    await confirm(store, primary.server, primary.replicas)
