"""Per-asset recurrences in numpy, over a batch that is sorted by asset.

Each `advance_` method reads the state that earlier batches left and writes it back, so its result
does not depend on where one batch ends and the next begins.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats, Ints, Mask


def by_slot(rows: Ints, slots: Ints) -> Ints:
    """Sort rows by their asset's slot, keeping each asset's rows in order."""
    own = slots[rows]
    # Numpy sorts 16-bit keys by radix, several times as fast.
    return rows[
        np.argsort(own.astype(np.int16) if own.max(initial=0) < 2**15 else own, kind="stable")
    ]


class Runs:
    """Rows that are sorted by slot: one run for each asset.

    A row that is not among `moves` sees the state that earlier rows left, and changes nothing.
    """

    def __init__(self, slots: Ints, moves: Mask | None = None) -> None:
        self.moves = moves
        self.is_first = np.ones(len(slots), bool)
        np.not_equal(slots[1:], slots[:-1], out=self.is_first[1:])
        self.firsts = np.flatnonzero(self.is_first)
        self.lasts = np.append(self.firsts[1:], len(slots)) - 1
        self.run = np.cumsum(self.is_first) - 1  # of each row
        self.slots = slots[self.firsts]  # of each run

    def advance_last(self, values: NDArray[Any], last: NDArray[Any]) -> NDArray[Any]:
        """Return the value before each row, and store each asset's newest in `last`."""
        if self.moves is not None:
            return self.advance_held(values, self.moves, last)
        earlier = np.empty_like(values)
        earlier[1:] = values[:-1]
        earlier[self.firsts] = last[self.slots]
        last[self.slots] = values[self.lasts]
        return earlier

    def advance_held(self, values: NDArray[Any], chosen: Mask, held: NDArray[Any]) -> NDArray[Any]:
        """Return the last chosen value before each row, and store each asset's newest in `held`."""
        # Each run is put behind its held value, which counts as chosen.
        at = np.arange(len(values)) + self.run + 1
        series = np.empty((at[-1] + 1, *values.shape[1:]), held.dtype)
        series[at], series[at[self.firsts] - 1] = values, held[self.slots]
        sources = np.arange(len(series))
        sources[at[~chosen]] = 0
        sources = np.maximum.accumulate(sources)
        held[self.slots] = series[sources[at[self.lasts]]]
        before: NDArray[Any] = series.take(sources[at - 1], axis=0)
        return before

    def advance_count(
        self, restarts: Mask, counts: NDArray[Any], steps: Ints | None = None
    ) -> Ints:
        """Return how many rows precede each row since the last restart, and update `counts`.

        A row counts `steps` times, if they are given.
        """
        column = (-1,) + (1,) * (restarts.ndim - 1)  # each column of a matrix counts on its own
        rows = np.arange(len(restarts)).reshape(column)
        if self.moves is not None:
            restarts, steps = restarts & self.moves, self.moves * (1 if steps is None else steps)
        restart = np.maximum.accumulate(np.where(restarts, rows, -1))
        first = self.firsts[self.run].reshape(column)
        has_restarted = restart >= first
        if steps is not None:
            rows = np.cumsum(steps) - steps
            restart, first = rows[restart], rows[first]
        ages: Ints = np.where(
            has_restarted, rows - restart, rows - first + counts[self.slots][self.run]
        )
        counts[self.slots] = ages[self.lasts] + (1 if steps is None else steps[self.lasts])
        return ages

    def advance_window(
        self, values: NDArray[Any], windows: NDArray[Any]
    ) -> tuple[NDArray[Any], Ints]:
        """Return `series` and `at`, such that `series[at - k]` is each row's kth predecessor.

        `windows` is (slots, lags, ...), and gets each asset's newest rows.
        """
        lags, moves = np.arange(-windows.shape[1], 0), self.moves
        at = np.arange(len(values)) if moves is None else np.cumsum(moves) - moves
        at += len(lags) * (self.run + 1)
        series = np.empty((at[-1] + 1, *values.shape[1:]), windows.dtype)
        if moves is None:
            series[at] = values
        else:
            series[at[moves]] = values[moves]
        series[at[self.firsts, None] + lags] = windows.take(self.slots, axis=0)
        ends = at[self.lasts] + (1 if moves is None else moves[self.lasts])
        windows[self.slots] = series.take(ends[:, None] + lags, axis=0)
        return series, at

    def advance_sum(self, values: Floats, sums: Floats) -> Floats:
        """Return the sum of each row's predecessors, and add the rows to `sums`."""
        if self.moves is not None:
            values = values * self.moves[:, None]
        before = np.cumsum(values, axis=0) - values
        before += (sums[self.slots] - before[self.firsts])[self.run]
        sums[self.slots] = before[self.lasts] + values[self.lasts]
        return before
