"""Run the ONNX graph: the stateless part of scoring."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from latentwatch.batch import Floats, Mask
from latentwatch.model.cuda import BoundSession
from latentwatch.model.imputation import corrections, impute
from latentwatch.model.manifest import Manifest
from latentwatch.model.runtime import Runtime

REFINEMENTS = 8  # passes in which the network corrects a linear estimate of missing readings

_CPU_VALUES = 65_536  # a part this large stays in the cache
_THREADED_PARTS = 16
_CORES = os.cpu_count()


class Graph:
    def __init__(self, runtime: Runtime, manifest: Manifest) -> None:
        self._session = runtime.cpu_session or runtime.session
        self.centre, self.scale = np.array(manifest.centre), np.array(manifest.scale)
        width = len(self.centre)
        self._part = max(1, _CPU_VALUES // width)
        outputs = [output.name for output in self._session.get_outputs()]
        self.term_names = [name for name in outputs if name != "reconstruction"]
        self._precision = None
        if manifest.whitening:
            whitening = np.frombuffer(manifest.whitening, "<f4").reshape(width, -1).astype(float)
            self._precision = whitening @ whitening.T
        self._bound, self.gpu_from = None, 0  # rows
        if runtime.device == "cuda":
            self._bound = BoundSession(runtime.session, "cuda", self.centre)
            if runtime.cpu_session:
                self.gpu_from = self._bound.break_even_rows(self._run_unbound, self.term_names)
        sizes = self._bound.sizes if self._bound else (1, self._part)
        for rows in sizes:  # the first runs allocate
            self.terms(np.tile(self.centre, (rows, 1)))

    def terms(self, inputs: Floats, gaps: Mask | None = None) -> list[Floats]:
        """A column for each of `term_names`, of which the reconstruction error is the first."""
        if gaps is None:
            return self._run(self.term_names, inputs)
        # Linear imputation minimises Hotelling's distance; the network's minimises its own error.
        inputs = self._estimate(inputs)
        terms = self._run(self.term_names, inputs)
        rows = np.flatnonzero(gaps.any(axis=1))
        [errors] = self._run(self.term_names[:1], self._refine(inputs[rows], gaps[rows]))
        terms[0][rows] = np.minimum(terms[0][rows], errors)
        # Imputed values fit too well, so scale the terms up by the share that is missing.
        share = 1 - gaps.mean(axis=1)
        return [term / np.maximum(share, 0.5) for term in terms]

    def corrected(self, inputs: Floats, reach: Floats) -> Floats:
        """Move each input, by at most its `reach`, to where the others expect it."""
        if self._precision is None:
            return inputs
        centred = (inputs - self.centre) / self.scale
        changes: Floats = self.scale * corrections(centred, reach / self.scale, self._precision)
        return inputs + changes

    def expected(self, inputs: Floats) -> Floats:
        """The reconstruction, in the sensors' own units."""
        gaps = np.isnan(inputs)
        whole = self._refine(self._estimate(inputs), gaps) if gaps.any() else inputs
        return self.reconstruct(whole)

    def _estimate(self, inputs: Floats) -> Floats:
        estimates = impute((inputs - self.centre) / self.scale, self._precision)
        return np.where(np.isnan(inputs), self.centre + self.scale * estimates, inputs)

    def _refine(self, inputs: Floats, gaps: Mask) -> Floats:
        for _ in range(REFINEMENTS):
            inputs = np.where(gaps, self.reconstruct(inputs), inputs)
        return inputs

    def reconstruct(self, inputs: Floats) -> Floats:
        readings: Floats = self.centre + self.scale * self._run(["reconstruction"], inputs)[0]
        return readings

    def _run(self, outputs: Sequence[str], inputs: Floats) -> list[Floats]:
        run, step, threads = self._run_unbound, self._part, _CORES
        if self._bound and len(inputs) >= self.gpu_from:
            run, step, threads = self._bound.run, self._bound.sizes[-1], 1
        if len(inputs) <= step:
            return [result.astype(float) for result in run(outputs, inputs)]
        parts = [inputs[start : start + step] for start in range(0, len(inputs), step)]
        if len(parts) < _THREADED_PARTS:
            results = [run(outputs, part) for part in parts]
        else:
            with ThreadPoolExecutor(threads) as pool:
                results = list(pool.map(partial(run, outputs), parts))
        return [np.concatenate(columns, dtype=float) for columns in zip(*results, strict=True)]

    def _run_unbound(self, outputs: Sequence[str], inputs: Floats) -> list[Any]:
        results: list[Any] = self._session.run(outputs, {"values": np.ascontiguousarray(inputs)})
        return results
