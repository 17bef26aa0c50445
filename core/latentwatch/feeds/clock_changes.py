"""Follow each asset through the hour that repeats when the clocks go back."""

import numpy as np

from latentwatch.batch import Floats, Ints
from latentwatch.formats.local_time import STATE_WIDTH, Times, resolve
from latentwatch.state import History, StateArray

# The name has no prefix, so that a new model goes on in the same pass.
CLOCK_CHANGE = StateArray("clock change", (STATE_WIDTH,))


def follow_clock_changes(
    history: History, slots: Ints, times: Times, arrivals: Floats | None
) -> Floats:
    """Each record's time, or NaN. The history is touched only around a clock change."""
    if times.folds is None:
        return times.seconds
    has_slot = slots >= 0
    known = Times(times.seconds, np.where(has_slot, times.folds, np.nan))
    seconds = resolve(known, slots, history[CLOCK_CHANGE], arrivals)
    if has_slot.all():
        return seconds
    alone = resolve(times, np.arange(len(slots)), np.zeros((len(slots), STATE_WIDTH)), arrivals)
    return np.where(has_slot, seconds, alone)
