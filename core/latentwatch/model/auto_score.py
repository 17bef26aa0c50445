"""The `auto` score: a weighted geometric mean of terms, from the graph and from the recent past."""

from functools import partial

import numpy as np

from latentwatch.batch import Floats, Ints, Singles
from latentwatch.model.graph import Columns, Graph
from latentwatch.model.lasting import Lasting, worst_shift
from latentwatch.model.manifest import Manifest, Scoring
from latentwatch.model.mixer import Mixer
from latentwatch.model.recent_past import Past, RecentPast, log_roughness
from latentwatch.model.reconstruction_score import ERROR, for_gaps
from latentwatch.model.scores import BROKEN_SCORE, Blame, ScoredGroup
from latentwatch.model.timeline import Group, Timeline
from latentwatch.runs import TINY
from latentwatch.state import StateArray

MAX_SCALED = 1e6  # spreads from the centre; a reading further off scores no higher
ALLOWANCE = 0.25  # of an estimate's variance: it already agrees with the others, so less will do
MIN_HISTORY = 8  # rows since a gap; with fewer, a row is scored alone
WEAK_BLAME = 50.0  # the most that a lasting or rough deviation adds to a sensor's blame


class AutoScore:
    def __init__(self, graph: Graph, manifest: Manifest, scoring: Scoring, prefix: str) -> None:
        self._graph, self._alone, self._series = graph, Mixer(scoring.alone), scoring.series
        self._alone_terms = [ERROR, *set(self._alone.names)]
        self.state: list[StateArray] = []
        if series := self._series:
            self._steady, self._sparse = Mixer(series.steady), Mixer(series.sparse)
            self._past = RecentPast(series.dynamics, prefix)
            self._lasting = Lasting(len(manifest.sensors), series.usual_breadth, prefix)
            self._shift_limit = np.array(series.shift_limit, np.float32)
            self._roughness_range = np.array(series.roughness_range)
            self._jump, self._gain = np.array(series.dynamics.jump), 1 / graph.scale
            self.state = [*self._past.state, *self._lasting.state]

    def score(self, group: Group) -> ScoredGroup:
        graph, reach = self._graph, group.reach
        inputs = whole = group.values
        gaps, others = None if group.is_complete else np.isnan(inputs), Columns()
        if gaps is not None and (reach is not None or gaps.any()):
            whole, variance = graph.estimate(inputs, reach)
            inputs = np.where(gaps, np.nan, whole)
            others["uncertainty"] = (ALLOWANCE * variance).astype(np.float32)
        if self._series and group.timeline:
            error, score, blame = self._in_series(whole, others, group.timeline)
        else:
            terms = graph.run(self._alone_terms, whole, others)
            error, score, blame = terms[ERROR], self._alone(terms), None
        errors = error * for_gaps(gaps) if others and gaps is not None else error.astype(float)
        errors, score = np.fmin(errors, BROKEN_SCORE), np.fmin(score, BROKEN_SCORE)
        return ScoredGroup(group.rows, inputs, errors, score, blame)

    def _in_series(
        self, inputs: Floats, others: Columns, timeline: Timeline
    ) -> tuple[Singles, Floats, Blame]:
        graph, scaled = self._graph, np.empty(inputs.shape, np.float32)
        centred = inputs - graph.centre
        centred *= self._gain
        centred.clip(-MAX_SCALED, MAX_SCALED, out=scaled, casting="same_kind")
        past = self._past.advance(scaled, others.get("uncertainty"), timeline)
        others = others | past.inputs
        terms = graph.run([*graph.term_names, "relation"], inputs, others)
        shifts, breadths = self._lasting.advance(terms, past.is_steady, timeline)
        terms |= breadths | {"shift": worst_shift(shifts, self._shift_limit)}
        score = self._steady(terms)
        if not past.is_steady.all():
            alone, sparse = self._alone(terms), self._sparse(terms)
            score = np.select([past.is_steady, timeline.ages < MIN_HISTORY], [score, alone], sparse)
        return terms[ERROR], score, partial(self._blame, scaled, shifts, past, others)

    def _blame(
        self, scaled: Singles, shifts: Singles, past: Past, others: Columns, rows: Ints
    ) -> Floats:
        """Each sensor's jump; and a little for a lasting shift, or an unusual roughness."""
        variance = sum(others[x][rows] for x in ("uncertainty", "past_uncertainty") if x in others)
        jumps = scaled[rows] - past.inputs["median"][rows]
        blame: Floats = jumps * jumps / (self._jump**2 + variance)
        roughness = log_roughness(past.inputs["roughness"][rows])
        sizes = np.abs(shifts[rows])
        shifted = _shares(sizes, (sizes / self._shift_limit).max(axis=1))
        sizes = (roughness / self._roughness_range[:, None]).max(axis=0)
        blame += WEAK_BLAME * np.maximum(shifted, _shares(sizes, sizes.max(axis=1)))
        return blame


def _shares(sizes: Floats, against_limit: Floats) -> Floats:
    """Squares, against each row's largest. They are 0 unless the row is past its limit."""
    largest = np.maximum(sizes.max(axis=1, keepdims=True), TINY)
    shares: Floats = (sizes / largest) ** 2 * (against_limit - 1).clip(0, 1)[:, None]
    return shares
