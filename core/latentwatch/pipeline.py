"""The stages that a decoded record goes through, in a file as on the stream."""

from dataclasses import dataclass, field

from latentwatch.batch import Batch, Floats
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores
from latentwatch.model.state import History


@dataclass
class Pipeline:
    model: Model
    threshold: float
    tracker: Tracker | None  # None: follow no incidents
    history: History = field(default_factory=History)

    def run(self, batch: Batch, seconds: Floats, arrivals: Floats) -> tuple[Scores, list[Incident]]:
        """`seconds` is each record's own time, and `arrivals` is when it was received."""
        model, history = self.model, self.history if self.model.has_history else None
        aligned = model.aligner.align(batch, history, seconds)
        prepared = model.preprocessor.prepare(aligned)
        scores = model.scorer.score(batch, prepared, self.threshold)
        attribution = scores.attribution
        if self.tracker is None:
            return scores, []
        return scores, self.tracker.update(scores, attribution, seconds, arrivals)
