"""Notice a sensor that is missing or stuck. Every few records is enough, and far cheaper."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats
from latentwatch.model.state import Mask, Runs

EVERY = 7  # records of an asset; a prime, so that few cycles keep step with it
MISSING_LOOKS = 4  # in a row


def repeats(looks: Floats, runs: Runs, last: Floats, counts: NDArray[Any]) -> NDArray[np.intp]:
    """For each cell, how many looks in a row before it saw the same. Two gaps are the same."""
    previous = runs.previous(looks, last)
    same: Mask = (looks == previous) | (np.isnan(looks) & np.isnan(previous))
    # Few sensors repeat at all, and only those need counting.
    some, found = np.flatnonzero(same.any(axis=0)), np.zeros(looks.shape, np.intp)
    own = counts[runs.slots]
    counts[runs.slots] = 1
    if len(some):
        state = own[:, some]
        found[:, some] = Runs(runs.run).ages(~same[:, some], state)
        counts[runs.slots[:, None], some] = state
    return found
