"""The call that adds a batch to a detector's input, for the service and the client alike."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from latentwatch.batch import Batch
from latentwatch.formats import block
from latentwatch.streams.keys import Keys, partition_of

MAX_BACKLOG = 1_000_000  # records
REMEMBER_SECONDS = 600  # how long an idempotency key is honoured


class Idempotency(NamedTuple):
    key: bytes
    body_hash: str


def append_call(
    batch: Batch,
    sensors: Sequence[str],
    keys: Keys,
    partitions: int,
    max_backlog: int,
    once: Idempotency | None,
) -> tuple[list[str], list[int | str | bytes]]:
    """The keys and the arguments of `lua/append.lua`."""
    key, body_hash = once or (b"", "")
    arguments: list[int | str | bytes] = [max_backlog, body_hash, REMEMBER_SECONDS]
    for partition, share in _by_partition(batch, partitions).items():
        for part in block.split(share):
            arguments += (partition, len(part), block.encode(part, sensors))
    return [keys.state, keys.request(key), *keys.all_records(partitions)], arguments


def _by_partition(batch: Batch, partitions: int) -> dict[int, Batch]:
    if partitions == 1:
        return {0: batch}
    rows = defaultdict(list)
    for row, asset in enumerate(batch.assets()):
        rows[partition_of(asset, partitions)].append(row)
    return {partition: batch.take(own) for partition, own in rows.items()}
