"""The call that adds a batch to a detector's input, for the service and the client alike."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from latentwatch.batch import Batch
from latentwatch.formats import block
from latentwatch.streams.keys import Keys, partition_of
from latentwatch.streams.scripts import Call, named_call

MAX_BACKLOG = 1_000_000  # records
REMEMBER_SECONDS = 600  # how long an idempotency key is honoured


class Idempotency(NamedTuple):
    key: bytes
    body_hash: str


class Receipt(msgspec.Struct):
    outcome: Literal["stored", "conflict", "repartitioned", "full", "unsettled"]
    paused_by: str | None = None  # a consumer group that holds up scoring
    server: str = ""  # these two are as in `replication.Primary`
    replicas: int = 0

    @property
    def why_full(self) -> str:
        if self.paused_by:
            return f"scoring waits for consumer group {self.paused_by!r} to acknowledge its entries"
        return "records arrive faster than they are scored"


def append_call(
    batch: Batch,
    sensors: Sequence[str],
    keys: Keys,
    partitions: int,
    max_backlog: int | None,
    once: Idempotency | None,
) -> Call:
    """The call of `lua/append.lua`, which answers with a `Receipt`.

    With no `max_backlog`, the one that the service has left in Redis holds.
    """
    parts = [
        (partition, part)
        for partition, share in _by_partition(batch, partitions).items()
        for part in block.split(share)
    ]
    return named_call(
        keys={"state": keys.state, "streams": keys.all_records(partitions)}
        | ({"request": keys.request(once.key)} if once else {}),
        blobs={"blocks": [block.encode(part, sensors) for _, part in parts]},
        blocks=[{"partition": partition, "records": len(part)} for partition, part in parts],
        max_backlog=max_backlog,
        default_max_backlog=MAX_BACKLOG,
        body_hash=once and once.body_hash,
        remember_seconds=REMEMBER_SECONDS,
    )


def _by_partition(batch: Batch, partitions: int) -> dict[int, Batch]:
    if partitions == 1:
        return {0: batch}
    rows = defaultdict(list)
    for row, asset in enumerate(batch.assets()):
        rows[partition_of(asset, partitions)].append(row)
    return {partition: batch.take(own) for partition, own in rows.items()}
