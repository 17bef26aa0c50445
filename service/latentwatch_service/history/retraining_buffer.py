"""Keep recent records to retrain on, flagged or not.

A slow stream is kept whole. Of a fast one, unbroken stretches are kept, since training needs
each asset's records in sequence.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from latentwatch.batch import Batch, Floats
from latentwatch.formats import block

STRETCH_VALUES = 1_000_000
VALUES_PER_SECOND = 100_000
MOST_HELD = 50_000  # values; more are written at once


class RetrainingBuffer:
    def __init__(self, sensors: Sequence[str]) -> None:
        self._sensors = sensors
        self._batches: list[Batch] = []
        self._held = 0
        self._allowance, self._resting, self._at = float(STRETCH_VALUES), False, time.monotonic()

    def add(self, batch: Batch, seconds: Floats) -> None:
        if self._resting or not len(batch):
            return
        self._allowance -= batch.values.size
        self._held += batch.values.size
        self._resting = self._allowance <= 0
        timed = replace(batch, meta={**batch.meta, "time": seconds.tolist()})
        self._batches.append(timed.usable())

    def take(self, due: bool) -> list[bytes]:
        if not due and self._held < MOST_HELD:
            return []
        self._held = 0
        earned = (time.monotonic() - self._at) * VALUES_PER_SECOND
        self._allowance, self._at = min(self._allowance + earned, STRETCH_VALUES), time.monotonic()
        self._resting &= self._allowance < STRETCH_VALUES
        batches, self._batches = self._batches, []
        parts = block.split(Batch.concatenate(batches)) if batches else ()
        return [block.encode(part, self._sensors) for part in parts]
