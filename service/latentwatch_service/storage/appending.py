"""Store records that came over HTTP."""

from latentwatch.streams.append import Receipt
from latentwatch.streams.scripts import Call, read_reply
from latentwatch_service.storage.store import Store


async def append(store: Store, call: Call) -> Receipt:
    return read_reply(await store.run("append", call), Receipt)
