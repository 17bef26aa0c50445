"""What is remembered of each asset, and how a batch is laid out to use it.

The state is a few small arrays with one row, a *slot*, for each asset. A batch is sorted by slot,
so that each asset's records follow its remembered ones, and all the work stays in numpy. Nothing
here depends on where one batch ends and the next begins.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from latentwatch.batch import Floats

Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

MAX_ASSETS = 100_000
MAX_BYTES = 24 * 2**20  # so that a checkpoint stays quick, and fits one Redis value


class _Array(msgspec.Struct, array_like=True):
    kind: str
    shape: tuple[int, ...]
    content: bytes


class _Saved(msgspec.Struct):
    assets: list[str]
    arrays: dict[str, _Array]


class History:
    """Pass the same one to `Model.score` again and again to score a stream in pieces."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._room = 0

    @classmethod
    def of(cls, assets: Sequence[str]) -> "History":
        """With a slot for each of these, however many, in the order in which they first come."""
        history = cls()
        history._admit(dict.fromkeys(assets))
        return history

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def assets(self) -> list[str]:
        """In the order of their slots."""
        return list(self._slots)

    def array(
        self, name: str, shape: tuple[int, ...] = (), kind: DTypeLike = float
    ) -> NDArray[Any]:
        """One row for each slot. It starts as zeros, which must stand for knowing nothing."""
        if name not in self._arrays:
            self._arrays[name] = np.zeros((self._room, *shape), kind)
        return self._arrays[name]

    def slots(self, assets: Sequence[str], limit: int) -> Ints:
        """Each asset's slot, or -1 for a newcomer once `limit` assets are known."""
        if assets and assets[0] is assets[-1] and assets.count(assets[0]) == len(assets) > 1:
            return self.slots(assets[:1], limit).repeat(len(assets))
        try:
            return np.fromiter(map(self._slots.__getitem__, assets), np.intp, len(assets))
        except KeyError:
            newcomers = [asset for asset in dict.fromkeys(assets) if asset not in self._slots]
            self._admit(newcomers[: max(0, limit - len(self))])
            return np.array([self._slots.get(asset, -1) for asset in assets], np.intp)

    def slot(self, asset: str) -> int:
        return self._slots.get(asset, -1)

    def forget(self, asset: str) -> None:
        if asset in self._slots:
            for array in self._arrays.values():
                array[self._slots[asset]] = 0

    def keep_arrays(self, wanted: Callable[[str], bool]) -> None:
        self._arrays = {name: array for name, array in self._arrays.items() if wanted(name)}

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        kept = np.array(list(map(wanted, self._slots)), bool)
        assets = list(compress(self._slots, kept))
        self._arrays = {name: array[: len(kept)][kept] for name, array in self._arrays.items()}
        self._slots, self._room = {asset: slot for slot, asset in enumerate(assets)}, len(assets)

    def to_bytes(self) -> bytes:
        arrays = {
            name: _Array(array.dtype.str, array.shape[1:], array[: len(self)].tobytes())
            for name, array in self._arrays.items()
        }
        return msgspec.msgpack.encode(_Saved(self.assets, arrays))

    @classmethod
    def from_bytes(cls, *contents: bytes) -> "History":
        """Several, of different assets, are merged."""
        history = cls()
        for content in contents:
            saved = msgspec.msgpack.decode(content, type=_Saved)
            slots = history.slots(saved.assets, len(history) + len(saved.assets))
            for name, array in saved.arrays.items():
                rows = np.frombuffer(array.content, array.kind).reshape(len(slots), *array.shape)
                history.array(name, array.shape, array.kind)[slots] = rows
        return history

    def _admit(self, assets: Iterable[str]) -> None:
        for asset in assets:
            self._slots[asset] = len(self._slots)
        if len(self) > self._room:
            self._room = max(len(self), self._room * 3 // 2)
            for name, old in self._arrays.items():
                self._arrays[name] = np.zeros((self._room, *old.shape[1:]), old.dtype)
                self._arrays[name][: len(old)] = old


def by_slot(rows: Ints, slots: Ints) -> Ints:
    """The rows, with each asset's together and still in order."""
    own = slots[rows]
    # Numpy sorts 16-bit keys by radix, several times as fast.
    return rows[
        np.argsort(own.astype(np.int16) if own.max(initial=0) < 2**15 else own, kind="stable")
    ]


class Runs:
    """Rows that are sorted by slot: one run for each asset."""

    def __init__(self, slots: Ints) -> None:
        self.is_first = np.ones(len(slots), bool)
        np.not_equal(slots[1:], slots[:-1], out=self.is_first[1:])
        self.firsts = np.flatnonzero(self.is_first)
        self.lasts = np.append(self.firsts[1:], len(slots)) - 1
        self.run = np.cumsum(self.is_first) - 1  # of each row
        self.slots = slots[self.firsts]  # of each run

    def previous(self, values: NDArray[Any], state: NDArray[Any]) -> NDArray[Any]:
        """Each row's predecessor. `state` gives that of a run's first, and takes its last."""
        earlier = np.empty_like(values)
        earlier[1:] = values[:-1]
        earlier[self.firsts] = state[self.slots]
        state[self.slots] = values[self.lasts]
        return earlier

    def ages(self, afresh: Mask, state: NDArray[Any]) -> Ints:
        """How many rows of its asset precede each row, since the last that starts `afresh`."""
        column = (-1,) + (1,) * (afresh.ndim - 1)  # each column of a matrix counts on its own
        rows = np.arange(len(afresh)).reshape(column)
        restart = np.maximum.accumulate(np.where(afresh, rows, -1))
        first = self.firsts[self.run].reshape(column)
        ages: Ints = np.where(
            restart >= first, rows - restart, rows - first + state[self.slots][self.run]
        )
        state[self.slots] = ages[self.lasts] + 1
        return ages

    def behind(
        self, values: NDArray[Any], tails: NDArray[Any], unfinished: Mask | None = None
    ) -> tuple[NDArray[Any], Ints]:
        """Lay each run behind its tail, so that `laid[at - k]` is the row k places earlier.

        `tails` is (slots, lags, ...) and takes the new ones, less an `unfinished` last row.
        """
        lags = np.arange(-tails.shape[1], 0)
        at = np.arange(len(values)) + len(lags) * (self.run + 1)
        laid = np.empty((at[-1] + 1, *values.shape[1:]), tails.dtype)
        laid[at] = values
        laid[at[self.firsts, None] + lags] = tails.take(self.slots, axis=0)
        ends = at[self.lasts] + 1 if unfinished is None else at[self.lasts] + ~unfinished
        tails[self.slots] = laid.take(ends[:, None] + lags, axis=0)
        return laid, at

    def sums(self, values: Floats, state: Floats) -> Floats:
        """The sum of each row's predecessors. `state` carries it from batch to batch."""
        before = np.cumsum(values, axis=0) - values
        before += (state[self.slots] - before[self.firsts])[self.run]
        state[self.slots] = before[self.lasts] + values[self.lasts]
        return before
