"""Find the records that make a batch fail, so that only they become dead letters."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from latentwatch.batch import Batch
from latentwatch.formats.json import JsonReader
from latentwatch_service.storage.partition import Entry
from latentwatch_service.worker import checkpoint
from latentwatch_service.worker.entries import EntryBatch, decode_entries
from latentwatch_service.worker.pipeline import PartitionPipeline

log = logging.getLogger("latentwatch")

Trial = Callable[[PartitionPipeline, EntryBatch], object]  # raises if the batch cannot be processed


def decode_isolating(entries: Sequence[Entry], reader: JsonReader) -> EntryBatch:
    """Like `decode_entries`, but an entry that raises anything is rejected."""
    failed = {}
    for entry in entries:
        try:
            decode_entries([entry], reader)
        except Exception as error:
            failed[entry[0]] = _reason(error)
    return decode_entries(entries, reader, failed)


def reject_failing_rows(
    entry_batch: EntryBatch, pipeline: PartitionPipeline, trial: Trial
) -> tuple[EntryBatch, int]:
    """Bisect the batch with trials that are rolled back. Also returns how many rows it rejected.

    If a plain record fails too, the service is at fault. That is raised, and nothing is rejected.
    """
    batch, arrivals, failed = entry_batch.batch, entry_batch.arrivals, dict[int, str]()

    def search(start: int, stop: int) -> None:
        part = replace(entry_batch, batch=batch.slice(start, stop), arrivals=arrivals[start:stop])
        roll_back = _savepoint(pipeline, part.batch)
        try:
            trial(pipeline, part)
            return
        except Exception as error:
            roll_back()
            if stop - start <= 1:
                trial(PartitionPipeline(pipeline.loaded), _plain_record(pipeline))
                failed[start] = _reason(error)
                log.error("A record cannot be scored", exc_info=len(failed) == 1)
                return
        search(start, (start + stop) // 2)
        search((start + stop) // 2, stop)

    if len(batch):
        roll_back_all = _savepoint(pipeline, batch)
        search(0, len(batch))
        roll_back_all()
    values = batch.values.copy()
    values[list(failed)] = np.nan
    meta = {
        role: [None if row in failed else cell for row, cell in enumerate(column)]
        for role, column in batch.meta.items()
    }
    return replace(entry_batch, batch=Batch(values, meta, {**batch.rejected, **failed})), len(
        failed
    )


def _savepoint(pipeline: PartitionPipeline, batch: Batch) -> Callable[[], None]:
    """A function that puts the batch's assets back as they are now."""
    assets, counts = set(batch.assets()), pipeline.tracker.counts.copy()
    saved = checkpoint.encode(pipeline, assets)

    def roll_back() -> None:
        pipeline.reset(assets)
        checkpoint.load(pipeline, checkpoint.decode(saved))
        pipeline.tracker.counts = counts.copy()

    return roll_back


def _plain_record(pipeline: PartitionPipeline) -> EntryBatch:
    """One record in the middle of each sensor's range, but for one wild reading to flag it."""
    model = pipeline.loaded.model
    values = model.graph.centre + 1000 * model.graph.scale * np.eye(1, len(model.sensors))
    batch = Batch(values, dict.fromkeys(model.manifest.meta, (None,)))
    return EntryBatch([(b"1-0", [])], batch, [0], np.ones(1), size=0)


def _reason(error: Exception) -> str:
    return f"it made scoring fail with {type(error).__name__}: {str(error)[:200]}"
