"""The terms that show a fault which is weak but lasts: moving averages of the graph's outputs."""

import numpy as np

from latentwatch.batch import Mask, Singles
from latentwatch.model.graph import Columns
from latentwatch.model.recent_past import recent_median
from latentwatch.model.timeline import Timeline
from latentwatch.state import StateArray

SHIFT, BREADTH = 6, 14  # time constants, in rows
MAX_EXCESS = 3  # times the usual breadth, so that a gross fault is soon forgotten
MAX_SPARSE = 10  # the same for a deviation in a slow feed, whose rows take long to come
BREADTHS = ("trend_breadth", "forecast_breadth")


class Lasting:
    """Each average takes the median of three rows, so that a lone spike leaves no trace."""

    def __init__(self, sensors: int, usual_breadth: tuple[float, ...], prefix: str = "") -> None:
        self._usual = np.array(usual_breadth, np.float32)
        self.state = [
            StateArray(f"{prefix}last deviations", (2, sensors), np.float32),
            StateArray(f"{prefix}shift", (sensors,), np.float32),
            StateArray(f"{prefix}last breadths", (2, len(BREADTHS)), np.float32),
            StateArray(f"{prefix}breadth", (len(BREADTHS),), np.float32),
        ]

    def advance(
        self, outputs: Columns, is_steady: Mask, timeline: Timeline
    ) -> tuple[Singles, Columns]:
        """Each sensor's lasting deviation, and the lasting breadths."""
        runs, is_new = timeline.runs, timeline.ages < 2
        last_deviations, shift, last_breadths, breadth = map(
            timeline.history.__getitem__, self.state
        )
        deviations = recent_median(outputs["relation"], is_new, runs, last_deviations)
        deviations[is_new] = 0
        deviations[~is_steady] = deviations[~is_steady].clip(-MAX_SPARSE, MAX_SPARSE)
        _, shifts = runs.advance_average(deviations, np.where(is_new, 1, 1 / SHIFT), shift)

        excess = np.stack([outputs[name] for name in BREADTHS], axis=1) - self._usual
        excess = np.minimum(excess, MAX_EXCESS * self._usual) * is_steady[:, None]
        excess = recent_median(excess, is_new, runs, last_breadths)
        _, lasting = runs.advance_average(excess, np.where(is_new, 1, 1 / BREADTH), breadth)
        return shifts, dict(zip(BREADTHS, (lasting + self._usual).T, strict=True))


def worst_shift(shifts: Singles, limits: Singles) -> Singles:
    ratios = np.abs(shifts)
    ratios /= limits
    worst: Singles = np.square(ratios.max(axis=1))
    return worst
