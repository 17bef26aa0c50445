"""What a worker remembers of its partition's assets, and how that survives the worker.

History is too large for every commit. It goes with one about once a second, the input is trimmed
only then, and a new worker brings the checkpoint up to date by scoring what was kept, in silence.
"""

import time

import msgspec
import numpy as np

from latentwatch.clock import seconds_of
from latentwatch.history import History
from latentwatch.model import Scores
from latentwatch_service.detector import Active
from latentwatch_service.entries import Intake, read_entries
from latentwatch_service.keys import partition_of
from latentwatch_service.store import Cursors, Store

CHECKPOINT_SECONDS = 1.0
CHEAP_BYTES = 16_384  # a history this small goes with every commit
MOST_KEPT_BYTES = 64 * 2**20  # of input that waits for a checkpoint
REPLAY_ENTRIES = 256


class Checkpoint(msgspec.Struct):
    revision: str  # of the settings under which the entries after it are scored
    history: bytes


class Memory:
    def __init__(self, active: Active, history: History) -> None:
        self._active, self._history = active, history
        self._revision = ""  # of the last checkpoint; so the first commit makes one
        self._saved_at, self._kept_bytes = time.monotonic(), 0
        history.keep_arrays(lambda name: ":" not in name or active.model.scorer.owns(name))

    @classmethod
    async def recall(
        cls, store: Store, active: Active, partition: int, cursors: Cursors
    ) -> "Memory":
        saved = [
            msgspec.msgpack.decode(x, type=Checkpoint) for x in await store.checkpoints(partition)
        ]
        history = History.from_bytes(*(checkpoint.history for checkpoint in saved))
        if (partitions := active.settings.partitions) > 1:
            own = [partition_of(asset, partitions) == partition for asset in history.assets]
            history.keep_assets(np.array(own, bool))
        memory, cursor = cls(active, history), cursors.saved
        while cursor != cursors.scored and (
            entries := await store.scored(partition, cursor, cursors.scored, REPLAY_ENTRIES)
        ):
            while entries:
                intake = read_entries(entries, active.reader, partition, cursor)
                memory.score(intake)
                cursor, entries = intake.last, entries[len(intake.entries) :]
        return memory

    def score(self, intake: Intake) -> Scores:
        model, batch, seconds = self._active.model, intake.batch, None
        if model.scorer.has_history:
            seconds = seconds_of(batch.meta["time"])
            if (unknown := np.isnan(seconds)).any():
                seconds[unknown] = intake.arrivals()[unknown]
        scores = model.score_batch(batch, self._active.threshold, self._history, seconds)
        if intake.reset is not None:
            self._history.forget(intake.reset)
        self._kept_bytes += intake.size
        return scores

    def checkpoint(self) -> bytes:
        """What to send with the next commit: a checkpoint if one is due, and else nothing."""
        revision, now = self._active.settings.revision, time.monotonic()
        due = self._history.size < CHEAP_BYTES or now > self._saved_at + CHECKPOINT_SECONDS
        if (
            revision == self._revision
            and not (self._kept_bytes and due)
            and self._kept_bytes < MOST_KEPT_BYTES
        ):
            return b""
        self._revision, self._saved_at, self._kept_bytes = revision, now, 0
        return msgspec.msgpack.encode(Checkpoint(revision, self._history.to_bytes()))
