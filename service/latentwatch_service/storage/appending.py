"""Store records that came over HTTP."""

from redis.exceptions import ReadOnlyError

from latentwatch.streams.append import Receipt
from latentwatch.streams.scripts import Call, read_reply
from latentwatch_service.storage import failover
from latentwatch_service.storage.connection import reconnect
from latentwatch_service.storage.store import Store


async def append(store: Store, call: Call) -> Receipt:
    """Returns "stored" only once the primary and each of its live replicas have the records."""
    try:
        receipt = await _append(store, call)
    except ReadOnlyError:  # nothing was stored
        await reconnect(store.redis)
        receipt = await _append(store, call)
    if receipt.outcome == "stored" and receipt.replicas:
        await failover.confirm(store, receipt.server, receipt.replicas)
    return receipt


async def _append(store: Store, call: Call) -> Receipt:
    while (receipt := read_reply(await store.run("append", call), Receipt)).outcome == "unsettled":
        await failover.settle(store)
    return receipt
