"""Save a partition's per-asset state to Redis, and restore it.

The state is too large for every commit. It goes with one about once a second, and the input is
trimmed only then. A new worker loads the checkpoint, and replays the entries since without output.
"""

import asyncio
import time

import msgspec

from latentwatch.streams.keys import partition_of
from latentwatch_service.detector.detector import Detector
from latentwatch_service.storage.partition import Claim, Output, Partition, Span
from latentwatch_service.storage.settings import Settings
from latentwatch_service.storage.store import LEASE_MS
from latentwatch_service.worker.entries import decode_entries
from latentwatch_service.worker.pipeline import PartitionPipeline

REPLAY_ENTRIES = 256
PAUSE = 0.1  # seconds


class Checkpoint(msgspec.Struct):
    settings: Settings  # in force at the checkpoint's cursor
    histories: dict[str, bytes]  # by model, the active one first
    incidents: bytes


def save(pipeline: PartitionPipeline) -> bytes:
    pipeline.evict_idle()
    histories = {model: history.to_bytes() for model, history in pipeline.histories.items()}
    checkpoint = Checkpoint(pipeline.loaded.settings, histories, pipeline.tracker.to_bytes())
    return msgspec.msgpack.encode(checkpoint)


async def restore(detector: Detector, partition: Partition, claim: Claim) -> PartitionPipeline:
    saved = [msgspec.msgpack.decode(x, type=Checkpoint) for x in await partition.checkpoints()]
    pipeline = PartitionPipeline(
        await detector.load(saved[0].settings) if saved else detector.active
    )
    for checkpoint in saved:
        pipeline.tracker.load(checkpoint.incidents)
        of_active_model = next(iter(checkpoint.histories.values()))
        for model, history in pipeline.histories.items():
            history.load(checkpoint.histories.get(model, of_active_model))
    pipeline.configure(pipeline.loaded)  # drops the arrays of models that are gone

    cursor = claim.checkpoint_cursor
    while entries := await partition.read_until(cursor, claim.cursor, REPLAY_ENTRIES):
        await pipeline.apply_control(entries, detector)
        entry_batch = await detector.worker_threads.run(
            decode_entries, entries, pipeline.loaded.reader
        )
        await detector.worker_threads.run(pipeline.run, entry_batch)
        cursor = entry_batch.span(cursor).last

    current = detector.active
    if any(checkpoint.settings.partitions != current.settings.partitions for checkpoint in saved):
        partitions = current.settings.partitions
        pipeline.keep_assets(lambda asset: partition_of(asset, partitions) == partition.number)
        pipeline.configure(current)
    elif not claim.settings_ahead:
        pipeline.configure(current)
    return pipeline


async def save_and_release(detector: Detector, partition: Partition) -> bool:
    """Bring the checkpoint up to the cursor. False while another replica holds the lease."""
    claim = await partition.claim()
    if claim and claim.checkpoint_cursor != claim.cursor:
        pipeline = await restore(detector, partition, claim)
        output = Output(checkpoint=[save(pipeline)])
        await partition.commit(Span(claim.cursor, claim.cursor), output, pipeline.loaded.settings)
    await partition.release()
    return claim is not None


async def prepare_repartition(detector: Detector, partitions: int | None) -> None:
    """Streams must be empty to be repartitioned, so checkpoint those whose worker was killed."""
    store = detector.store
    settings = await store.settings()
    if settings is None or partitions in (None, settings.partitions):
        return
    if (await store.totals(settings.partitions)).backlog:
        return  # `Detector.register` refuses
    await detector.refresh()
    deadline = time.monotonic() + LEASE_MS / 1000 + PAUSE  # for a dead worker's lease to lapse
    for partition in (Partition(store, number) for number in range(settings.partitions)):
        while await partition.length() and time.monotonic() < deadline:
            if await save_and_release(detector, partition):
                break
            await asyncio.sleep(PAUSE)
