"""The papers' score: the reconstruction error alone."""

import numpy as np

from latentwatch.batch import Floats, Mask
from latentwatch.model.graph import Columns, Graph
from latentwatch.model.scores import BROKEN_SCORE, ScoredGroup
from latentwatch.model.timeline import Group
from latentwatch.state import StateArray

ERROR = "reconstruction_error"


class ReconstructionScore:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.state: list[StateArray] = []

    def score(self, group: Group) -> ScoredGroup:
        inputs, terms = self.terms(group)
        return ScoredGroup(group.rows, inputs, terms[ERROR], terms[ERROR])

    def terms(self, group: Group) -> tuple[Floats, Columns]:
        """The inputs, with held values corrected, and the graph's terms."""
        graph, reach = self._graph, group.reach
        inputs = whole = group.values
        gaps = None if group.is_complete else np.isnan(inputs)
        if gaps is not None and (reach is not None or gaps.any()):
            whole = graph.estimate(inputs, reach).values
            inputs = np.where(gaps, np.nan, whole)
        terms = {name: x.astype(float) for name, x in graph.run(graph.term_names, whole).items()}
        if gaps is not None and len(rows := np.flatnonzero(gaps.any(axis=1))):
            refined = graph.run([ERROR], graph.refine(whole[rows], gaps[rows]))
            terms[ERROR][rows] = np.minimum(terms[ERROR][rows], refined[ERROR])
            terms = {name: term * for_gaps(gaps) for name, term in terms.items()}
        terms[ERROR] = np.fmin(terms[ERROR], BROKEN_SCORE)
        return inputs, terms


def for_gaps(gaps: Mask) -> Floats:
    """Imputed values fit too well, so a sum over sensors is scaled up by this factor."""
    factors: Floats = 1 / np.maximum(1 - gaps.mean(axis=1), 0.5)
    return factors
