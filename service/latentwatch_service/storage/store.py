"""One detector's keys in Redis. Each step that must be atomic is a script in `lua/`."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import msgspec
from redis.asyncio import Redis

from latentwatch.columns import Columns
from latentwatch.model.model import Model
from latentwatch.streams.keys import Keys
from latentwatch.streams.scripts import Call, named_call, read_reply, source
from latentwatch_service.storage import control
from latentwatch_service.storage.settings import Settings

LEASE_MS = 5000
COMPARISON_CASES = ("by_neither", "by_active", "by_shadow", "by_both")  # who flagged a record


class Totals(msgspec.Struct):
    backlog: int
    backlog_age_seconds: float
    records_scored: int
    anomalies: int
    dead_letters: int
    lost: int
    open_incidents: int
    paused_by: str | None = None


class Store:
    def __init__(
        self, redis: Redis, detector: str, replica: str, max_backlog: int, output_budget: int
    ) -> None:
        self.redis, self.keys, self.replica = redis, Keys(detector), replica
        self.max_backlog, self.output_budget = max_backlog, output_budget
        self._script = cache(self._register)

    async def run(self, script: str, call: Call) -> Any:
        return await self._script(script)(*call)

    async def send(self, partition: int, message: control.Control) -> None:
        await self.redis.xadd(self.keys.records(partition), {"body": control.encode(message)})

    async def settings(self) -> Settings | None:
        content: Any = await self.redis.hget(self.keys.state, "settings")
        return Settings.decode(content) if content else None

    async def heartbeat(self, partitions: Iterable[int]) -> list[str]:
        """Stay among the live replicas, which are returned, and renew these partitions' leases."""
        keys = {"replicas": self.keys.replicas, "leases": list(map(self.keys.lease, partitions))}
        call = named_call(keys, replica=self.replica, lease_ms=LEASE_MS)
        return sorted(replica.decode() for replica in await self.run("heartbeat", call))

    async def leave(self) -> None:
        await self.redis.zrem(self.keys.replicas, self.replica)

    async def configure(
        self,
        old: Settings | None,
        new: Settings,
        columns: Columns,
        audit_entry: object,
        models: Sequence[Model],
    ) -> str:
        """Returns "done", "not drained", or "conflict" if `old` is out of date."""
        keys = self.keys.named("state", "models", "audit", "checkpoints", "older_checkpoints")
        call = named_call(
            keys={**keys, "streams": self.keys.all_records(old.partitions if old else 0)},
            blobs={"control": [control.encode(new)], "models": [x.content for x in models]},
            model_ids=[model.id for model in models],
            seen_revision=old.revision if old else "",
            settings=msgspec.json.encode(new).decode(),
            columns=msgspec.json.encode(columns.names()).decode(),
            audit_entry=msgspec.json.encode(audit_entry).decode(),
            compared=new.compared,
        )
        return str((await self.run("configure", call)).decode())

    async def model_file(self, model_id: str) -> bytes | None:
        content: Any = await self.redis.hget(self.keys.models, model_id)
        return bytes(content) if content else None

    async def comparison(self) -> dict[str, int]:
        counts: Any = await self.redis.hmget(self.keys.state, COMPARISON_CASES)
        return {case: int(count or 0) for case, count in zip(COMPARISON_CASES, counts, strict=True)}

    async def open_incidents(self, most: int) -> list[bytes]:
        pairs: Any = await self.redis.hrandfield(self.keys.open_incidents, most, withvalues=True)
        return list(pairs[1::2])

    async def webhook_cursor(self) -> str:
        """The last incident entry that was delivered. A new webhook starts after the newest."""
        cursor: Any = await self.redis.hget(self.keys.state, "webhook")
        if cursor:
            return str(cursor.decode())
        newest = await self.page(self.keys.incidents, None, 1)
        await self.redis.hsetnx(self.keys.state, "webhook", newest[0][0] if newest else "0-0")
        return await self.webhook_cursor()

    async def move_webhook_cursor(self, entry_id: str) -> None:
        await self.redis.hset(self.keys.state, "webhook", entry_id)

    async def totals(self, partitions: int) -> Totals:
        keys = self.keys.named("state", "open_incidents")
        call = named_call({**keys, "streams": self.keys.all_records(partitions)})
        return read_reply(await self.run("totals", call), Totals)

    async def page(
        self, stream: str, after: str | None, count: int, until: str = "+"
    ) -> list[tuple[str, bytes]]:
        """The ids and bodies that follow `after` in an output stream, or else its newest."""
        entries: Any
        if after is None:
            entries = await self.redis.xrevrange(stream, count=count)
            entries.reverse()
        else:
            entries = await self.redis.xrange(stream, f"({after}", until, count)
        return [(entry_id.decode(), pairs[1]) for entry_id, pairs in entries]

    async def resend(self, letter_id: str, original: bytes, partition: int) -> bool:
        keys = {"dead_letters": self.keys.dead_letters, "records": self.keys.records(partition)}
        call = named_call(keys, {"originals": [original]}, id=letter_id)
        return bool(await self.run("resend", call))

    def _register(self, name: str) -> Any:
        package = "latentwatch.streams" if name == "append" else "latentwatch_service.storage"
        return self.redis.register_script(source(package, name))
