"""What a connector tells its user: what arrives, what does not, and what was left out."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum

from latentwatch.batch import Scalar
from latentwatch.errors import listing

SAMPLES = 12  # tags whose first reading is shown
MAX_EXAMPLES = 6  # kept for each count
MAX_ASSETS = 100_000  # whose sensors are tracked
MAX_TEXT = 200  # characters of an example


class Count(Enum):
    UNMATCHED = "messages or metrics that match no pattern"
    UNREADABLE = "unreadable messages"
    UNKNOWN = "values that are not among the model's sensors"
    AMBIGUOUS = "values left out because two names fit one sensor (choose with --rename)"
    NOT_A_NUMBER = "values that are not numbers, sent as missing"
    NO_BIRTH = "Sparkplug metrics left out because their birth was not seen"
    RETAINED = "Sparkplug messages left out because they are retained, and may be of any age"
    GAP = "gaps in which readings may have been lost"
    REJECTED = "records rejected by the service"
    DROPPED = "readings dropped, oldest first, because the spool is full (see --spool-mb)"


class Report:
    """Counts from both of the connector's threads. `show` prints a line."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.received = self.accepted = 0
        self._show, self._lock = show, threading.Lock()
        self._counts: Counter[Count] = Counter()
        self._examples: dict[Count, dict[str, None]] = {}
        self._states: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        self._seen: dict[Scalar, set[str]] = {}
        self._samples = 0

    def state(self, subject: str, message: str, is_problem: bool = False) -> None:
        """Show a message if more than its numbers is new. Summaries repeat a problem."""
        with self._lock:
            if self._states.get(subject) != (gist := re.sub(r"\d", "", message)):
                self._states[subject] = gist
                self._show(message)
            self._problems[subject] = message if is_problem else ""

    def count(self, kind: Count, example: str, number: int = 1) -> None:
        example = example[:MAX_TEXT]
        with self._lock:
            if kind not in self._counts:
                self._show(f"There are {kind.value}. The first: {example}")
            self._counts[kind] += number
            if len(examples := self._examples.setdefault(kind, {})) < MAX_EXAMPLES:
                examples[example] = None

    def saw(self, asset: Scalar, sensor: str, value: Scalar, time: Scalar) -> None:
        if sensor in self._seen.get(asset, ()) or len(self._seen) > MAX_ASSETS:
            return
        with self._lock:
            self._seen.setdefault(asset, set()).add(sensor)
            self._samples += 1
            if self._samples <= SAMPLES:
                self._show(f"{time}  {_named(asset)}  {sensor} = {value}")

    def findings(self, sensors: Sequence[str]) -> tuple[object, ...]:
        """Changes when a summary would say something new, apart from its numbers."""
        with self._lock:
            return len(self._counts), len(self._seen), *self._unseen(sensors)

    def summarize(self, sensors: Sequence[str], waiting: int) -> None:
        with self._lock:
            self._show(
                f"{self.received:,} readings received, {self.accepted:,} accepted by the service, "
                f"{waiting:,} waiting on disk."
            )
            lines = [*filter(None, self._problems.values()), *self._unseen(sensors)]
            for kind, number in self._counts.items():
                lines.append(f"{number:,} {kind.value}, such as: {'; '.join(self._examples[kind])}")
            for line in lines:
                self._show(f"  {line}")

    def _unseen(self, sensors: Sequence[str]) -> list[str]:
        if not sensors:
            return []
        if not self._seen:
            return [f"Not yet seen: {listing(sensors, 20)}."]
        lacking: dict[tuple[str, ...], list[str]] = {}
        for asset, seen in self._seen.items():
            if unseen := tuple(sensor for sensor in sensors if sensor not in seen):
                lacking.setdefault(unseen, []).append(_named(asset))
        lines = [
            f"Not yet seen from {listing(assets)}: {listing(unseen, 20)}."
            for unseen, assets in lacking.items()
        ]
        if len(lines) > MAX_EXAMPLES:
            lines[MAX_EXAMPLES:] = [
                f"In all, {sum(map(len, lacking.values())):,} assets lack some."
            ]
        return lines or [f"Every sensor was seen from {listing([*map(_named, self._seen)])}."]


def _named(asset: Scalar) -> str:
    return "(no asset)" if asset is None else str(asset)
