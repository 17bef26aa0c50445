"""Per-asset state: a few small arrays with one row, a *slot*, for each asset.

An asset with a second line of records has a second slot, which goes wherever its first does.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from latentwatch.batch import Ints, Scalar

_Key = str | tuple[str]  # an asset, or its second line
_ZERO = msgspec.Raw(msgspec.msgpack.encode(0))


class StateArray(NamedTuple):
    """An array that a stage declares. A new asset's row is zeros, which must mean "unknown"."""

    name: str  # stored in checkpoints
    shape: tuple[int, ...] = ()  # of one asset's row
    dtype: DTypeLike = float  # `object` holds a msgspec struct, which `load` leaves as `Raw`


def state_key(meaning: object) -> str:
    """A prefix for the names of arrays, so that only models with the same `meaning` share them."""
    return hashlib.sha256(repr(meaning).encode()).hexdigest()[:12]


def storable(cell: Scalar) -> Scalar:
    """A cell as state can hold it: a whole number that is too long for MessagePack becomes text."""
    return str(cell) if isinstance(cell, int) and abs(cell) >= 2**63 else cell


class _SavedArray(msgspec.Struct, array_like=True):
    kind: str
    shape: tuple[int, ...]
    content: bytes

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "_SavedArray":
        content = msgspec.msgpack.encode(rows.tolist()) if rows.dtype == object else rows.tobytes()
        return cls(rows.dtype.str, rows.shape[1:], content)

    def rows(self, count: int) -> NDArray[Any]:
        if np.dtype(self.kind) == object:
            cells = msgspec.msgpack.decode(self.content, type=list[msgspec.Raw])
            return np.fromiter((0 if x == _ZERO else x.copy() for x in cells), object, count)
        return np.frombuffer(self.content, self.kind).reshape(count, *self.shape)


class _Saved(msgspec.Struct):
    assets: list[_Key]
    arrays: dict[str, _SavedArray]


class History:
    """What scoring remembers of each asset. Use one to score a stream in pieces.

    Example:
        history = History()
        for piece in pieces:
            scores = model.score(piece, history=history)
    """

    def __init__(self) -> None:
        self._slots: dict[_Key, int] = {}
        self._second_lines = 0
        self._arrays: dict[str, NDArray[Any]] = {}
        self._capacity = 0

    @classmethod
    def of(cls, assets: Sequence[str]) -> "History":
        """A history with a slot for each asset, in order of first appearance and with no limit."""
        history = cls()
        history._add_assets(dict.fromkeys(assets))
        return history

    def __len__(self) -> int:
        return len(self._slots) - self._second_lines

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
        return [key for key in self._slots if isinstance(key, str)]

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

    def second_slots(self, assets: Sequence[str]) -> Ints:
        """The slots of the second lines of known assets."""
        keys = [(asset,) for asset in assets]
        self._add_assets([key for key in dict.fromkeys(keys) if key not in self._slots])
        return np.array([self._slots[key] for key in keys], np.intp)

    def reset(self, assets: Iterable[str]) -> None:
        """Set these assets' state back to that of new ones."""
        slots = [self._slots[key] for key in self._known_keys(assets)]
        for array in self._arrays.values():
            array[slots] = 0

    def keep_arrays(self, arrays: Iterable[StateArray]) -> None:
        names = {array.name for array in arrays}
        self._arrays = {name: array for name, array in self._arrays.items() if name in names}

    def keep_assets(self, wanted: Callable[[str], bool]) -> None:
        kept = np.array([wanted(x if isinstance(x, str) else x[0]) for x in self._slots], bool)
        self._arrays = {name: array[: len(kept)][kept] for name, array in self._arrays.items()}
        self._slots = {asset: slot for slot, asset in enumerate(compress(self._slots, kept))}
        self._capacity = len(self._slots)
        self._second_lines = self._capacity - len(self.assets)

    def to_bytes(self, assets: Iterable[str]) -> bytes:
        """The state of those of these assets that are known."""
        keys = self._known_keys(assets)
        slots = np.fromiter(map(self._slots.__getitem__, keys), np.intp, len(keys))
        arrays = {x: _SavedArray.of(self._arrays[x].take(slots, 0)) for x in sorted(self._arrays)}
        return msgspec.msgpack.encode(_Saved(keys, arrays))

    def load(self, content: bytes) -> list[str]:
        """Add the assets that `to_bytes` saved, replacing any that are known. Returns them."""
        saved = msgspec.msgpack.decode(content, type=_Saved)
        self.reset(assets := [key for key in saved.assets if isinstance(key, str)])
        self._add_assets([key for key in saved.assets if key not in self._slots])
        slots = [self._slots[key] for key in saved.assets]
        for name, array in saved.arrays.items():
            self[StateArray(name, array.shape, array.kind)][slots] = array.rows(len(slots))
        return assets

    def adopt(self, other: "History", arrays: Sequence[StateArray]) -> None:
        """Copy some arrays of another history."""
        self._add_assets([key for key in other._slots if key not in self._slots])
        slots = [self._slots[key] for key in other._slots]
        for array in arrays:
            self[array][slots] = _SavedArray.of(other[array][: len(slots)]).rows(len(slots))

    def _known_keys(self, assets: Iterable[str]) -> list[_Key]:
        known = list(filter(self._slots.__contains__, assets))
        seconds = ((asset,) for asset in known) if self._second_lines else ()
        return [*known, *filter(self._slots.__contains__, seconds)]

    def _add_assets(self, keys: Iterable[_Key]) -> None:
        for key in keys:
            self._slots[key] = len(self._slots)
            self._second_lines += not isinstance(key, str)
        if len(self._slots) > self._capacity:
            self._capacity = max(len(self._slots), self._capacity * 3 // 2)
            for name, old in self._arrays.items():
                self._arrays[name] = np.zeros((self._capacity, *old.shape[1:]), old.dtype)
                self._arrays[name][: len(old)] = old


def number_assets(assets: Sequence[str]) -> Ints:
    """A number for each row's asset, in order of first appearance."""
    return History().assign_slots(assets, len(assets))
