"""Restore a partition's state: load its checkpoint, and replay the entries since without output."""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec

from latentwatch.batch import asset_names
from latentwatch.formats.timestamps import format_time
from latentwatch.incidents.types import Incident
from latentwatch.streams.keys import partition_of
from latentwatch_service.detector.detector import Detector
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage import outputs
from latentwatch_service.storage.partition import Claim, Output, Partition, Span
from latentwatch_service.storage.store import LEASE_MS
from latentwatch_service.worker import checkpoint
from latentwatch_service.worker.checkpoint import Checkpointer
from latentwatch_service.worker.pipeline import PartitionPipeline
from latentwatch_service.worker.step import Step

log = logging.getLogger("latentwatch")

CHUNKS_AT_ONCE, REPLAY_ENTRIES, INCIDENTS_AT_ONCE = 32, 256, 1000
PAUSE = 0.1  # seconds


async def restore(detector: Detector, partition: Partition, claim: Claim, isolate: bool) -> Step:
    """The step that goes on from the claim's cursor."""
    checkpointer, is_whole = await _load(detector, partition, claim)
    pipeline, threads = checkpointer.pipeline, detector.worker_threads
    step = Step(checkpointer, partition.number, detector.metrics)

    cursor = claim.checkpoint_cursor
    while entries := await partition.read_until(cursor, claim.cursor, REPLAY_ENTRIES):
        await pipeline.apply_control(entries, detector)
        cursor = (await threads.run(step.replay, entries, isolate)).span(cursor).last

    current, count = detector.active, detector.active.settings.partitions
    if claim.inherits:
        await threads.run(
            pipeline.keep_assets, lambda x: partition_of(x, count) == partition.number
        )
    if not claim.settings_ahead:
        await threads.run(pipeline.configure, current)
    if not is_whole:
        step.pending_incidents = await _close_orphans(detector, partition, pipeline, claim)
    return step


async def save_and_release(detector: Detector, partition: Partition) -> bool:
    """Bring the checkpoint up to the cursor. False while another replica holds the lease."""
    claim = await partition.claim()
    if claim and (claim.inherits or not claim.saves or claim.checkpoint_cursor != claim.cursor):
        step = await restore(detector, partition, claim, isolate=False)
        output = Output(incidents=step.pending_incidents)
        await detector.worker_threads.run(step.checkpointer.save, output)
        settings = step.pipeline.loaded.settings
        await partition.commit(Span(claim.cursor, claim.cursor), output, settings)
    await partition.release()
    return claim is not None


async def prepare_repartition(detector: Detector, partitions: int | None) -> None:
    """Only saved partitions can be changed, so save those whose worker was killed."""
    store = detector.store
    settings = await store.settings()
    if settings is None or partitions in (None, settings.partitions):
        return
    if (await store.totals(settings.partitions)).backlog:
        return  # `Detector.register` refuses
    await detector.refresh()
    deadline = time.monotonic() + LEASE_MS / 1000 + 2 * PAUSE  # for a dead worker's lease to lapse
    for partition in (Partition(store, number) for number in range(settings.partitions)):
        while not await partition.is_saved() and not await save_and_release(detector, partition):
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(PAUSE)


async def _load(
    detector: Detector, partition: Partition, claim: Claim
) -> tuple[Checkpointer, bool]:
    """Also returns whether every chunk could be read."""
    loaded, models = detector.active, None
    for newest in await partition.read_chunks(claim, -1, 1):
        with suppress(ValueError):
            chunk = await detector.worker_threads.run(checkpoint.decode, newest)
            loaded, models = await detector.load(chunk.settings), list(chunk.histories)
    checkpointer, start, unreadable = Checkpointer(PartitionPipeline(loaded)), 0, list[bytes]()

    def load_all(contents: list[bytes]) -> None:
        for content in contents:
            try:
                checkpointer.load(checkpoint.decode(content))
            except (ValueError, TypeError, StopIteration) as error:
                log.error("%s: a checkpoint cannot be read: %s", detector.name, error)
                unreadable.append(content)

    while contents := await partition.read_chunks(claim, start, CHUNKS_AT_ONCE):
        await detector.worker_threads.run(load_all, contents)
        start += len(contents)
    await detector.worker_threads.run(checkpointer.finish_loading)
    for content in unreadable:
        await partition.set_aside(content)
    text = f"unreadable checkpoint(s) were set aside in {detector.store.keys.unreadable}"
    detector.problems.count(Kind.state_lost, len(unreadable), text)
    checkpointer.saved_models = None if claim.inherits or unreadable else models
    return checkpointer, not unreadable


async def _close_orphans(
    detector: Detector, partition: Partition, pipeline: PartitionPipeline, claim: Claim
) -> list[Incident]:
    """Close the open incidents whose state was lost, because nothing else would."""
    episodes = pipeline.tracker.episodes.by_asset
    known = {episode.id for own in episodes.values() for episode in own.values()}
    closed, offset, partitions = [], 0, pipeline.loaded.settings.partitions
    while page := await outputs.open_incidents(detector.store, offset, INCIDENTS_AT_ONCE):
        offset += INCIDENTS_AT_ONCE
        for fields in map(msgspec.json.decode, page):
            entry = Incident(**fields)
            [asset] = asset_names([entry.asset], 1)
            if (
                entry.incident_id not in known
                and partition_of(asset, partitions) == partition.number
            ):
                number = int(entry.event_id.rpartition("-")[2]) + 1
                entry.state, entry.event_id = "closed", f"{entry.incident_id}-{number}"
                entry.time = format_time(claim.at_ms / 1000)
                closed.append(entry)
    return closed
