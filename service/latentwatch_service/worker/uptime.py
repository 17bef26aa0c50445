"""Notice the periods in which a partition was not being watched."""

import time

from latentwatch.formats.timestamps import format_time
from latentwatch_service.monitoring.problems import Problems
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.storage.partition import Claim
from latentwatch_service.worker.step import Step

# A pause counts from half of `silent_seconds` on, within these bounds. An idle step takes a second.
MIN_SECONDS, MAX_SECONDS = 2.0, 30.0


class Uptime:
    """Times are by Redis's clock, which also gives each record its arrival."""

    def __init__(self, claim: Claim, problems: Problems) -> None:
        self._problems = problems
        self._watched_until = (claim.watched_ms or claim.at_ms) / 1000
        self.set_clock(claim.at_ms)

    def set_clock(self, at_ms: int) -> None:
        self._offset = at_ms / 1000 - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def check(self, step: Step) -> None:
        """Call it before each step. Time in which no record could be stored is not silence."""
        start, now, tracker = self._watched_until, self.now(), step.pipeline.tracker
        self._watched_until = now
        if self._problems.redis_is_failing:
            step.add_interruption(start, now)
        elif now - start > min(max(tracker.silence.seconds / 2, MIN_SECONDS), MAX_SECONDS):
            step.add_interruption(start, now)
            text = f"asset(s) were not watched from {format_time(start)} to {format_time(now)}"
            self._problems.count(Kind.watching_interrupted, tracker.count_watched(), text)
