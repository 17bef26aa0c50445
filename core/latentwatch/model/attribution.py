"""The attribute stage: name the sensors to blame for a score, with their expected values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from latentwatch.batch import Floats, Ints
from latentwatch.model.alignment import ValidRange
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import Manifest

TOP_SENSORS = 5
CORRECTIONS = 2
USUAL_RANGE = 2.0  # spreads from the centre


class SensorShare(msgspec.Struct, gc=False):
    name: str
    share: float  # of the blame
    value: float
    expected: float


@dataclass(frozen=True)
class Attribution:
    sensors: Sequence[str]
    rows: Ints  # of the batch
    places: Ints  # of the sensors. These four are (rows, top sensors), largest share first.
    shares: Floats
    values: Floats
    expected: Floats

    @property
    def leaders(self) -> dict[int, str]:
        """The sensor with the largest share, by row."""
        names = np.array(self.sensors, object)[self.places[:, 0]]
        return dict(zip(self.rows.tolist(), names.tolist(), strict=True))

    @cached_property
    def top_sensors(self) -> list[list[SensorShare]]:
        if not len(self.rows):
            return []
        names = np.array(self.sensors, object)[self.places]
        columns = (names, self.shares, self.values, self.expected)
        flat = list(map(SensorShare, *(column.ravel().tolist() for column in columns)))
        starts = range(0, len(flat), self.places.shape[1])
        counts = np.maximum(np.count_nonzero(self.shares, axis=1), 1).tolist()
        return [flat[start : start + count] for start, count in zip(starts, counts, strict=True)]

    @cached_property
    def by_row(self) -> dict[int, list[SensorShare]]:
        return dict(zip(self.rows.tolist(), self.top_sensors, strict=True))


class Attributor:
    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        self.sensors = sensors = manifest.sensors
        self._graph, self._range = graph, ValidRange(manifest)
        self._residual_scale, drift = manifest.residual_scale, manifest.conditioning.drift
        self._is_context = np.array([name in manifest.context for name in sensors])
        self._gain = [drift.weight if drift and name in drift.sensors else 1 for name in sensors]

    def attribute(self, rows: Ints, values: Floats, inputs: Floats, earlier: Floats) -> Attribution:
        """`values` are the rows' readings, and `inputs` the same after preprocessing.

        `earlier` is the blame that follows from their assets' earlier rows.
        """
        if not len(rows):
            return Attribution(self.sensors, rows, rows[:, None], values, values, values)
        broken, context = self._range.broken(values), self._is_context
        inputs = np.where(broken, np.nan, inputs)
        expected = self._expected(inputs)
        blame = self._contributions(inputs, expected, self._residual_scale)
        if (blames_context := context[blame.argmax(axis=1)]).any():
            # Context is never at fault, so reconstruct these rows from the context alone.
            expected[blames_context] = self._graph.expected(
                np.where(context, inputs[blames_context], np.nan)
            )
            blame = self._contributions(inputs, expected, self._residual_scale)
        blame += earlier
        blame[:, context] = 0
        blame[broken.any(axis=1)] = broken[broken.any(axis=1)]
        shares = blame / np.maximum(blame.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        with_baselines = values - (inputs - expected) / self._gain
        expected = np.where(np.isnan(inputs), expected, with_baselines)

        top = np.argsort(-shares, axis=1)[:, :TOP_SENSORS]
        columns = (np.take_along_axis(x, top, 1) for x in (shares, values, expected))
        return Attribution(self.sensors, rows, top, *columns)

    def _expected(self, inputs: Floats) -> Floats:
        """Reconstruct with the worst reading replaced, since an outlier skews all the others."""
        expected = self._graph.expected(inputs)
        worst = np.arange(len(inputs)), self._contributions(inputs, expected, 1.0).argmax(axis=1)
        corrected = np.where(np.isnan(inputs), expected, inputs)
        for _ in range(CORRECTIONS):
            corrected[worst] = expected[worst]
            expected = self._graph.reconstruct(corrected)
        return expected

    def _contributions(self, inputs: Floats, expected: Floats, usual: ArrayLike) -> Floats:
        """Squared residuals in units of the `usual` one, weighted up for extreme readings."""
        residual = (inputs - expected) / np.multiply(self._graph.scale, usual)
        distance = (inputs - self._graph.centre) / (self._graph.scale * USUAL_RANGE)
        squares: Floats = np.fmax(residual * residual * (1 + distance * distance), 0)  # NaN: 0
        return squares
