"""Replay rows at the pace at which they happened."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from latentwatch.batch import Floats

STEP_SECONDS = 0.02  # rows that fall due within this go together
MAX_SLEEP_SECONDS = 1.0


def paced(
    seconds: Floats, pace: float, sleep: Callable[[float], object] = time.sleep
) -> Iterator[slice]:
    """Yield the rows as they fall due, `pace` times as fast as their ascending times say."""
    due, began, start = (seconds - seconds[0]) / pace, time.monotonic(), 0
    while start < len(due):
        elapsed = time.monotonic() - began
        if (end := int(np.searchsorted(due, elapsed, "right"))) > start:
            yield slice(start, end)
            start = end
        else:
            sleep(min(max(due[start] - elapsed, STEP_SECONDS), MAX_SLEEP_SECONDS))
