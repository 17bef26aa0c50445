"""The stages that a decoded record goes through, in a file as on the stream."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from latentwatch.batch import Batch, Floats
from latentwatch.feeds.aligned import Aligned
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.local_time import Times
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.state import History


class Verdicts(NamedTuple):
    rows: Aligned
    scores: Scores  # of those rows
    incidents: list[Incident]
    rounded: Counter[str]  # readings with fewer digits than in training, by sensor


@dataclass
class Pipeline:
    model: Model
    threshold: float
    tracker: Tracker | None  # None: follow no incidents
    history: History = field(default_factory=History)
    arrivals_of: Callable[[Aligned], Floats] = attrgetter("arrivals")  # a file must make them up

    def run(self, batch: Batch, times: Times, delivery: Delivery) -> Verdicts:
        model = self.model
        rows, groups = model.aligner.align(batch, times, self.history, delivery)
        prepared = model.preprocessor.prepare(groups)
        scores = model.scorer.score(rows.batch, prepared, self.threshold)
        attribution = scores.attribution
        rounded = sum((Counter(x.rounded) for x in prepared if x.rounded), Counter[str]())
        if self.tracker is None:
            return Verdicts(rows, scores, [], rounded)
        incidents = self.tracker.update(scores, attribution, rows, self.arrivals_of(rows))
        return Verdicts(rows, scores, incidents, rounded)
