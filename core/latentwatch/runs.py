"""Per-asset recurrences in numpy, over a batch that is sorted by asset.

Each `advance_` method reads the state that earlier batches left and writes it back, so its result
does not depend on where one batch ends and the next begins.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats, Ints, Mask, Singles

TINY = 1e-20  # less counts as zero, since subnormal numbers are slow
_BLOCK = 8  # rows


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
            moves = self.moves.reshape(column)
            restarts, steps = restarts & moves, moves * (1 if steps is None else steps)
        restart = np.maximum.accumulate(np.where(restarts, rows, -1))
        first = self.firsts[self.run].reshape(column)
        has_restarted = restart >= first
        if steps is not None:
            rows = np.cumsum(steps, axis=0) - steps
            restart, first = (np.take_along_axis(rows, x, 0) for x in (restart, first))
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

    def advance_average(
        self, values: Singles, weights: Floats, averages: Singles
    ) -> tuple[Singles, Singles]:
        """Return the moving average before each row and with it, and update `averages`.

        A row moves the average toward itself by its weight, so a weight of 1 starts afresh.
        """
        weights = weights.astype(np.float32)
        earlier = averages.take(self.slots, axis=0)
        if len(self.slots) == len(values):
            before = earlier
        else:
            own = weights if self.moves is None else weights * self.moves
            gains, kept = np.empty_like(values), np.empty(len(own), np.float32)
            np.multiply(values[:-1], own[:-1, None], out=gains[1:])
            kept[1:] = 1 - own[:-1]
            gains[self.firsts], kept[self.firsts] = earlier, 0
            before = _scan(gains, kept)
        after = values - before
        after *= weights[:, None]
        after += before
        latest = after[self.lasts]
        if self.moves is not None:
            latest = np.where(self.moves[self.lasts, None], latest, before[self.lasts])
        averages[self.slots] = latest * (np.abs(latest) > TINY)
        return before, after


def _scan(gains: Singles, kept: Singles) -> Singles:
    """Solve `s[t] = kept[t] * s[t - 1] + gains[t]` from zero, with one matrix product a block."""
    rows, width = gains.shape
    if spare := -rows % _BLOCK:
        gains = np.concatenate([gains, np.zeros((spare, width), gains.dtype)])
        kept = np.concatenate([kept, np.zeros(spare, kept.dtype)])
    blocks, kept = gains.reshape(-1, _BLOCK, width), kept.reshape(-1, _BLOCK)
    shares = np.zeros((_BLOCK, _BLOCK, len(kept)), kept.dtype)  # of each row in each later one
    shares[0, 0] = 1
    for row in range(1, _BLOCK):
        np.multiply(shares[row - 1], kept[:, row], out=shares[row])
        shares[row, row] = 1
    shares = np.ascontiguousarray(shares.transpose(2, 0, 1))
    if len(blocks) > 1:
        ends, whole = (shares[:, -1:] @ blocks)[:, 0], shares[:, -1, 0] * kept[:, 0]
        if (lasts := whole > TINY).any():  # some blocks pass on what they get
            ends = _scan(ends, whole * lasts)
        blocks[1:, 0] += kept[1:, :1] * ends[:-1]
    sums: Singles = (shares @ blocks).reshape(-1, width)[:rows]
    return sums


def median_of_three(a: Singles, b: Singles, c: Singles) -> Singles:
    """Cell by cell. NaN is ignored."""
    higher = np.fmax(a, b)
    median: Singles = np.fmax(np.fmin(a, b), np.fmin(higher, c, out=higher), out=higher)
    return median
