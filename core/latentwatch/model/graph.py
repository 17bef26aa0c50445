"""Run the ONNX graph: the stateless part of scoring."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats, Mask
from latentwatch.model.cuda import BoundSession
from latentwatch.model.imputation import Estimate, estimate
from latentwatch.model.manifest import Manifest
from latentwatch.model.runtime import Runtime

Columns = dict[str, NDArray[Any]]  # by name, each with a row for each record

_CPU_VALUES = 65_536  # a part this large stays in the cache
_THREADED_PARTS = 16
_CORES = os.cpu_count()


class Graph:
    """The graph's input is `values`. Any other has a default, and is given by name."""

    def __init__(self, runtime: Runtime, manifest: Manifest) -> None:
        self._session = runtime.cpu_session or runtime.session
        self.centre, self.scale = np.array(manifest.centre), np.array(manifest.scale)
        width = len(self.centre)
        self._part = max(1, _CPU_VALUES // width)
        self._refinements = 8 if manifest.format == 1 else 1  # which keeps its scores
        self.term_names = [x.name for x in self._session.get_outputs() if len(x.shape) == 1]
        self._precision = None
        if manifest.whitening:
            whitening = np.frombuffer(manifest.whitening, "<f4").reshape(width, -1).astype(float)
            self._precision = whitening @ whitening.T
        self._bound, self.gpu_from = None, 0  # rows
        if runtime.device == "cuda":
            self._bound = BoundSession(runtime.session, "cuda", self.centre)
            if runtime.cpu_session:
                self.gpu_from = self._bound.break_even_rows(self._session.run, self.term_names)
        sizes = self._bound.sizes if self._bound else (1, self._part)
        for rows in sizes:  # the first runs allocate
            self.run(self.term_names, np.tile(self.centre, (rows, 1)))

    def run(self, outputs: Sequence[str], inputs: Floats, others: Columns | None = None) -> Columns:
        feeds = {"values": np.ascontiguousarray(inputs), **(others or {})}
        run, step, threads = self._session.run, self._part, _CORES
        if self._bound and len(inputs) >= self.gpu_from:
            run, step, threads = self._bound.run, self._bound.sizes[-1], 1
        if len(inputs) <= step:
            return dict(zip(outputs, run(outputs, feeds), strict=True))
        starts = range(0, len(inputs), step)
        parts = [{name: x[at : at + step] for name, x in feeds.items()} for at in starts]
        if len(parts) < _THREADED_PARTS:
            results = [run(outputs, part) for part in parts]
        else:
            with ThreadPoolExecutor(threads) as pool:
                results = list(pool.map(partial(run, outputs), parts))
        return dict(zip(outputs, map(np.concatenate, zip(*results, strict=True)), strict=True))

    def estimate(self, inputs: Floats, reach: Floats | None = None) -> Estimate:
        """Fill the gaps, and move each input by at most its `reach` to where the others expect it.

        The variance is in scaled units.
        """
        reach = None if reach is None else reach / self.scale
        found = estimate((inputs - self.centre) / self.scale, reach, self._precision)
        values = np.where(found.variance > 0, self.centre + self.scale * found.values, inputs)
        return Estimate(values, found.variance)

    def expected(self, inputs: Floats) -> Floats:
        """The reconstruction, in the sensors' own units."""
        gaps = np.isnan(inputs)
        whole = self.refine(self.estimate(inputs).values, gaps) if gaps.any() else inputs
        return self.reconstruct(whole)

    def refine(self, inputs: Floats, gaps: Mask) -> Floats:
        """Let the network correct the linear estimates of missing readings."""
        for _ in range(self._refinements):
            inputs = np.where(gaps, self.reconstruct(inputs), inputs)
        return inputs

    def reconstruct(self, inputs: Floats) -> Floats:
        [scaled] = self.run(["reconstruction"], inputs).values()
        readings: Floats = self.centre + self.scale * scaled
        return readings
