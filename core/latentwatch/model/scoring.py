"""The score stage: give each row of a batch its score, by the model's method."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from latentwatch.batch import Batch
from latentwatch.model.attribution import Attributor
from latentwatch.model.auto_score import AutoScore
from latentwatch.model.format1 import BlendedScore
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import Manifest
from latentwatch.model.reconstruction_score import ReconstructionScore
from latentwatch.model.scores import BROKEN_SCORE, ScoredGroup, Scores
from latentwatch.model.timeline import Group
from latentwatch.state import StateArray

PART_VALUES = 2**20  # larger temporary arrays cost more in page faults than in arithmetic


class Method(Protocol):
    state: list[StateArray]

    def score(self, group: Group) -> ScoredGroup: ...


class Scorer:
    def __init__(self, graph: Graph, manifest: Manifest, prefix: str) -> None:
        self._attributor = Attributor(graph, manifest)
        self._method: Method = ReconstructionScore(graph)
        if manifest.scoring:
            self._method = AutoScore(graph, manifest, manifest.scoring, prefix)
        elif manifest.blend:
            self._method = BlendedScore(graph, manifest, manifest.blend, prefix)
        self.state = self._method.state

    def score(self, batch: Batch, groups: Sequence[Group], threshold: float) -> Scores:
        """Rows in no group get NaN if they are rejected, and otherwise `BROKEN_SCORE`."""
        most = max(1, PART_VALUES // batch.values.shape[1])
        scored = [self._method.score(part) for group in groups for part in group.parts(most)]
        if scored and isinstance(scored[0].rows, slice):
            score, error = scored[0].score, scored[0].error
        else:
            score = np.full(len(batch), BROKEN_SCORE)
            score[list(batch.rejected)] = np.nan
            error = score.copy()
            for group in scored:
                score[group.rows], error[group.rows] = group.score, group.error
        flags = score > threshold
        return Scores(score, error, flags, threshold, batch, scored, self._attributor, len(batch))
