"""The histogram of scores on logarithmic axes, which both reports show."""

from collections.abc import Mapping

import numpy as np

from latentwatch.batch import Floats
from latentwatch_training.report.page import BLUE, GREEN, INK, ORANGE, Figure, figure, line

BINS = 80


def score_range(scores: Floats, threshold: float) -> tuple[float, float]:
    """The axis range for scores. It includes the threshold and ignores extreme scores."""
    low = max(float(np.quantile(scores, 0.001)), 1e-12)
    middle = threshold or low
    return min(low, middle / 2), max(min(float(scores.max()), middle * 1e6), middle * 2)


def score_histogram(groups: Mapping[str, Floats], threshold: float) -> Figure:
    low, high = score_range(np.concatenate(list(groups.values())), threshold)
    edges = np.geomspace(low, high, BINS + 1)
    traces = []
    for (name, scores), colour in zip(groups.items(), (BLUE, ORANGE, GREEN), strict=False):
        counts = np.histogram(scores.clip(low, high), edges)[0]
        traces.append(steps(name, edges, np.maximum(counts, 0.5), colour))
    top = max(trace["y"].max() for trace in traces)
    traces.append(threshold_line(threshold, x=[threshold] * 2, y=[0.5, top * 2]))
    rows = {"title": "Rows", "type": "log", "range": [-0.2, np.log10(top * 2)], "dtick": 1}
    return figure(traces, {"title": "Score", "type": "log", "dtick": 1}, rows)


def steps(name: str, edges: Floats, heights: Floats, colour: str) -> Figure:
    trace = line(name, edges, np.append(heights, heights[-1]), shape="hv", color=colour, width=1.5)
    return trace | {"fill": "tozeroy", "fillcolor": colour + "33"}


def threshold_line(threshold: float, x: object, y: object) -> Figure:
    return line(f"threshold {threshold:.3g}", x, y, color=INK, dash="dash", width=1.5)
