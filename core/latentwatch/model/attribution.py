"""Name the sensors at fault. Only flagged records pay for this."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from latentwatch.batch import Floats
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import Manifest
from latentwatch.model.scoring import Part
from latentwatch.model.state import Ints, Mask

TOP_SENSORS = 5
CORRECTIONS = 2
USUAL_RANGE = 2.0  # spreads from the centre


class SensorShare(msgspec.Struct, gc=False):
    name: str
    share: float  # of the blame
    value: float
    expected: float


@dataclass(frozen=True, slots=True)
class Attribution:
    """All are (rows, top sensors), largest share first."""

    places: Ints
    shares: Floats
    values: Floats
    expected: Floats

    def named(self, sensors: Sequence[str]) -> list[list[SensorShare]]:
        names = np.array(sensors, object)[self.places]
        columns = (names, self.shares, self.values, self.expected)
        flat = list(map(SensorShare, *(column.ravel().tolist() for column in columns)))
        starts = range(0, len(flat), self.places.shape[1])
        counts = np.maximum(np.count_nonzero(self.shares, axis=1), 1).tolist()
        return [flat[start : start + count] for start, count in zip(starts, counts, strict=True)]


def gather(parts: Sequence[Part], rows: Ints, values: Floats) -> tuple[Floats, Floats]:
    """The inputs and the jumps of some rows. A row that no part holds keeps its readings."""
    inputs, jumps = values[rows], np.zeros((len(rows), values.shape[1]))
    for part in parts:
        place = np.full(len(values), -1)
        place[part.rows] = np.arange(len(part.inputs))
        held = place[rows] >= 0
        inputs[held] = part.inputs[place[rows[held]]]
        if part.jumps is not None:
            jumps[held] = part.jumps[place[rows[held]]]
    return inputs, jumps


def blame(
    values: Floats, inputs: Floats, jumps: Floats, broken: Mask, graph: Graph, manifest: Manifest
) -> Attribution:
    inputs = np.where(broken, np.nan, inputs)
    expected = _expected(inputs, graph)
    guilt = _guilt(inputs, expected, graph, manifest.residual_scale)
    context = np.array([name in manifest.context for name in manifest.sensors])
    if (doubted := context[guilt.argmax(axis=1)]).any():
        # The network sided with the other sensors. Context is given, so ask what it alone implies.
        expected[doubted] = graph.expected(np.where(context, inputs[doubted], np.nan))
        guilt = _guilt(inputs, expected, graph, manifest.residual_scale)
    guilt += jumps**2
    guilt[:, context] = 0
    guilt[broken.any(axis=1)] = broken[broken.any(axis=1)]
    shares = guilt / np.maximum(guilt.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    drift = manifest.conditioning.drift
    gain = [drift.weight if drift and name in drift.sensors else 1 for name in manifest.sensors]
    in_own_units = values - (inputs - expected) / gain  # with the baselines put back
    expected = np.where(np.isnan(inputs), expected, in_own_units)

    top = np.argsort(-shares, axis=1)[:, :TOP_SENSORS]
    return Attribution(top, *(np.take_along_axis(x, top, 1) for x in (shares, values, expected)))


def _expected(inputs: Floats, graph: Graph) -> Floats:
    """One wild reading drags the whole reconstruction along, so the worst is set right first."""
    expected = graph.expected(inputs)
    suspects = np.arange(len(inputs)), _guilt(inputs, expected, graph, 1.0).argmax(axis=1)
    mended = np.where(np.isnan(inputs), expected, inputs)
    for _ in range(CORRECTIONS):
        mended[suspects] = expected[suspects]
        expected = graph.reconstruct(mended)
    return expected


def _guilt(inputs: Floats, expected: Floats, graph: Graph, usual: ArrayLike) -> Floats:
    """A residual counts by how unusual it is for its sensor, and more if the reading is too."""
    residual = (inputs - expected) / np.multiply(graph.scale, usual)
    distance = (inputs - graph.centre) / (graph.scale * USUAL_RANGE)
    guilt: Floats = np.fmax(residual * residual * (1 + distance * distance), 0)  # a gap: 0
    return guilt
