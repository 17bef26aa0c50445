"""Read a detector's output streams and its open incidents, and manage their consumer groups."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import msgspec

from latentwatch.streams.scripts import named_call, read_reply
from latentwatch_service.storage.store import Store

Stream = Literal["anomalies", "incidents", "dead_letters"]
Page = list[tuple[str, bytes]]  # ids and bodies


class Group(msgspec.Struct):
    name: str
    stream: Stream
    waiting: int  # entries that it has not acknowledged
    waiting_bytes: int
    waiting_seconds: float  # of the oldest


async def read_after(store: Store, stream: Stream, after: str, count: int) -> tuple[Page, bool]:
    """The entries that follow `after`, and whether some were trimmed before they could be read."""
    keys = {"state": store.keys.state, "stream": getattr(store.keys, stream)}
    call = named_call(keys, name=stream, after=after if "-" in after else f"{after}-0", count=count)
    has_gap, entries = await store.run("page", call)
    return [(entry_id.decode(), pairs[1]) for entry_id, pairs in entries], bool(has_gap)


async def read_before(store: Store, stream: Stream, before: str | None, count: int) -> Page:
    """Newest first."""
    last = f"({before}" if before else "+"
    entries: Any = await store.redis.xrevrange(getattr(store.keys, stream), last, count=count)
    return [(entry_id.decode(), pairs[1]) for entry_id, pairs in entries]


async def open_incidents(store: Store, offset: int, count: int) -> list[bytes]:
    """Each one's latest entry, highest peak first."""
    ids: Any = await store.redis.zrange(store.keys.incident_ranks, offset, offset + count - 1)
    entries: Any = await store.redis.hmget(store.keys.open_incidents, ids) if ids else []
    return list(filter(None, entries))


async def groups(store: Store) -> list[Group]:
    call = named_call(store.keys.named("state", *get_args(Stream)), streams=get_args(Stream))
    return [read_reply(group, Group) for group in await store.run("groups", call)]


async def remove_group(store: Store, group: Group) -> None:
    await store.redis.xgroup_destroy(getattr(store.keys, group.stream), group.name)


async def resend(store: Store, letters: Sequence[tuple[str, bytes, int]], partitions: int) -> int:
    """Move dead letters, each given as its id, original and partition, back to the input."""
    call = named_call(
        {"dead_letters": store.keys.dead_letters, "streams": store.keys.all_records(partitions)},
        {"originals": [original for _, original, _ in letters]},
        letters=[{"id": letter, "partition": partition} for letter, _, partition in letters],
    )
    return int(await store.run("resend", call))
