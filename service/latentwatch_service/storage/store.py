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
from latentwatch_service.config import MAX_PARTITIONS
from latentwatch_service.storage import control
from latentwatch_service.storage.settings import FORMAT, Settings

LEASE_MS = 5000
COMPARISON_CASES = ("by_neither", "by_active", "by_shadow", "by_both")  # who flagged a record


class Totals(msgspec.Struct):
    backlog: int
    backlog_age_seconds: float
    records_scored: int
    repeats: int
    late: int
    anomalies: int
    dead_letters: int
    lost: int
    trimmed: dict[str, int]
    open_incidents: int
    paused_by: str | None = None


class Store:
    def __init__(
        self, redis: Redis, detector: str, replica: str, max_backlog: int, output_budget: int
    ) -> None:
        self.redis, self.keys, self.replica = redis, Keys(detector), replica
        self.max_backlog, self.output_budget = max_backlog, output_budget
        self.has_webhook = False  # then commits keep the incident entries that it has not had
        self._script = cache(self._register)

    async def run(self, script: str, call: Call) -> Any:
        return await self._script(script)(*call)

    async def send(self, partition: int, message: control.Control) -> None:
        await self.redis.xadd(self.keys.records(partition), {"body": control.encode(message)})

    async def settings(self) -> Settings | None:
        content: Any = await self.redis.hget(self.keys.state, "settings")
        settings = Settings.decode(content) if content else None
        if settings and settings.format < FORMAT:
            await self._upgrade(settings)
            return await self.settings()
        return settings

    async def columns(self) -> Columns | None:
        """Those of the active model."""
        content: Any = await self.redis.hget(self.keys.state, "columns")
        return msgspec.json.decode(content, type=Columns) if content else None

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
        keys, partitions = self.keys, range(old.partitions if old else 0)
        call = named_call(
            keys={
                **keys.named("state", "models", "audit", "inherited"),
                "streams": list(map(keys.records, partitions)),
                "checkpoints": list(map(keys.checkpoint, partitions)),
            },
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

    async def move_strays(self, most: int) -> int:
        """Move entries out of input streams that no worker reads. Returns how many it found."""
        keys = {"state": self.keys.state, "streams": self.keys.all_records(MAX_PARTITIONS)}
        return int(await self.run("strays", named_call(keys, most=most)))

    async def _upgrade(self, old: Settings) -> None:
        new, keys = old.revised(format=FORMAT), self.keys
        call = named_call(
            keys={
                **keys.named("state", "inherited", "open_incidents", "incident_ranks"),
                "format_1_checkpoints": keys.format_1_checkpoints,
                "checkpoints": list(map(keys.checkpoint, range(old.partitions))),
            },
            seen_revision=old.revision,
            revision=new.revision,
            settings=msgspec.json.encode(new).decode(),
        )
        await self.run("upgrade", call)

    def _register(self, name: str) -> Any:
        package = "latentwatch.streams" if name == "append" else "latentwatch_service.storage"
        return self.redis.register_script(source(package, name))
