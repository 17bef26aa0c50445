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
from latentwatch_service.storage.settings import FORMAT, Settings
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

    cursor, replayed = claim.checkpoint_cursor, 0
    while entries := await partition.read_until(cursor, claim.cursor, REPLAY_ENTRIES):
        await pipeline.apply_control(entries, detector)
        span = (await threads.run(step.replay, entries, isolate)).span(cursor)
        cursor, replayed = span.last, replayed + span.entries

    # The settings as of the claim. Later changes come as control messages.
    stored = Settings.decode(claim.settings.encode()) if claim.settings else None
    current = await detector.load(stored) if stored and stored.format == FORMAT else detector.active
    if claim.inherits:
        count, number = current.settings.partitions, partition.number
        await threads.run(pipeline.keep_assets, lambda x: partition_of(x, count) == number)
    if not claim.settings_ahead:
        await threads.run(pipeline.configure, current)
    if replayed < claim.unsaved_entries:
        text = "scored entries were removed by someone else before a checkpoint covered them"
        detector.problems.count(Kind.state_lost, claim.unsaved_entries - replayed, text, "replay")
    if not is_whole or replayed < claim.unsaved_entries:
        step.pending_incidents = await _reconcile(detector, partition, pipeline, claim)
        checkpointer.saved_models = None
    return step


async def save_and_release(detector: Detector, partition: Partition) -> bool:
    """Bring the checkpoint up to the cursor. False while another replica holds the lease."""
    claim = await partition.claim()
    if claim and (claim.inherits or not claim.saves or claim.checkpoint_cursor != claim.cursor):
        step = await restore(detector, partition, claim, isolate=False)
        output = Output(is_watching=False, incidents=step.pending_incidents)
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
    """Also returns whether the checkpoint was whole."""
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
    is_missing = bool(claim.saves) and not start
    detector.problems.count(Kind.state_lost, is_missing, "checkpoint(s) had been deleted", "gone")
    checkpointer.saved_models = None if claim.inherits else models
    return checkpointer, not (unreadable or is_missing)


async def _reconcile(
    detector: Detector, partition: Partition, pipeline: PartitionPipeline, claim: Claim
) -> list[Incident]:
    """After a loss of state, make the episodes agree with the open incidents in Redis.

    Returns closing entries for the incidents that have no episode, which nothing else would close.
    """
    episodes, partitions = pipeline.tracker.episodes, pipeline.loaded.settings.partitions
    unmatched = {x.id: (asset, x) for asset, own in episodes.by_asset.items() for x in own.values()}
    closed, offset = [], 0
    while page := await outputs.open_incidents(detector.store, offset, INCIDENTS_AT_ONCE):
        offset += INCIDENTS_AT_ONCE
        for entry in (Incident(**fields) for fields in map(msgspec.json.decode, page)):
            written = int(entry.event_id.rpartition("-")[2])
            if entry.incident_id in unmatched:
                unmatched.pop(entry.incident_id)[1].entries = written
            elif partition_of(asset_names([entry.asset], 1)[0], partitions) == partition.number:
                entry.state, entry.event_id = "closed", f"{entry.incident_id}-{written + 1}"
                entry.time = format_time(claim.at_ms / 1000)
                closed.append(entry)
    for asset, episode in unmatched.values():
        episodes.remove(asset, episode)
    return closed
