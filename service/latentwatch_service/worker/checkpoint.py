"""Leave a partition so that another worker, or another set of partitions, can take it up."""

import asyncio
import time

from latentwatch_service.detector.detector import Active, Detector
from latentwatch_service.storage.store import LEASE_MS, Output
from latentwatch_service.worker.entries import read_entries
from latentwatch_service.worker.pipeline import Memory

PAUSE = 0.1  # seconds


async def hand_over(detector: Detector, active: Active, partition: int) -> bool:
    """Save a checkpoint, which empties a drained stream. False while another holds the lease."""
    store = detector.store
    cursors = await store.claim(partition)
    if cursors and cursors.saved != cursors.scored:
        memory = await Memory.recall(detector, active, partition, cursors)
        nothing = read_entries([], active.reader, partition, cursors.scored)
        output = Output(checkpoint=memory.checkpoint(due=True))
        await store.commit(nothing, output, active.settings.revision, budget=0)
    await store.release(partition)
    return cursors is not None


async def wind_up(detector: Detector, partitions: int | None) -> None:
    """Before the number of partitions changes, hand over for any worker that was killed.

    It left scored entries behind, and its lease must lapse first. One that lives saves by itself.
    """
    store = detector.store
    settings, _ = await store.poll()
    if settings is None or partitions in (None, settings.partitions):
        return
    active, deadline = await detector.as_it_was(settings), time.monotonic() + LEASE_MS / 1000
    if active is None or (await store.totals(settings.partitions)).backlog:
        return  # the settings script has the last word
    for partition in range(settings.partitions):
        while await store.length(partition) and not await hand_over(detector, active, partition):
            if time.monotonic() > deadline + PAUSE:
                return
            await asyncio.sleep(PAUSE)
