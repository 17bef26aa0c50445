"""Name the sensors at fault. Only flagged records pay for this."""

from collections.abc import Sequence

import msgspec
import numpy as np

from latentwatch.batch import Floats
from latentwatch.graph import Graph
from latentwatch.history import Ints, Mask
from latentwatch.manifest import Manifest
from latentwatch.scoring import Part

TOP_SENSORS = 5
USUAL_RANGE = 2.0  # spreads from the centre


class SensorShare(msgspec.Struct, gc=False):
    name: str
    share: float  # of the blame
    value: float
    expected: float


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
) -> list[list[SensorShare]]:
    inputs = np.where(broken, np.nan, inputs)
    expected = graph.expected(inputs)
    guilt = _guilt(inputs, expected, graph, manifest)
    context = np.array([name in manifest.context for name in manifest.sensors])
    if (doubted := context[guilt.argmax(axis=1)]).any():
        # The network sided with the other sensors. Context is given, so ask what it alone implies.
        expected[doubted] = graph.expected(np.where(context, inputs[doubted], np.nan))
        guilt = _guilt(inputs, expected, graph, manifest)
    guilt += jumps**2
    guilt[:, context] = 0
    guilt[broken.any(axis=1)] = broken[broken.any(axis=1)]
    shares = guilt / np.maximum(guilt.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    drift = manifest.conditioning.drift
    gain = [drift.weight if drift and name in drift.sensors else 1 for name in manifest.sensors]
    in_own_units = values - (inputs - expected) / gain  # with the baselines put back
    expected = np.where(np.isnan(inputs), expected, in_own_units)

    top = np.argsort(-shares, axis=1)[:, :TOP_SENSORS]
    names = np.array(manifest.sensors, object)[top].ravel().tolist()
    columns = [np.take_along_axis(x, top, 1) for x in (shares, values, expected)]
    flat = list(map(SensorShare, names, *(column.ravel().tolist() for column in columns)))
    counts = np.maximum(np.count_nonzero(columns[0], axis=1), 1).tolist()
    return [
        flat[start : start + n]
        for start, n in zip(range(0, len(flat), top.shape[1]), counts, strict=True)
    ]


def _guilt(inputs: Floats, expected: Floats, graph: Graph, manifest: Manifest) -> Floats:
    """A residual counts by how unusual it is for its sensor, and more if the reading is too.

    One wild reading drags the reconstruction of its neighbours along; this keeps it in front.
    """
    residual = (inputs - expected) / (graph.scale * manifest.residual_scale)
    distance = (inputs - graph.centre) / (graph.scale * USUAL_RANGE)
    guilt: Floats = np.nan_to_num(residual**2 * (1 + distance**2))
    return guilt
