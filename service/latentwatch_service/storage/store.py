"""All that one detector asks of Redis. Each step that must be atomic is a script in `lua/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio import Redis

from latentwatch.batch import Batch
from latentwatch.model.manifest import Columns
from latentwatch.model.model import Model
from latentwatch.streams.append import Idempotency, append_call
from latentwatch.streams.connect import script
from latentwatch.streams.keys import Keys
from latentwatch_service.storage.settings import Settings
from latentwatch_service.worker.entries import Entry, EntryBatch

LEASE_MS = 5000
WAIT_MS = 1000  # for new entries; well under the lease and the socket's timeout


class Cursors(NamedTuple):
    scored: str
    saved: str  # in the checkpoint


@dataclass(frozen=True, slots=True)
class Output:
    """All that one commit writes. With a checkpoint, the input is trimmed up to its cursor."""

    scored: int = 0
    comparison: Sequence[int] = (0, 0, 0, 0)
    events: Sequence[bytes] = ()
    dead_letters: Sequence[bytes] = ()
    incidents: Sequence[bytes] = ()
    recent: Sequence[bytes] = ()
    pulse: Sequence[bytes] = ()
    checkpoint: bytes = b""


@dataclass(frozen=True)
class Receipt:
    outcome: Literal["stored", "conflict", "repartitioned", "full"]
    paused_by: str | None


@dataclass(frozen=True)
class Commit:
    outcome: Literal["committed", "deposed", "moved", "resettled", "paused"]
    at_ms: int = 0  # by Redis's clock, which also made the entries' ids
    lost: int = 0
    paused_by: str | None = None


@dataclass(frozen=True)
class Totals:
    backlog: int
    backlog_age_seconds: float
    paused_by: str | None
    records_scored: int
    anomalies: int
    dead_letters: int
    lost: int
    open_incidents: int


class Store:
    def __init__(self, redis: Redis, detector: str, replica: str) -> None:
        self.keys = Keys(detector)
        self.replica = replica
        self._redis = redis
        self._scripts = {name: redis.register_script(text) for name, text in _scripts().items()}

    async def append(
        self,
        batch: Batch,
        sensors: Sequence[str],
        partitions: int,
        max_backlog: int,
        once: Idempotency | None,
    ) -> Receipt:
        keys, arguments = append_call(batch, sensors, self.keys, partitions, max_backlog, once)
        return Receipt(*await self._run("append", keys, *arguments))

    async def claim(self, partition: int) -> Cursors | None:
        """None while another replica holds the partition's lease."""
        keys = [self.keys.state, self.keys.lease(partition)]
        cursors = await self._run("claim", keys, partition, self.replica, LEASE_MS)
        return Cursors(*cursors) if cursors else None

    async def checkpoints(self, partition: int) -> list[bytes]:
        """The partition's own, or else all those from before the partitions were changed."""
        own: Any = await self._redis.hget(self.keys.checkpoints, str(partition))
        older: Any = None if own else await self._redis.hvals(self.keys.older_checkpoints)
        return [own] if own else list(older)

    async def scored(self, partition: int, after: str, until: str, count: int) -> list[Entry]:
        if after == until:
            return []
        entries: Any = await self._redis.xrange(
            self.keys.records(partition), f"({after}", until, count
        )
        return list(entries)

    async def length(self, partition: int) -> int:
        return int(await self._redis.xlen(self.keys.records(partition)))

    async def release(self, partition: int) -> None:
        await self._run("release", [self.keys.lease(partition)], self.replica)

    async def read(self, partition: int, cursor: str, count: int) -> list[Entry]:
        reply: Any = await self._redis.xread({self.keys.records(partition): cursor}, count, WAIT_MS)
        return reply[0][1] if reply else []

    async def commit(
        self, entry_batch: EntryBatch, output: Output, revision: str, budget: int
    ) -> Commit:
        keys, partition = self.keys, entry_batch.partition
        streams = {
            keys.anomalies: output.events,
            keys.dead_letters: output.dead_letters,
            keys.incidents: output.incidents,
            keys.recent: output.recent,
            keys.pulse: output.pulse,
        }
        own = [keys.state, keys.lease(partition), keys.records(partition), keys.checkpoints]
        reply = await self._run(
            "commit",
            [*own, keys.open_incidents, *streams],
            *(partition, self.replica, LEASE_MS, revision, entry_batch.after, entry_batch.last),
            *(
                len(entry_batch.entries),
                entry_batch.surplus,
                output.scored,
                budget,
                output.checkpoint,
            ),
            *output.comparison,
            *map(len, streams.values()),
            *chain.from_iterable(streams.values()),
        )
        return Commit(*reply)

    async def poll(self, heartbeat: bool = False) -> tuple[Settings | None, list[str]]:
        """The settings, and the replicas that live. A heartbeat counts this one among them."""
        keys = [self.keys.state, self.keys.replicas]
        settings, replicas = await self._run("poll", keys, self.replica * heartbeat, LEASE_MS)
        return settings and Settings.decode(settings), sorted(replicas)

    async def leave(self) -> None:
        await self._redis.zrem(self.keys.replicas, self.replica)

    async def settle(
        self,
        old: Settings | None,
        new: Settings,
        columns: Columns,
        note: object,
        files: Sequence[Model],
    ) -> str:
        """Returns "settled", "not drained", or "changed" if `old` is out of date."""
        keys = [self.keys.state, self.keys.models, self.keys.audit]
        keys += [self.keys.checkpoints, self.keys.older_checkpoints]
        if old and old.partitions != new.partitions:
            keys += self.keys.all_records(old.partitions)
        texts = map(msgspec.json.encode, (new, columns.names(), note))
        models = chain.from_iterable((model.id, model.content) for model in files)
        return str(await self._run("settle", keys, old.revision if old else "", *texts, *models))

    async def model_file(self, model_id: str) -> bytes | None:
        content: Any = await self._redis.hget(self.keys.models, model_id)
        return bytes(content) if content else None

    async def comparison(self) -> dict[str, int]:
        """How many records each of the active and the shadow model has flagged."""
        cases = ["by_neither", "by_active", "by_shadow", "by_both"]
        counts: Any = await self._redis.hmget(self.keys.state, cases)
        return {case: int(count or 0) for case, count in zip(cases, counts, strict=True)}

    async def open_incidents(self, most: int) -> list[bytes]:
        pairs: Any = await self._redis.hrandfield(self.keys.open_incidents, most, withvalues=True)
        return list(pairs[1::2])

    async def webhook_cursor(self) -> str:
        """A webhook that is new starts from now."""
        if cursor := await self._redis.hget(self.keys.state, "webhook"):
            return str(_as_text(cursor))
        newest = await self.page(self.keys.incidents, None, 1)
        await self._redis.hsetnx(self.keys.state, "webhook", newest[0][0] if newest else "0-0")
        return await self.webhook_cursor()

    async def move_webhook_cursor(self, entry_id: str) -> None:
        await self._redis.hset(self.keys.state, "webhook", entry_id)

    async def totals(self, partitions: int) -> Totals:
        keys = [self.keys.state, self.keys.open_incidents, *self.keys.all_records(partitions)]
        backlog, age_ms, paused_by, counts = await self._run("totals", keys)
        return Totals(backlog, age_ms / 1000, paused_by, *(int(count or 0) for count in counts))

    async def page(
        self, stream: str, after: str | None, count: int, until: str = "+"
    ) -> list[tuple[str, bytes]]:
        """The ids and bodies that follow `after` in an output stream, or else its newest."""
        entries: Any
        if after is None:
            entries = await self._redis.xrevrange(stream, count=count)
            entries.reverse()
        else:
            entries = await self._redis.xrange(stream, f"({after}", until, count)
        return [(entry_id.decode(), pairs[1]) for entry_id, pairs in entries]

    async def resend(self, letter_id: str, original: bytes, partition: int) -> bool:
        keys = [self.keys.dead_letters, self.keys.records(partition)]
        return bool(await self._run("resend", keys, letter_id, original))

    async def enqueue(self, partition: int, body: bytes) -> None:
        await self._redis.xadd(self.keys.records(partition), {"body": body})

    async def ping(self) -> None:
        await self._redis.exists(self.keys.state)  # by key, so that a Cluster asks the right shard

    async def _run(self, name: str, keys: Sequence[str], *arguments: Any) -> Any:
        return _as_text(await self._scripts[name](keys, arguments))


@cache
def _scripts() -> dict[str, str]:
    files = (resources.files("latentwatch_service.storage") / "lua").iterdir()
    homes = {file.name.removesuffix(".lua"): "latentwatch_service.storage" for file in files}
    return {
        name: script(home, name)
        for name, home in (homes | {"append": "latentwatch.streams"}).items()
    }


def _as_text(reply: object) -> object:
    if isinstance(reply, list):
        return list(map(_as_text, reply))
    return reply.decode(errors="replace") if isinstance(reply, bytes) else reply
