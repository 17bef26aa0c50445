"""What a worker asks of Redis for one partition: its lease, its entries, and the commit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from latentwatch.incidents.types import Incident
from latentwatch.streams.scripts import named_call, read_reply
from latentwatch_service.storage.settings import Settings
from latentwatch_service.storage.store import LEASE_MS, Store

Entry = tuple[bytes, list[bytes]]  # its id; then name, value, name, value...

WAIT_MS = 1000  # for new entries; well under the lease and the socket's timeout
SUMMARY_BYTES = 2**22


class Claim(msgspec.Struct):
    cursor: str  # the last entry that was committed
    checkpoint_cursor: str
    settings_ahead: bool  # a control message beyond the cursor brings the current settings


class Span(NamedTuple):
    """The run of entries that a commit covers."""

    after: str
    last: str
    entries: int = 0
    surplus: int = 0  # records in blocks, beyond one for each block


@dataclass(slots=True, kw_only=True)
class Output:
    """All that one commit writes. With a checkpoint, the input is trimmed up to the cursor."""

    scored: int = 0
    events: Sequence[bytes] = ()
    dead_letters: Sequence[bytes] = ()
    incidents: Sequence[Incident] = ()
    recent: Sequence[bytes] = ()
    summaries: Sequence[bytes] = ()
    checkpoint: Sequence[bytes] = ()
    compared: str = ""  # `Settings.compared`
    comparison: Mapping[str, int] = field(default_factory=dict)  # by `COMPARISON_CASES`


class Commit(msgspec.Struct):
    outcome: Literal["committed", "lease lost", "cursor moved", "settings missed", "paused"]
    at_ms: int = 0  # by Redis's clock, which also made the entries' ids
    lost: int = 0
    paused_by: str | None = None


class Partition:
    def __init__(self, store: Store, number: int) -> None:
        self.number, self._store, self._redis = number, store, store.redis
        self._records, keys = store.keys.records(number), store.keys
        self._keys = {"state": keys.state, "lease": keys.lease(number), "records": self._records}
        self._lease: dict[str, Any] = {"replica": store.replica, "lease_ms": LEASE_MS}

    async def claim(self) -> Claim | None:
        """None while another replica holds the lease."""
        call = named_call(self._keys, partition=self.number, **self._lease)
        reply = await self._store.run("claim", call)
        return read_reply(reply, Claim) if reply else None

    async def release(self) -> None:
        await self._store.run("release", named_call(self._keys, **self._lease))

    async def length(self) -> int:
        return int(await self._redis.xlen(self._records))

    async def read(self, after: str, count: int, wait: bool) -> list[Entry]:
        block = WAIT_MS if wait else None
        reply: Any = await self._redis.xread({self._records: after}, count, block)
        return reply[0][1] if reply else []

    async def read_until(self, after: str, last: str, count: int) -> list[Entry]:
        if after == last:
            return []
        entries: Any = await self._redis.xrange(self._records, f"({after}", last, count)
        return list(entries)

    async def checkpoints(self) -> list[bytes]:
        """The partition's own, or else all those from before the partitions were changed."""
        own: Any = await self._redis.hget(self._store.keys.checkpoints, str(self.number))
        older: Any = None if own else await self._redis.hvals(self._store.keys.older_checkpoints)
        return [own] if own else list(older)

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
            keys=self._keys | keys.named("checkpoints", "open_incidents", *written),
            blobs={"checkpoint": output.checkpoint} | {name: bodies[name] for name in written},
            budgets={name: budgets[name] for name in written},
            incidents=[
                {"id": x.incident_id, "is_open": x.state != "closed"} for x in output.incidents
            ],
            partition=self.number,
            revision=settings.revision,
            scored=output.scored,
            compared=output.compared,
            comparison=output.comparison,
            **span._asdict(),
            **self._lease,
        )
        return read_reply(await self._store.run("commit", call), Commit)
