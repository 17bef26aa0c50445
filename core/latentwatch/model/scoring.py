"""The score stage: run the graph, and blend its terms with those that need the asset's history."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Batch, Floats
from latentwatch.feeds.aligned import Held
from latentwatch.model.attribution import Attributor
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import Blend, Manifest
from latentwatch.model.scores import ScoredGroup, Scores
from latentwatch.model.timeline import Group, Timeline
from latentwatch.state import StateArray

BROKEN_SCORE = 1e38  # finite in float32, and above every threshold that is allowed

JUMP_LAGS = 3  # the forecast is their median, which ignores one spike
RECENT_SCORES = 15  # their median shows a fault that is weak but lasts
MAX_PERSISTENCE = 5.0  # times a record's own score, so that a normal record after a fault passes


class Scorer:
    def __init__(self, graph: Graph, manifest: Manifest, prefix: str) -> None:
        self._graph, self._blend, sensors = graph, manifest.blend, manifest.sensors
        self._attributor = Attributor(graph, manifest)
        self._readings = StateArray(f"{prefix}readings", (JUMP_LAGS, len(sensors)), np.float32)
        self._scores = StateArray(f"{prefix}scores", (RECENT_SCORES - 1,))
        self.state = [self._readings, self._scores] if self._blend and self._blend.jump else []
        if self._blend:
            self._jump_gain = (1 / np.array(self._blend.jump_scale)).astype(np.float32)
            self._jump_gain[[sensors.index(name) for name in manifest.context]] = 0

    def score(self, batch: Batch, groups: Sequence[Group], threshold: float) -> Scores:
        """Rows in no group get NaN if they are rejected, and otherwise `BROKEN_SCORE`."""
        scored = list(map(self._score_group, groups))
        if scored and isinstance(scored[0].rows, slice):
            score, error = scored[0].score, scored[0].terms[0]
        else:
            score = np.full(len(batch), BROKEN_SCORE)
            score[list(batch.rejected)] = np.nan
            error = score.copy()
            for group in scored:
                score[group.rows], error[group.rows] = group.score, group.terms[0]
        flags = score > threshold
        return Scores(score, error, flags, threshold, batch, scored, self._attributor, len(batch))

    def _score_group(self, group: Group) -> ScoredGroup:
        inputs, timeline = group.values, group.timeline if self.state else None
        if held := group.held:
            inputs = self._graph.corrected(inputs, held.reach * held.is_held)
        gaps = None if group.is_complete else np.isnan(inputs)
        terms = self._graph.terms(inputs, gaps if gaps is not None and gaps.any() else None)
        terms[0] = np.fmin(terms[0], BROKEN_SCORE)
        if self._blend is None:
            return ScoredGroup(group.rows, inputs, terms, None, terms[0], None)

        jumps = recent = None
        if timeline:
            with np.errstate(over="ignore", invalid="ignore"):  # the score is capped below
                jumps = self._jumps(inputs, timeline, held)
                terms.append(np.einsum("ij,ij->i", jumps, jumps).astype(float))
        score = _blended(terms, self._graph.term_names, self._blend)
        if timeline:
            recent = self._recent_median(score, timeline)
            lasting = np.minimum(self._blend.persistence * recent, MAX_PERSISTENCE * score)
            score = np.maximum(score, lasting)
        return ScoredGroup(group.rows, inputs, terms, jumps, np.fmin(score, BROKEN_SCORE), recent)

    def _jumps(self, inputs: Floats, timeline: Timeline, held: Held | None) -> NDArray[np.float32]:
        """Each reading less the median of its last three, in units of its usual jump."""
        scaled = np.empty(inputs.shape, np.float32)
        np.subtract(inputs, self._graph.centre, out=scaled, casting="same_kind")
        scaled *= self._jump_gain
        series, at = timeline.runs.advance_window(scaled, timeline.history[self._readings])
        a, b, c = (series.take(at - lag, axis=0) for lag in (1, 2, 3))
        lower, higher = np.fmin(a, b), np.fmax(a, b, out=a)
        scaled -= np.fmax(lower, np.fmin(higher, c, out=c), out=c)
        scaled[timeline.ages < JUMP_LAGS] = 0
        if held:  # a change that went unsent shows all at once
            unsent = held.reach * self._jump_gain
            scaled -= scaled.clip(-unsent, unsent)
        if timeline.stretch.max() > 1:  # a reading moves at most in proportion to the time
            scaled /= timeline.stretch[:, None]
        if np.isnan(scaled.min()):
            scaled[np.isnan(scaled)] = 0
        return scaled

    def _recent_median(self, scores: Floats, timeline: Timeline) -> Floats:
        series, at = timeline.runs.advance_window(scores, timeline.history[self._scores])
        window = series[at[:, None] - np.arange(RECENT_SCORES)]
        window[:, 0] = scores
        window.sort(axis=1)
        return np.where(timeline.ages >= RECENT_SCORES - 1, window[:, RECENT_SCORES // 2], 0)


def _blended(terms: Sequence[Floats], names: Sequence[str], blend: Blend) -> Floats:
    """The Euclidean norm of the weighted terms: near the largest, but two that agree count more."""
    weights = {"reconstruction_error": blend.reconstruction, "hotelling": blend.hotelling}
    weights |= {"nearest": blend.nearest, "jump": blend.jump}
    total = np.zeros(len(terms[0]))
    for name, term in zip([*names, "jump"], terms, strict=False):
        total += np.square(weights[name] * term)
    return np.sqrt(total)
