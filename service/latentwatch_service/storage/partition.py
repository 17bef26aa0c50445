"""What a worker asks of Redis for one partition: its lease, its entries, and the commit."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
from redis.exceptions import OutOfMemoryError

from latentwatch.incidents.types import Incident
from latentwatch.streams.scripts import named_call, read_reply
from latentwatch_service.storage.settings import Settings
from latentwatch_service.storage.store import LEASE_MS, Store

Entry = tuple[bytes, list[bytes]]  # its id; then name, value, name, value...

WAIT_MS = 1000  # for new entries; well under the lease and the socket's timeout
SUMMARY_BYTES = 2**24
UNREADABLE_KEPT = 4  # chunks


class Claim(msgspec.Struct):
    cursor: str  # the last entry that was committed
    checkpoint_cursor: str
    saves: int  # checkpoints so far
    inherits: bool  # its assets are still in the checkpoints of earlier partitions
    unsaved_entries: int  # between the two cursors
    watched_ms: int  # when a running worker last committed; 0 if none has
    at_ms: int
    settings_ahead: bool  # a control message beyond the cursor brings the current settings
    settings: str | None = None  # the current ones, as JSON


class Span(NamedTuple):
    """The run of entries that a commit covers."""

    after: str
    last: str
    entries: int = 0
    extra_records: int = 0  # records in blocks, beyond one for each block


@dataclass(slots=True, kw_only=True)
class Output:
    """All that one commit writes. With a checkpoint, the input is trimmed up to the cursor."""

    is_watching: bool = True  # False if it only saves the state, for a worker that has stopped
    scored: int = 0  # rows
    repeats: int = 0  # records
    late: int = 0
    events: Sequence[bytes] = ()
    dead_letters: Sequence[bytes] = ()
    incidents: Sequence[Incident] = ()
    recent: Sequence[bytes] = ()
    summaries: Sequence[bytes] = ()
    checkpoint: Sequence[bytes] = ()  # chunks to add
    is_snapshot: bool = False  # they replace the earlier chunks
    compared: str = ""  # `Settings.compared`
    comparison: Mapping[str, int] = field(default_factory=dict)  # by `COMPARISON_CASES`


class Commit(msgspec.Struct):
    outcome: Literal["committed", "lease lost", "cursor moved", "settings missed", "paused"]
    at_ms: int  # by Redis's clock, which also made the entries' ids
    lost: int  # unscored records that someone else removed
    undelivered: int  # incident entries that were trimmed before the webhook had them
    trimmed_fresh: dict[str, int]  # by stream: entries that were trimmed, and probably unread
    paused_by: str | None = None


class Partition:
    def __init__(self, store: Store, number: int) -> None:
        self.number, self._store, self._redis = number, store, store.redis
        self._records, keys = store.keys.records(number), store.keys
        self._keys = {"state": keys.state, "lease": keys.lease(number), "records": self._records}
        self._keys |= {"checkpoint": keys.checkpoint(number), "inherited": keys.inherited}
        self._saves = 0
        self._lease: dict[str, Any] = {"replica": store.replica, "lease_ms": LEASE_MS}

    async def claim(self) -> Claim | None:
        """None while another replica holds the lease."""
        call = named_call(self._keys, partition=self.number, **self._lease)
        reply = await self._store.run("claim", call)
        claim = read_reply(reply, Claim) if reply else None
        self._saves = claim.saves if claim else 0
        return claim

    async def release(self) -> None:
        await self._store.run("release", named_call(self._keys, **self._lease))

    async def is_saved(self) -> bool:
        """Whether the stream is empty, and the partition's assets are in its own checkpoint."""
        own, inherited = [
            await self._redis.exists(self._keys[x]) for x in ("checkpoint", "inherited")
        ]
        return own >= inherited and not await self._redis.xlen(self._records)

    async def read(self, after: str, count: int, wait: bool) -> list[Entry]:
        block = WAIT_MS if wait else None
        reply: Any = await self._redis.xread({self._records: after}, count, block)
        return reply[0][1] if reply else []

    async def read_until(self, after: str, last: str, count: int) -> list[Entry]:
        if after == last:
            return []
        entries: Any = await self._redis.xrange(self._records, f"({after}", last, count)
        return list(entries)

    async def read_chunks(self, claim: Claim, start: int, count: int) -> list[bytes]:
        key = self._keys["inherited" if claim.inherits else "checkpoint"]
        chunks: Any = await self._redis.lrange(key, start, start + count - 1)
        return list(chunks)

    async def set_aside(self, chunk: bytes) -> None:
        """Keep an unreadable chunk for inspection, if Redis has room."""
        with suppress(OutOfMemoryError):
            await self._redis.lpush(self._store.keys.unreadable, chunk)
            await self._redis.ltrim(self._store.keys.unreadable, 0, UNREADABLE_KEPT - 1)

    async def commit(self, span: Span, output: Output, settings: Settings) -> Commit:
        """`settings` are those that the worker has reached at the end of the span."""
        keys, budget = self._store.keys, self._store.output_budget
        bodies = {
            "anomalies": output.events,
            "dead_letters": output.dead_letters,
            "incidents": list(map(msgspec.json.encode, output.incidents)),
            "recent": output.recent,
            "pulse": output.summaries,
        }
        budgets = dict.fromkeys(bodies, budget) | {"pulse": min(budget, SUMMARY_BYTES)}
        written = [name for name in bodies if bodies[name]]
        call = named_call(
            keys=self._keys | keys.named("open_incidents", "incident_ranks", *written),
            blobs={"checkpoint": output.checkpoint} | {name: bodies[name] for name in written},
            budgets={name: budgets[name] for name in written},
            incidents=[
                {"id": x.incident_id, "is_open": x.state != "closed", "peak": x.peak or 0}
                for x in output.incidents
            ],
            is_watching=output.is_watching,
            is_snapshot=output.is_snapshot,
            saves=self._saves,
            has_webhook=self._store.has_webhook,
            partition=self.number,
            revision=settings.revision,
            totals={
                "records_scored": output.scored,
                "repeats": output.repeats,
                "late": output.late,
            },
            compared=output.compared,
            comparison=output.comparison,
            **span._asdict(),
            **self._lease,
        )
        commit = read_reply(await self._store.run("commit", call), Commit)
        self._saves += commit.outcome == "committed" and bool(output.checkpoint)
        return commit
