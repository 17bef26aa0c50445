"""Run a session with I/O binding, on preallocated device buffers of a few fixed sizes.

A GPU allocates and plans anew for each shape, so batches are padded. Only the outputs that are
asked for are copied back.
"""

import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime

from latentwatch.batch import Floats

SIZES = (256, 2048, 16_384, 65_536)  # rows
MAX_VALUES = 2**23

Run = Callable[[Sequence[str], Floats], list[Any]]


class BoundSession:
    def __init__(self, session: onnxruntime.InferenceSession, device: str, centre: Floats) -> None:
        self._session, self._device, self._centre = session, device, centre
        self.sizes = [rows for rows in SIZES if rows * len(centre) <= MAX_VALUES] or [SIZES[0]]
        self._buffers = cache(self._allocate)
        self._lock = threading.Lock()

    def run(self, outputs: Sequence[str], inputs: Floats) -> list[Any]:
        size = next(rows for rows in self.sizes if rows >= len(inputs))
        with self._lock:
            staging, binding, buffers = self._buffers(size)
            staging[: len(inputs)] = inputs  # the padding keeps earlier rows, which are harmless
            buffers["values"].update_inplace(staging)
            self._session.run_with_iobinding(binding)
            return [buffers[name].numpy()[: len(inputs)].copy() for name in outputs]

    def break_even_rows(self, other: Run, outputs: Sequence[str]) -> int:
        """The smallest batch that this runs faster than `other`. It also warms up every size."""
        padded_from = 0
        break_even = None
        for size in self.sizes:
            batch = np.tile(self._centre, (size, 1))
            own, others = (_seconds(run, outputs, batch) for run in (self.run, other))
            even = max(padded_from, int(size * own / others))  # the other's time grows with rows
            break_even = even if break_even is None and even < size else break_even
            padded_from = size
        return padded_from + 1 if break_even is None else break_even

    def _allocate(self, size: int) -> tuple[Floats, Any, dict[str, Any]]:
        staging, binding = np.tile(self._centre, (size, 1)), self._session.io_binding()
        allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
        buffers = {"values": allocate(staging.shape, np.float64, self._device)}
        binding.bind_ortvalue_input("values", buffers["values"])
        for output in self._session.get_outputs():
            buffers[output.name] = allocate(
                staging.shape[: len(output.shape)], np.float32, self._device
            )
            binding.bind_ortvalue_output(output.name, buffers[output.name])
        return staging, binding, buffers


def _seconds(run: Run, outputs: Sequence[str], batch: Floats) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        run(outputs, batch)
        times.append(time.perf_counter() - start)
    return min(times)
