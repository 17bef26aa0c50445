"""Run the ONNX graph: all that can be said of a record without its asset's history."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from latentwatch.batch import Floats
from latentwatch.gaps import fill_gaps
from latentwatch.history import Mask
from latentwatch.manifest import Manifest
from latentwatch.runtime import Runtime

REFINEMENTS = 8  # passes in which the network corrects a linear estimate of missing readings

_CPU_VALUES = 32_768  # a part this large stays in the cache
_CUDA_VALUES = 2**23
_THREADED_PARTS = 32


class Graph:
    def __init__(self, runtime: Runtime, manifest: Manifest) -> None:
        self._session, self._on_cuda = runtime.session, runtime.device == "cuda"
        self.centre, self.scale = np.array(manifest.centre), np.array(manifest.scale)
        width = len(self.centre)
        self._part = max(1, (_CUDA_VALUES if self._on_cuda else _CPU_VALUES) // width)
        outputs = [output.name for output in self._session.get_outputs()]
        self.term_names = [name for name in outputs if name != "reconstruction"]
        self._precision = None
        if manifest.whitening:
            whitening = np.frombuffer(manifest.whitening, "<f4").reshape(width, -1).astype(float)
            self._precision = whitening @ whitening.T
        for rows in (1, 1024):  # warm-up: the first runs allocate, and on CUDA load kernels
            self.terms(np.tile(self.centre, (rows, 1)))

    def terms(self, inputs: Floats, gaps: Mask | None = None) -> list[Floats]:
        """A column for each of `term_names`, of which the reconstruction error is the first."""
        if gaps is None:
            return self._run(self.term_names, inputs)
        # Hotelling's distance is least at the linear estimate, and the error at the network's.
        inputs = self._estimate(inputs)
        terms = self._run(self.term_names, inputs)
        rows = np.flatnonzero(gaps.any(axis=1))
        [errors] = self._run(self.term_names[:1], self._refine(inputs[rows], gaps[rows]))
        terms[0][rows] = np.minimum(terms[0][rows], errors)
        # An estimate fits too well, so the sensors that are there stand in for those that are not.
        share = 1 - gaps.mean(axis=1)
        return [term / np.maximum(share, 0.5) for term in terms]

    def expected(self, inputs: Floats) -> Floats:
        """The reconstruction, in the sensors' own units."""
        gaps = np.isnan(inputs)
        return self.reconstruct(
            self._refine(self._estimate(inputs), gaps) if gaps.any() else inputs
        )

    def _estimate(self, inputs: Floats) -> Floats:
        estimates = fill_gaps((inputs - self.centre) / self.scale, self._precision)
        return np.where(np.isnan(inputs), self.centre + self.scale * estimates, inputs)

    def _refine(self, inputs: Floats, gaps: Mask) -> Floats:
        for _ in range(REFINEMENTS):
            inputs = np.where(gaps, self.reconstruct(inputs), inputs)
        return inputs

    def reconstruct(self, inputs: Floats) -> Floats:
        readings: Floats = self.centre + self.scale * self._run(["reconstruction"], inputs)[0]
        return readings

    def _run(self, outputs: list[str], inputs: Floats) -> list[Floats]:
        def run(part: Floats) -> list[Floats]:
            results = self._session.run(outputs, {"values": np.ascontiguousarray(part)})
            return [result.astype(float) for result in results]

        if len(inputs) <= self._part:
            return run(inputs)
        parts = [inputs[start : start + self._part] for start in range(0, len(inputs), self._part)]
        if len(parts) < _THREADED_PARTS or self._on_cuda:
            results = list(map(run, parts))
        else:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                results = list(threads.map(run, parts))
        return [np.concatenate(columns) for columns in zip(*results, strict=True)]
