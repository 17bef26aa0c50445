"""All that one detector asks of Redis. Each step that must be atomic is a script in `lua/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio import Redis

from latentwatch_service.entries import Entry, Intake
from latentwatch_service.keys import Keys
from latentwatch_service.settings import Settings
from latentwatch_service.verdicts import Verdicts

LEASE_MS = 5000
WAIT_MS = 1000  # for new entries; well under the lease and the socket's timeout
REMEMBER_SECONDS = 600  # how long an idempotency key is honoured


class Block(NamedTuple):
    partition: int
    records: int
    content: bytes


class Cursors(NamedTuple):
    scored: str
    saved: str  # in the checkpoint


class Idempotency(NamedTuple):
    key: bytes
    body_hash: str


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


class Store:
    def __init__(self, redis: Redis, detector: str, replica: str) -> None:
        self.keys = Keys(detector)
        self.replica = replica
        self._redis = redis
        self._scripts = {name: redis.register_script(text) for name, text in _scripts().items()}

    async def append(
        self, blocks: Sequence[Block], partitions: int, max_backlog: int, once: Idempotency | None
    ) -> Receipt:
        key, body_hash = once or (b"", "")
        keys = [self.keys.state, self.keys.request(key), *self.keys.all_records(partitions)]
        parts = [part for block in blocks for part in block]
        return Receipt(
            *await self._run("append", keys, max_backlog, body_hash, REMEMBER_SECONDS, *parts)
        )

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
        entries: Any = await self._redis.xrange(
            self.keys.records(partition), f"({after}", until, count
        )
        return list(entries)

    async def release(self, partition: int) -> None:
        await self._run("release", [self.keys.lease(partition)], self.replica)

    async def read(self, partition: int, cursor: str, count: int) -> list[Entry]:
        reply: Any = await self._redis.xread({self.keys.records(partition): cursor}, count, WAIT_MS)
        return reply[0][1] if reply else []

    async def commit(
        self,
        intake: Intake,
        verdicts: Verdicts,
        checkpoint: bytes,
        revision: str,
        budget: int,
        audit: bool,
    ) -> Commit:
        """With a checkpoint, the input is also trimmed up to the new cursor."""
        keys, partition = self.keys, intake.partition
        outputs = {keys.anomalies: verdicts.events, keys.dead_letters: verdicts.dead_letters}
        reply = await self._run(
            "commit",
            [
                keys.state,
                keys.lease(partition),
                keys.records(partition),
                keys.checkpoints,
                *outputs,
            ],
            *(partition, self.replica, LEASE_MS, revision, intake.after, intake.last),
            *(
                len(intake.entries),
                intake.surplus,
                len(verdicts.scores),
                budget,
                int(audit),
                checkpoint,
            ),
            *map(len, outputs.values()),
            *chain.from_iterable(outputs.values()),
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
        self, old: Settings | None, new: Settings, note: object, model_file: bytes = b""
    ) -> Literal["settled", "changed", "not drained"]:
        keys = [self.keys.state, self.keys.model, self.keys.audit]
        keys += [self.keys.checkpoints, self.keys.older_checkpoints]
        if old and old.partitions != new.partitions:
            keys += self.keys.all_records(old.partitions)
        outcome: Literal["settled", "changed", "not drained"] = await self._run(
            "settle",
            keys,
            *(old.revision if old else "", new.revision, msgspec.json.encode(new)),
            *(new.partitions, model_file, msgspec.json.encode(note)),
        )
        return outcome

    async def model_file(self) -> bytes | None:
        content: Any = await self._redis.get(self.keys.model)
        return bytes(content) if content else None

    async def totals(self, partitions: int) -> Totals:
        keys = [self.keys.state, *self.keys.all_records(partitions)]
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

    async def _run(self, script: str, keys: Sequence[str], *arguments: Any) -> Any:
        return _as_text(await self._scripts[script](keys, arguments))


@cache
def _scripts() -> dict[str, str]:
    files = (resources.files(__package__) / "lua").iterdir()
    texts = {file.name.removesuffix(".lua"): file.read_text() for file in files}
    shared = texts.pop("shared")
    return {name: text.replace("\n", f"\n{shared}", 1) for name, text in texts.items()}


def _as_text(reply: object) -> object:
    if isinstance(reply, list):
        return list(map(_as_text, reply))
    return reply.decode(errors="replace") if isinstance(reply, bytes) else reply
