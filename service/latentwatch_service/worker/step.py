"""One step of a worker: from a partition's next entries to the output that it commits."""

import time

from latentwatch_service.history.retraining_buffer import RetrainingBuffer
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.summaries import SummaryBuilder
from latentwatch_service.storage.partition import Entry, Output
from latentwatch_service.worker import checkpoint
from latentwatch_service.worker.entries import EntryBatch, decode_entries
from latentwatch_service.worker.events import dead_letters, events
from latentwatch_service.worker.pipeline import PartitionPipeline, Result

TICK_SECONDS = 1.0  # between checkpoints, summaries and checks for silent assets
MAX_UNSAVED_BYTES = 32 * 2**20  # of input since the last checkpoint


class Step:
    """It does no I/O, so it can run in a thread."""

    def __init__(self, pipeline: PartitionPipeline, partition: int, metrics: Metrics) -> None:
        self._pipeline, self._partition, self._metrics = pipeline, partition, metrics
        self._retraining, self._summary = RetrainingBuffer(), SummaryBuilder(pipeline.loaded.model)
        self._last_tick, self._unsaved_bytes, self._must_save = time.monotonic(), 0, True
        self.now = 0.0  # by Redis's clock. Every entry that arrived earlier has been run.

    def run(self, entries: list[Entry]) -> tuple[EntryBatch, Result, Output]:
        loaded = self._pipeline.loaded
        entry_batch = decode_entries(entries, loaded.reader)
        with self._metrics.inference(len(entry_batch.batch)):
            result = self._pipeline.run(entry_batch)
        output = Output(
            scored=len(entry_batch.batch) - len(entry_batch.batch.rejected),
            events=events(self._partition, entry_batch, result.scores, loaded.model),
            dead_letters=dead_letters(self._partition, entry_batch, loaded.model.manifest),
            incidents=result.incidents,
            compared=loaded.settings.compared,
            comparison=result.comparison,
        )
        self._add_periodic(output, entry_batch, result)
        return entry_batch, result, output

    def _add_periodic(self, output: Output, entry_batch: EntryBatch, result: Result) -> None:
        """Add what is written about once a second, or when the input is idle."""
        model = self._pipeline.loaded.model
        if self._summary.model.id != model.id:
            self._summary = SummaryBuilder(model)
        self._summary.add(result.scores)
        self._retraining.add(entry_batch.batch, result.seconds, model.sensors)
        self._unsaved_bytes += entry_batch.size
        self.now = entry_batch.arrivals.max(initial=self.now)

        is_tick = not entry_batch.entries or time.monotonic() > self._last_tick + TICK_SECONDS
        output.recent = self._retraining.take(is_tick)
        if is_tick:
            self._last_tick = time.monotonic()
            silent = self._pipeline.open_silent(self.now)
            output.incidents = [*output.incidents, *silent]
            output.summaries = self._summary.take(time.time())
            self._must_save |= bool(silent or self._unsaved_bytes)  # a replay opens no silent one
        if self._must_save or self._unsaved_bytes > MAX_UNSAVED_BYTES:
            output.checkpoint = [checkpoint.save(self._pipeline)]
            self._unsaved_bytes, self._must_save = 0, False
