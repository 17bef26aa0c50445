"""Keep recent records to retrain on, flagged or not.

A slow stream is kept whole. Of a fast one, unbroken stretches are kept, since training needs
each asset's records in sequence.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from latentwatch.batch import Batch, Floats
from latentwatch.formats import block

STRETCH_VALUES = 1_000_000  # the size of the token bucket
VALUES_PER_SECOND = 100_000  # the rate at which it fills
MAX_HELD = 50_000  # values; more are written at once


class RetrainingBuffer:
    def __init__(self) -> None:
        self._held: list[tuple[Sequence[str], Batch]] = []  # each with its sensors
        self._held_values = 0
        self._tokens, self._filled_at = float(STRETCH_VALUES), time.monotonic()
        self._is_paused = False  # from an empty bucket until a full one

    def add(self, batch: Batch, seconds: Floats, sensors: Sequence[str]) -> None:
        if self._is_paused or not len(batch):
            return
        self._tokens -= batch.values.size
        self._held_values += batch.values.size
        self._is_paused = self._tokens <= 0
        timed = replace(batch, meta={**batch.meta, "time": seconds.tolist()})
        self._held.append((sensors, timed.usable()))

    def take(self, due: bool) -> list[bytes]:
        """The held records as blocks, if they are due or many."""
        if not due and self._held_values < MAX_HELD:
            return []
        earned = (time.monotonic() - self._filled_at) * VALUES_PER_SECOND
        self._tokens, self._filled_at = min(self._tokens + earned, STRETCH_VALUES), time.monotonic()
        self._is_paused &= self._tokens < STRETCH_VALUES
        held, self._held, self._held_values = self._held, [], 0
        return [
            block.encode(part, sensors)
            for (sensors, _), group in groupby(held, lambda x: (x[0], list(x[1].meta)))
            for part in block.split(Batch.concatenate([batch for _, batch in group]))
        ]
