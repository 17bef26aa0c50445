"""How far a target, such as the webhook, has got through the incidents stream.

Its cursor is the last entry that it no longer needs from the stream, which may then be trimmed.
An entry that is set aside for a retry is therefore copied to a hash.
"""

from typing import Any

from latentwatch.streams.scripts import named_call
from latentwatch_service.storage.store import Store

FAILOVER_MS = 60_000  # the longest that two primaries are taken to overlap


class Progress:
    """Changes are kept in memory until `save` succeeds, so delivery never waits for a write."""

    def __init__(self, store: Store, target: str) -> None:
        self._store, self._target = store, target
        self._keys = {"state": store.keys.state, "retries": store.keys.retries(target)}
        self._cursor = self._last_read = "0-0"
        self._unsaved: dict[str, bytes | None] = {}  # by id: the body to keep, or None if finished

    async def register(self) -> None:
        """Start a new target after the newest entry. One that is known keeps its cursor."""
        newest = await self._store.page(self._store.keys.incidents, None, 1)
        await self._write(newest[0][0] if newest else "0-0", {}, only_if_new=True)

    async def load(self) -> list[tuple[str, bytes]]:
        """Resume at the stored cursor. Returns the entries that were set aside, oldest first."""
        cursor: Any = await self._store.redis.hget(self._keys["state"], self._target)
        bodies: Any = await self._store.redis.hgetall(self._keys["retries"])
        self._cursor = self._last_read = cursor.decode() if cursor else "0-0"
        entries = [(entry_id.decode(), body) for entry_id, body in bodies.items()]
        # Another replica may have added some between the two reads. `read` returns those.
        entries = [entry for entry in entries if _order(entry[0]) <= _order(self._cursor)]
        return sorted(entries, key=lambda entry: _order(entry[0]))

    async def read(self, count: int) -> list[tuple[str, bytes]]:
        """The next entries of the stream. Each is returned once, except after a failover."""
        redis, stream = self._store.redis, self._store.keys.incidents
        page = await self._store.page(stream, self._last_read, count)
        nearest: Any = await redis.xrevrange(stream, self._last_read, count=1)
        if nearest and nearest[0][0].decode() != self._last_read:
            # The new primary never had that entry, and may have written others with earlier ids.
            since = max(_order(self._last_read)[0] - FAILOVER_MS, 0)
            earlier: Any = await redis.xrevrange(stream, f"{since}-0", count=1)
            self._last_read = earlier[0][0].decode() if earlier else "0-0"
            return []
        if page:
            self._last_read = page[-1][0]
        return page

    def set_aside(self, entry_id: str, body: bytes) -> None:
        self._cursor, self._unsaved[entry_id] = entry_id, body

    def finish(self, entry_id: str) -> None:
        """The entry was delivered or given up. Those before it must be finished or set aside."""
        self._cursor, self._unsaved[entry_id] = max(self._cursor, entry_id, key=_order), None

    async def save(self, even_unchanged: bool = False) -> None:
        changes = dict(self._unsaved)
        if changes or even_unchanged:
            await self._write(self._cursor, changes)
            for entry_id, body in changes.items():
                if self._unsaved[entry_id] is body:  # else it changed during the write
                    del self._unsaved[entry_id]

    async def _write(
        self, cursor: str, changes: dict[str, bytes | None], only_if_new: bool = False
    ) -> None:
        kept = {entry_id: body for entry_id, body in changes.items() if body is not None}
        call = named_call(
            self._keys,
            {"bodies": list(kept.values())},
            target=self._target,
            cursor=cursor,
            only_if_new=only_if_new,
            set_aside=list(kept),
            finished=changes.keys() - kept.keys(),
        )
        await self._store.run("deliveries", call)


def _order(entry_id: str) -> list[int]:
    return [int(part) for part in entry_id.split("-")]
