"""Run a session with I/O binding, on preallocated device buffers of a few fixed sizes.

A GPU allocates and plans anew for each shape, so batches are padded. Only the outputs that are
asked for are copied back.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from latentwatch.batch import Floats

SIZES = (256, 2048, 16_384, 65_536)  # rows
MAX_VALUES = 2**23

Feeds = Mapping[str, NDArray[Any]]
Run = Callable[[Sequence[str], Feeds], list[Any]]


@dataclass
class _Buffers:
    binding: Any
    staging: dict[str, NDArray[Any]]  # the inputs, on the host
    on_device: dict[str, Any]  # the inputs and outputs
    given: set[str]  # the inputs that may not be zeros there


class BoundSession:
    def __init__(self, session: onnxruntime.InferenceSession, device: str, centre: Floats) -> None:
        self._session, self._device, self._centre = session, device, centre
        self.sizes = [rows for rows in SIZES if rows * len(centre) <= MAX_VALUES] or [SIZES[0]]
        self._buffers = cache(self._allocate)
        self._lock = threading.Lock()

    def run(self, outputs: Sequence[str], feeds: Feeds) -> list[Any]:
        """Like a session's `run`. The inputs that are left out are zeros, their default."""
        rows = len(feeds["values"])
        size = next(size for size in self.sizes if size >= rows)
        with self._lock:
            own = self._buffers(size)
            for name in own.given | feeds.keys():
                own.staging[name][:rows] = feeds.get(name, 0)  # earlier rows are harmless padding
                if name not in feeds:
                    own.staging[name][rows:] = 0
                own.on_device[name].update_inplace(own.staging[name])
            own.given = set(feeds)
            self._session.run_with_iobinding(own.binding)
            return [own.on_device[name].numpy()[:rows].copy() for name in outputs]

    def break_even_rows(self, other: Run, outputs: Sequence[str]) -> int:
        """The smallest batch that this runs faster than `other`. It also warms up every size."""
        padded_from = 0
        break_even = None
        for size in self.sizes:
            batch = {"values": np.tile(self._centre, (size, 1))}
            own, others = (_seconds(run, outputs, batch) for run in (self.run, other))
            even = max(padded_from, int(size * own / others))  # the other's time grows with rows
            break_even = even if break_even is None and even < size else break_even
            padded_from = size
        return padded_from + 1 if break_even is None else break_even

    def _allocate(self, size: int) -> _Buffers:
        staging: dict[str, NDArray[Any]] = {"values": np.tile(self._centre, (size, 1))}
        for optional in self._session.get_overridable_initializers():
            staging[optional.name] = np.zeros((size, len(self._centre)), np.float32)
        own = _Buffers(self._session.io_binding(), staging, {}, set(staging))
        allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
        for name, array in staging.items():
            own.on_device[name] = allocate(array.shape, array.dtype.type, self._device)
            own.binding.bind_ortvalue_input(name, own.on_device[name])
        for output in self._session.get_outputs():
            shape = size, *output.shape[1:]
            own.on_device[output.name] = allocate(shape, np.float32, self._device)
            own.binding.bind_ortvalue_output(output.name, own.on_device[output.name])
        return own


def _seconds(run: Run, outputs: Sequence[str], batch: Feeds) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        run(outputs, batch)
        times.append(time.perf_counter() - start)
    return min(times)
