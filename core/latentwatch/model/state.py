"""Per-asset state: a few small arrays with one row, a *slot*, for each asset."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from latentwatch.batch import Ints


class StateArray(NamedTuple):
    """An array that a stage declares. A new asset's row is zeros, which must mean "unknown"."""

    name: str  # stored in checkpoints
    shape: tuple[int, ...] = ()  # of one asset's row
    dtype: DTypeLike = float


class _SavedArray(msgspec.Struct, array_like=True):
    kind: str
    shape: tuple[int, ...]
    content: bytes


class _Saved(msgspec.Struct):
    assets: list[str]
    arrays: dict[str, _SavedArray]


class History:
    """What scoring remembers of each asset. Use one to score a stream in pieces.

    Example:
        history = History()
        for piece in pieces:
            scores = model.score(piece, history=history)
    """

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._capacity = 0

    @classmethod
    def of(cls, assets: Sequence[str]) -> "History":
        """A history with a slot for each asset, in order of first appearance and with no limit."""
        history = cls()
        history._add_assets(dict.fromkeys(assets))
        return history

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, asset: str) -> bool:
        return asset in self._slots

    def __getitem__(self, array: StateArray) -> NDArray[Any]:
        """The array itself, to read and write. It is valid until assets are added or removed."""
        if array.name not in self._arrays:
            self._arrays[array.name] = np.zeros((self._capacity, *array.shape), array.dtype)
        return self._arrays[array.name]

    @property
    def assets(self) -> list[str]:
        """In the order of their slots."""
        return list(self._slots)

    def slot(self, asset: str) -> int:
        return self._slots.get(asset, -1)

    def assign_slots(self, assets: Sequence[str], limit: int) -> Ints:
        """Each asset's slot. A new asset is given one, or -1 once `limit` assets are known."""
        if assets and assets[0] is assets[-1] and assets.count(assets[0]) == len(assets) > 1:
            return self.assign_slots(assets[:1], limit).repeat(len(assets))
        try:
            return np.fromiter(map(self._slots.__getitem__, assets), np.intp, len(assets))
        except KeyError:
            new = [asset for asset in dict.fromkeys(assets) if asset not in self._slots]
            self._add_assets(new[: max(0, limit - len(self))])
            return np.array([self._slots.get(asset, -1) for asset in assets], np.intp)

    def reset(self, assets: Iterable[str]) -> None:
        """Set these assets' state back to that of new ones."""
        slots = [self._slots[asset] for asset in assets if asset in self._slots]
        for array in self._arrays.values():
            array[slots] = 0

    def keep_arrays(self, arrays: Iterable[StateArray]) -> None:
        names = {array.name for array in arrays}
        self._arrays = {name: array for name, array in self._arrays.items() if name in names}

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        kept = np.array(list(map(wanted, self._slots)), bool)
        self._arrays = {name: array[: len(kept)][kept] for name, array in self._arrays.items()}
        self._slots = {asset: slot for slot, asset in enumerate(compress(self._slots, kept))}
        self._capacity = len(self._slots)

    def to_bytes(self, assets: Iterable[str]) -> bytes:
        """The state of those of these assets that are known."""
        known = list(filter(self._slots.__contains__, assets))
        slots = self.assign_slots(known, 0)
        arrays = {
            name: _SavedArray(array.dtype.str, array.shape[1:], array.take(slots, 0).tobytes())
            for name, array in self._arrays.items()
        }
        return msgspec.msgpack.encode(_Saved(known, arrays))

    def load(self, content: bytes) -> list[str]:
        """Add the assets that `to_bytes` saved, replacing any that are known. Returns them."""
        saved = msgspec.msgpack.decode(content, type=_Saved)
        self.reset(saved.assets)
        slots = self.assign_slots(saved.assets, len(self) + len(saved.assets))
        for name, array in saved.arrays.items():
            rows = np.frombuffer(array.content, array.kind).reshape(len(slots), *array.shape)
            self[StateArray(name, array.shape, array.kind)][slots] = rows
        return saved.assets

    def _add_assets(self, assets: Iterable[str]) -> None:
        for asset in assets:
            self._slots[asset] = len(self._slots)
        if len(self) > self._capacity:
            self._capacity = max(len(self), self._capacity * 3 // 2)
            for name, old in self._arrays.items():
                self._arrays[name] = np.zeros((self._capacity, *old.shape[1:]), old.dtype)
                self._arrays[name][: len(old)] = old


def number_assets(assets: Sequence[str]) -> Ints:
    """A number for each row's asset, in order of first appearance."""
    return History().assign_slots(assets, len(assets))
