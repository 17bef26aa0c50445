"""Put accepted records into the input streams, as blocks."""

from collections import defaultdict
from collections.abc import Sequence

from latentwatch import block
from latentwatch.batch import Batch
from latentwatch_service.detector import Detector
from latentwatch_service.keys import partition_of
from latentwatch_service.store import Block, Idempotency, Receipt


async def ingest(
    detector: Detector,
    batch: Batch,
    sensors: Sequence[str],
    max_backlog: int,
    once: Idempotency | None = None,
) -> Receipt:
    while True:
        partitions = detector.active.settings.partitions
        blocks = [
            Block(partition, len(part), block.encode(part, sensors))
            for partition, share in _by_partition(batch, partitions).items()
            for part in block.split(share)
        ]
        receipt = await detector.store.append(blocks, partitions, max_backlog, once)
        if receipt.outcome != "repartitioned":
            return receipt
        await detector.refresh()


def _by_partition(batch: Batch, partitions: int) -> dict[int, Batch]:
    if partitions == 1:
        return {0: batch}
    rows = defaultdict(list)
    for row, asset in enumerate(batch.meta["asset"]):
        rows[partition_of(asset, partitions)].append(row)
    return {partition: batch.take(own) for partition, own in rows.items()}
