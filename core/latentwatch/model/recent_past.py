"""The graph's inputs that describe an asset's recent past: moving averages, median, roughness."""

from typing import NamedTuple

import numpy as np

from latentwatch.batch import Mask, Singles
from latentwatch.model.graph import Columns
from latentwatch.model.manifest import Dynamics
from latentwatch.model.timeline import Timeline
from latentwatch.runs import Runs, median_of_three
from latentwatch.state import StateArray

FAST, SLOW, ROUGHNESS, UNCERTAINTY = 2, 8, 12, 4  # time constants, in rows
STILL = 1.1  # roughness is -1 for a sensor that stands still; this keeps its logarithm finite
MAX_STEP = 30  # usual steps, so that the edge of a gross fault is soon forgotten
MAX_STRETCH = 1.75  # periods; when two rows are further apart on average, the averages restart


class Past(NamedTuple):
    inputs: Columns  # for the graph
    is_steady: Mask  # the row follows enough others at the model's rate for those to mean anything


class RecentPast:
    def __init__(self, dynamics: Dynamics, prefix: str = "") -> None:
        self._spike, step, self._low, self._high = np.array(
            [dynamics.spike, dynamics.step, dynamics.low, dynamics.high], np.float32
        )
        self._moves = (step > 0).astype(np.float32)
        self._per_step = self._moves / np.where(step > 0, step, 1)
        names = "median", "despiked", "fast", "slow", "roughness", "uncertainty"
        self.state = [
            StateArray(f"{prefix}steady rows", (), int),
            StateArray(f"{prefix}last two", (2, len(step)), np.float32),
            *(StateArray(prefix + name, (len(step),), np.float32) for name in names),
        ]

    def advance(self, scaled: Singles, uncertainty: Singles | None, timeline: Timeline) -> Past:
        """`uncertainty` is the variance that is allowed for in each reading; None if all exact."""
        runs = timeline.runs
        age, last_two, last_median, last_despiked, fast, slow, roughness, last_uncertainty = map(
            timeline.history.__getitem__, self.state
        )
        restarts = (timeline.ages == 0) | (timeline.stretch > MAX_STRETCH) | timeline.is_cold
        ages = runs.advance_count(restarts, age)
        ages[restarts] = 0

        # A lone spike must stay out of the averages, or it would flag the rows after it.
        median = recent_median(scaled, ages < 2, runs, last_two)
        despiked = np.where(np.abs(scaled - median) > self._spike, median, scaled)
        steps = np.abs(despiked - runs.advance_last(despiked, last_despiked))
        steps *= self._per_step
        np.minimum(steps, MAX_STEP, out=steps)
        steps -= self._moves
        steps[ages == 0] = 0

        inputs: Columns = {}
        if uncertainty is not None or last_uncertainty[runs.slots].any():
            now = np.zeros_like(scaled) if uncertainty is None else uncertainty
            weights = np.where(ages == 0, 1, 1 / UNCERTAINTY)
            before, _ = runs.advance_average(now, weights, last_uncertainty)
            inputs["past_uncertainty"] = before
            steps /= 1 + (now + UNCERTAINTY * before) * self._per_step**2
        weights = np.where(ages == 0, 1, 1 / ROUGHNESS)
        _, inputs["roughness"] = runs.advance_average(steps, weights, roughness)
        np.minimum(np.maximum(despiked, self._low, out=despiked), self._high, out=despiked)
        for name, rows, averages in (("fast", FAST, fast), ("slow", SLOW, slow)):
            weights = 1 / np.minimum(ages + 1, rows)
            inputs[name], _ = runs.advance_average(despiked, weights, averages)

        earlier = runs.advance_last(median, last_median)
        earlier[ages < 3] = scaled[ages < 3]
        inputs["median"] = earlier
        return Past(inputs, (ages >= SLOW) & (timeline.stretch == 1))


def recent_median(values: Singles, is_new: Mask, runs: Runs, last_two: Singles) -> Singles:
    """The median of each row and the two before it; or the row itself where it `is_new`."""
    series, at = runs.advance_window(values, last_two)
    median = median_of_three(values, series.take(at - 1, axis=0), series.take(at - 2, axis=0))
    median[is_new] = values[is_new]
    return median


def log_roughness(roughness: Singles) -> Singles:
    """0 for the usual steps. It falls to -2.4 as a sensor sticks."""
    logs: Singles = np.log1p(roughness / np.float32(STILL))
    return logs
