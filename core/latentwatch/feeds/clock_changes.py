"""Follow each asset through the hour that repeats when the clocks go back."""

import numpy as np

from latentwatch.batch import Batch, Floats
from latentwatch.formats.local_time import STATE_WIDTH, Times, resolve
from latentwatch.state import History, StateArray


class ClockChanges:
    # The name has no prefix, so that a new model goes on in the same pass.
    state = (StateArray("clock change", (STATE_WIDTH,)),)

    def __init__(self, max_assets: int) -> None:
        self._max_assets = max_assets

    def advance(
        self, history: History, batch: Batch, times: Times, arrivals: Floats | None = None
    ) -> Floats:
        """Each record's time, or NaN. The history is touched only around a clock change."""
        if times.folds is None:
            return times.seconds
        slots = history.assign_slots(batch.assets(), self._max_assets)
        has_slot = slots >= 0
        known = Times(times.seconds, np.where(has_slot, times.folds, np.nan))
        seconds = resolve(known, slots, history[self.state[0]], arrivals)
        if has_slot.all():
            return seconds
        alone = resolve(times, np.arange(len(slots)), np.zeros((len(slots), STATE_WIDTH)), arrivals)
        return np.where(has_slot, seconds, alone)
