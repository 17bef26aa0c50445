"""One step of a worker: from a partition's next entries to the output that it commits."""

import time
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from latentwatch.errors import listing
from latentwatch.feeds.feeds import Delivery
from latentwatch.incidents.types import Incident
from latentwatch_service.history.retraining_buffer import RetrainingBuffer
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.monitoring.summaries import SummaryBuilder
from latentwatch_service.storage.partition import Entry, Output
from latentwatch_service.worker import checkpoint, isolation
from latentwatch_service.worker.entries import EntryBatch, arrivals_of, decode_entries
from latentwatch_service.worker.events import Sources, dead_letters, events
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

    def run(
        self, entries: list[Entry], now: float, isolate: bool = False, ended: Result | None = None
    ) -> Done:
        """`now` is Redis's time before the read. With `isolate`, rows that fail are rejected.

        `ended` is what the control message at the start of the entries gave.
        """
        pipeline, entry_batch = self.pipeline, self._decode(entries, isolate)
        now = min([now, *arrivals_of(entries[:1]).tolist()])  # earlier entries have been run
        is_tick = not entries or time.monotonic() > self._last_tick + TICK_SECONDS
        evicted, of_evicted = pipeline.evict_for(entry_batch.batch, now)
        entry_batch, isolated = self._reject_failing(entry_batch, isolate)
        sources = Sources(self._partition, entry_batch, pipeline.loaded.model.manifest)
        delivery = Delivery(entry_batch.arrivals, now if is_tick else None, (), sources.describe)
        with self._metrics.inference(len(entry_batch.batch)):
            result = pipeline.run(entry_batch.batch, delivery)
        results = [x for x in (ended, of_evicted, result) if x]
        output = Output(
            scored=sum(len(x.scores) - len(x.scores.rejected) for x in results),
            repeats=result.aligned.counts["repeats"],
            late=sum(x.aligned.counts["late"] for x in results),
            events=[event for x in results for event in events(sources, x)],
            dead_letters=[letter for x in results for letter in dead_letters(sources, x)],
            incidents=[*self.pending_incidents, *chain(*(x.incidents for x in results))],
            compared=pipeline.loaded.settings.compared,
            comparison=result.comparison or {},
        )
        self.pending_incidents = []
        # A replay would not repeat these, nor end the rows that a tick has ended.
        self._must_save |= bool(evicted or isolated or (is_tick and result.aligned.origins))
        self._add_periodic(output, entry_batch.size, result, now if is_tick else None)
        return Done(entry_batch, result, output, isolated, self._problems(results, evicted))

    def replay(self, entries: list[Entry], isolate: bool) -> EntryBatch:
        """Bring the state up to date with entries that are committed already."""
        entry_batch, _ = self._reject_failing(self._decode(entries, isolate), isolate)
        sources = Sources(self._partition, entry_batch, self.pipeline.loaded.model.manifest)
        self.pipeline.run(
            entry_batch.batch, Delivery(entry_batch.arrivals, describe=sources.describe)
        )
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

    def _add_periodic(self, output: Output, size: int, result: Result, tick: float | None) -> None:
        """Add what is written about once a second, or when the input is idle."""
        loaded = self.pipeline.loaded
        if self._summary.model.id != loaded.model.id:
            self._summary = SummaryBuilder(loaded.model)
        self._summary.add(result.scores)
        self._retraining.add(result.scores.batch, result.seconds, loaded.model.sensors)
        self._unsaved_bytes += size

        output.recent = self._retraining.take(tick is not None)
        if tick is not None:
            self._last_tick = time.monotonic()
            incidents, has_changed = self.pipeline.tick(tick)
            output.incidents = [*output.incidents, *incidents]
            output.summaries = self._summary.take(time.time(), loaded.settings.partitions)
            # A replay has no ticks, so what one has changed must be saved now.
            self._must_save |= bool(has_changed or self._unsaved_bytes)
        if self._must_save or self._unsaved_bytes > MAX_UNSAVED_BYTES:
            self.checkpointer.save(output)
            self._unsaved_bytes, self._must_save = 0, False

    def _problems(self, results: list[Result], evicted: list[str]) -> list[tuple[Kind, int, str]]:
        model, counts = self.pipeline.loaded.model, self.pipeline.tracker.counts
        result, times = results[-1], results[-1].unreadable_times
        rejected = [reason for x in results for _, reason in sorted(x.scores.rejected.items())]
        found = []
        if rejected:
            text = f"record(s) became dead letters. The latest: {rejected[-1]}"
            found.append((Kind.dead_letters, len(rejected), text))
        if times:
            text = f"record(s) go by their arrival, since a time such as {times[0]!r} is unreadable"
            found.append((Kind.times_unreadable, len(times), text))
        if late := result.aligned.counts["strays"] + result.aligned.counts["lagging"]:
            text = "record(s) were out of time order: strays, or tags that came after their row"
            found.append((Kind.times_out_of_order, late, text))
        if slow := counts.pop("slow", 0):
            text = "record(s) are much further apart than the training rows, or `silent_seconds`"
            found.append((Kind.feed_rate, slow, text))
        if rounded := result.rounded:
            text = f"reading(s) have fewer digits than in training: {listing(list(rounded))}"
            found.append((Kind.feed_precision, rounded.total(), text))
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
    sources = Sources(0, entry_batch, model.manifest)
    result = pipeline.run(batch, Delivery(entry_batch.arrivals, describe=sources.describe))
    events(sources, result)
    msgspec.json.encode(result.incidents)
    summary, retraining = SummaryBuilder(model), RetrainingBuffer()
    summary.add(result.scores)
    summary.take(time.time(), 1)
    retraining.add(result.scores.batch, result.seconds, model.sensors)
    retraining.take(due=True)
    checkpoint.load(pipeline, checkpoint.decode(checkpoint.encode(pipeline, set(batch.assets()))))
