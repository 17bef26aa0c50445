"""The `auto` score of a model file of format 1: the Euclidean norm of its weighted terms."""

import numpy as np

from latentwatch.batch import Floats, Ints, Singles
from latentwatch.feeds.aligned import Held
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import Blend, Manifest
from latentwatch.model.reconstruction_score import ERROR, ReconstructionScore
from latentwatch.model.scores import BROKEN_SCORE, ScoredGroup
from latentwatch.model.timeline import Group, Timeline
from latentwatch.runs import median_of_three
from latentwatch.state import StateArray

JUMP_LAGS = 3  # the forecast is their median, which ignores one spike
RECENT_SCORES = 15  # their median shows a fault that is weak but lasts
MAX_PERSISTENCE = 5.0  # times a record's own score, so that a normal record after a fault passes


class BlendedScore:
    def __init__(self, graph: Graph, manifest: Manifest, blend: Blend, prefix: str) -> None:
        self._centre, self._blend, sensors = graph.centre, blend, manifest.sensors
        rate = manifest.conditioning.rate
        self._longest = rate.longest / rate.period
        self._stateless = ReconstructionScore(graph)
        self._weights = {ERROR: blend.reconstruction, "hotelling": blend.hotelling}
        self._weights |= {"nearest": blend.nearest, "jump": blend.jump}
        self._readings = StateArray(f"{prefix}readings", (JUMP_LAGS, len(sensors)), np.float32)
        self._scores = StateArray(f"{prefix}scores", (RECENT_SCORES - 1,))
        self.state = [self._readings, self._scores] if blend.jump else []
        self._jump_gain = (1 / np.array(blend.jump_scale)).astype(np.float32)
        self._jump_gain[[sensors.index(name) for name in manifest.context]] = 0

    def score(self, group: Group) -> ScoredGroup:
        (inputs, terms), blame = self._stateless.terms(group), None
        if timeline := group.timeline if self.state else None:
            with np.errstate(over="ignore", invalid="ignore"):  # the score is capped below
                jumps = self._jumps(inputs, timeline, group.held)
                terms["jump"] = np.einsum("ij,ij->i", jumps, jumps).astype(float)

            def blame(rows: Ints) -> Floats:
                return np.square(jumps[rows], dtype=np.float64)

        score = np.sqrt(sum(np.square(self._weights[name] * x) for name, x in terms.items()))
        if timeline:
            lasting = self._blend.persistence * self._recent_median(score, timeline)
            score = np.maximum(score, np.minimum(lasting, MAX_PERSISTENCE * score))
        return ScoredGroup(group.rows, inputs, terms[ERROR], np.fmin(score, BROKEN_SCORE), blame)

    def _jumps(self, inputs: Floats, timeline: Timeline, held: Held | None) -> Singles:
        """Each reading less the median of its last three, in units of its usual jump."""
        scaled = np.empty(inputs.shape, np.float32)
        np.subtract(inputs, self._centre, out=scaled, casting="same_kind")
        scaled *= self._jump_gain
        series, at = timeline.runs.advance_window(scaled, timeline.history[self._readings])
        scaled -= median_of_three(*(series.take(at - lag, axis=0) for lag in (1, 2, 3)))
        scaled[timeline.ages < JUMP_LAGS] = 0
        if held:  # a change that went unsent shows all at once
            unsent = held.reach * self._jump_gain
            scaled -= scaled.clip(-unsent, unsent)
        if (is_slow := timeline.stretch > self._longest).any():
            scaled[is_slow] /= timeline.stretch[
                is_slow, None
            ]  # a move is in proportion to the time
        scaled[np.isnan(scaled)] = 0
        return scaled

    def _recent_median(self, scores: Floats, timeline: Timeline) -> Floats:
        series, at = timeline.runs.advance_window(scores, timeline.history[self._scores])
        window = series[at[:, None] - np.arange(RECENT_SCORES)]
        window[:, 0] = scores
        window.sort(axis=1)
        return np.where(timeline.ages >= RECENT_SCORES - 1, window[:, RECENT_SCORES // 2], 0)
