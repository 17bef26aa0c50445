"""One step of a worker: from a partition's next entries to the output that it commits."""

import time
from dataclasses import dataclass, field

import msgspec

from latentwatch.errors import listing
from latentwatch.incidents.types import Incident
from latentwatch_service.history.retraining_buffer import RetrainingBuffer
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.monitoring.summaries import SummaryBuilder
from latentwatch_service.storage.partition import Entry, Output
from latentwatch_service.worker import checkpoint, isolation
from latentwatch_service.worker.entries import EntryBatch, arrivals_of, decode_entries
from latentwatch_service.worker.events import dead_letters, events
from latentwatch_service.worker.pipeline import PartitionPipeline, Result

TICK_SECONDS = 1.0  # between checkpoints and checks for silent assets
MAX_UNSAVED_BYTES = 32 * 2**20  # of input since the last checkpoint


@dataclass(slots=True)
class Done:
    entry_batch: EntryBatch
    result: Result
    output: Output
    isolated: int  # rows
    problems: list[tuple[Kind, int, str]] = field(default_factory=list)  # to count once committed


class Step:
    """It does no I/O, so it can run in a thread."""

    def __init__(
        self, checkpointer: checkpoint.Checkpointer, partition: int, metrics: Metrics
    ) -> None:
        self.checkpointer, self.pipeline = checkpointer, checkpointer.pipeline
        self.pending_incidents: list[Incident] = []  # for the next output
        self._partition, self._metrics = partition, metrics
        self._retraining = RetrainingBuffer()
        self._summary = SummaryBuilder(self.pipeline.loaded.model)
        self._last_tick, self._unsaved_bytes, self._must_save = time.monotonic(), 0, True

    def run(self, entries: list[Entry], now: float, isolate: bool = False) -> Done:
        """`now` is Redis's time before the read. With `isolate`, rows that fail are rejected."""
        loaded = self.pipeline.loaded
        entry_batch = self._decode(entries, isolate)
        now = min([now, *arrivals_of(entries[:1]).tolist()])  # earlier entries have been run
        evicted, closed = self.pipeline.evict_for(entry_batch.batch, now)
        entry_batch, isolated = self._reject_failing(entry_batch, isolate)
        batch = entry_batch.batch
        with self._metrics.inference(len(batch)):
            result = self.pipeline.run(batch, entry_batch.arrivals)
        output = Output(
            scored=len(batch) - len(batch.rejected),
            events=events(self._partition, entry_batch, result.scores, loaded.model),
            dead_letters=dead_letters(self._partition, entry_batch, loaded.model.manifest),
            incidents=[*self.pending_incidents, *closed, *result.incidents],
            compared=loaded.settings.compared,
            comparison=result.comparison or {},
        )
        self.pending_incidents = []
        self._must_save |= bool(evicted or isolated)  # a replay would not repeat these
        self._add_periodic(output, entry_batch, result, now)
        return Done(entry_batch, result, output, isolated, self._problems(result, evicted))

    def replay(self, entries: list[Entry], isolate: bool) -> EntryBatch:
        """Bring the state up to date with entries that are committed already."""
        entry_batch, _ = self._reject_failing(self._decode(entries, isolate), isolate)
        self.pipeline.run(entry_batch.batch, entry_batch.arrivals)
        self.pipeline.tracker.counts.clear()
        return entry_batch

    def add_interruption(self, start: float, end: float) -> None:
        self.pipeline.tracker.interruptions.add(start, end)
        self._must_save = True

    def _decode(self, entries: list[Entry], isolate: bool) -> EntryBatch:
        decode = isolation.decode_isolating if isolate else decode_entries
        return decode(entries, self.pipeline.loaded.reader)

    def _reject_failing(self, entry_batch: EntryBatch, isolate: bool) -> tuple[EntryBatch, int]:
        if not isolate:
            return entry_batch, 0
        return isolation.reject_failing_rows(entry_batch, self.pipeline, _try_everything)

    def _add_periodic(
        self, output: Output, entry_batch: EntryBatch, result: Result, now: float
    ) -> None:
        """Add what is written about once a second, or when the input is idle."""
        loaded = self.pipeline.loaded
        if self._summary.model.id != loaded.model.id:
            self._summary = SummaryBuilder(loaded.model)
        self._summary.add(result.scores)
        self._retraining.add(entry_batch.batch, result.seconds, loaded.model.sensors)
        self._unsaved_bytes += entry_batch.size

        is_tick = not entry_batch.entries or time.monotonic() > self._last_tick + TICK_SECONDS
        output.recent = self._retraining.take(is_tick)
        if is_tick:
            self._last_tick = time.monotonic()
            silent = self.pipeline.open_silent(now)
            output.incidents = [*output.incidents, *silent]
            output.summaries = self._summary.take(time.time(), loaded.settings.partitions)
            # A replay would not open the silent incidents again, so they must be saved now.
            self._must_save |= bool(silent or self._unsaved_bytes)
        if self._must_save or self._unsaved_bytes > MAX_UNSAVED_BYTES:
            self.checkpointer.save(output)
            self._unsaved_bytes, self._must_save = 0, False

    def _problems(self, result: Result, evicted: list[str]) -> list[tuple[Kind, int, str]]:
        model, counts = self.pipeline.loaded.model, self.pipeline.tracker.counts
        rejected, times = result.scores.rejected, result.unreadable_times
        found = []
        if rejected:
            text = f"record(s) became dead letters. The latest: {rejected[max(rejected)]}"
            found.append((Kind.dead_letters, len(rejected), text))
        if times:
            text = f"record(s) go by their arrival, since a time such as {times[0]!r} is unreadable"
            found.append((Kind.times_unreadable, len(times), text))
        if slow := counts.pop("slow", 0):
            text = "record(s) are much further apart than the training rows, or `silent_seconds`"
            found.append((Kind.feed_rate, slow, text))
        if unwatched := counts.pop("unwatched", 0):
            most = model.aligner.max_assets
            text = f"record(s) got no history or incidents: a partition holds only {most:,} assets"
            found.append((Kind.assets_unwatched, unwatched, text))
        if evicted:
            text = f"dead asset(s) gave way, and their incidents closed: {listing(evicted)}"
            found.append((Kind.assets_evicted, len(evicted), text))
        if result.comparison is None:
            found.append(
                (Kind.shadow_failing, len(result.scores), "record(s) made the shadow fail")
            )
        return found


def _try_everything(pipeline: PartitionPipeline, entry_batch: EntryBatch) -> None:
    """Do all that a step does with a record, and discard the output."""
    batch, model = entry_batch.batch, pipeline.loaded.model
    result = pipeline.run(batch, entry_batch.arrivals)
    events(0, entry_batch, result.scores, model)
    msgspec.json.encode(result.incidents)
    summary, retraining = SummaryBuilder(model), RetrainingBuffer()
    summary.add(result.scores)
    summary.take(time.time(), 1)
    retraining.add(batch, result.seconds, model.sensors)
    retraining.take(due=True)
    checkpoint.load(pipeline, checkpoint.decode(checkpoint.encode(pipeline, set(batch.assets()))))
