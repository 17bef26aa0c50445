"""Prometheus metrics. Counters are this replica's own; gauges describe the whole detector."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from prometheus_client import REGISTRY, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from latentwatch.batch import Floats
from latentwatch.model.scores import Scores
from latentwatch_service.storage.partition import Commit, Output

disable_created_metrics()  # type: ignore[no-untyped-call]


@cache
def _family(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
    return kind(f"latentwatch_{name}", meaning, ["detector", *labels], **options)


def _steps(first_decade: int, last_decade: int, within: Sequence[float]) -> tuple[float, ...]:
    decades = range(first_decade, last_decade)
    return tuple(float(f"{step}e{decade}") for decade in decades for step in within)


class ArrayHistogram(Collector):
    """A histogram that observes a whole array at once, which prometheus-client's cannot."""

    def __init__(self, name: str, meaning: str, buckets: Sequence[float]) -> None:
        self._name, self._meaning = f"latentwatch_{name}", meaning
        self._bounds = np.array([*buckets, np.inf])
        self._counts: dict[str, Any] = {}  # by detector
        self._sums: dict[str, float] = {}
        REGISTRY.register(self)

    def observe(self, detector: str, values: Floats) -> None:
        values = np.minimum(values, 10 * self._bounds[-2])  # or a broken reading swamps the sum
        counts = np.bincount(self._bounds.searchsorted(values), minlength=len(self._bounds))
        self._counts[detector] = self._counts.get(detector, 0.0) + counts
        self._sums[detector] = self._sums.get(detector, 0) + float(values.sum())

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["detector"])
        for detector, counts in self._counts.items():
            buckets = zip(map(floatToGoString, self._bounds), counts.cumsum().tolist(), strict=True)
            family.add_metric([detector], list(buckets), self._sums[detector])
        yield family


_SCORES = ArrayHistogram("score", "Scores of the stream's records", _steps(-4, 6, (1, 3)))
_DELAYS = ArrayHistogram(
    "verdict_delay_seconds", "Time from a record's arrival to its verdict", _steps(-3, 3, (1, 2, 5))
)
_MISSING = _family(Counter, "missing_readings", "Readings that were imputed", "sensor")
_PROBLEM_EVENTS = _family(
    Counter, "problem_events", "Records, requests or entries that a problem has affected", "kind"
)


class Metrics:
    """One detector's series."""

    def __init__(self, detector: str) -> None:
        def counter(name: str, meaning: str) -> Any:
            return _family(Counter, name, meaning).labels(detector)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Any:
            return _family(Histogram, name, meaning, buckets=buckets).labels(detector)

        self.accepted = counter("records_accepted", "Records that HTTP stored in the stream")
        self.answered = counter("records_answered", "Records that /v1/score scored")
        self.rejected = counter("records_rejected", "Records that could not be scored")
        self.refused = counter("requests_refused", "Answers of 429 or 503 from /v1/records")
        self.deliveries = counter("webhook_deliveries", "Incident entries that the webhook took")
        self.delivery_failures = counter("webhook_failures", "Calls of the webhook that failed")
        self._scored = counter("records_scored", "Records of the stream that were scored")
        self._repeats = counter("records_repeated", "Records that were sent twice")
        self._late = counter("records_late", "Records that came out of time order")
        self._anomalies = counter("anomalies", "Records of the stream that were flagged")
        self._dead_letters = counter("dead_letters", "Stream records that could not be scored")
        self._lost = counter("records_lost", "Records that were removed without a score")
        self._incidents = counter("incident_entries", "Incidents that opened, re-alarmed or closed")
        sizes, times = tuple(4.0**power for power in range(9)), _steps(-5, 0, (1, 3))
        self._batch_size = histogram("batch_size", "Records in one run of the model", sizes)
        self._inference = histogram("inference_seconds", "Time of one run of the model", times)
        self._detector, self._gauge_series = detector, list[tuple[Gauge, tuple[str, ...]]]()
        for array_histogram in (_SCORES, _DELAYS):
            array_histogram.observe(detector, np.empty(0))

    @contextmanager
    def inference(self, records: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if records:
            self._inference.observe(time.perf_counter() - start)
            self._batch_size.observe(records)

    def count_commit(
        self, scores: Scores, arrivals: Floats, output: Output, commit: Commit
    ) -> None:
        self._lost.inc(commit.lost + commit.trimmed_fresh.get("dead_letters", 0))
        self._incidents.inc(len(output.incidents))
        if not (output.scored or output.repeats or output.late or output.dead_letters):
            return
        self._scored.inc(output.scored)
        self._repeats.inc(output.repeats)
        self._late.inc(output.late)
        self._anomalies.inc(len(output.events))
        self._dead_letters.inc(len(output.dead_letters))
        self.rejected.inc(len(output.dead_letters))
        _SCORES.observe(self._detector, scores.score[~np.isnan(scores.score)])
        _DELAYS.observe(self._detector, np.maximum(commit.at_ms / 1000 - arrivals, 0))
        self.count_missing(scores.missing)

    def count_missing(self, missing: Mapping[int, Sequence[str]]) -> None:
        for sensor, count in (
            Tally(chain.from_iterable(missing.values())).items() if missing else ()
        ):
            _MISSING.labels(self._detector, sensor).inc(count)

    def count_problem(self, kind: str, count: int) -> None:
        _PROBLEM_EVENTS.labels(self._detector, kind).inc(count)

    def set_gauge(self, name: str, meaning: str, value: float, **labels: str) -> None:
        gauge, series = _family(Gauge, name, meaning, *labels), (self._detector, *labels.values())
        gauge.labels(*series).set(value)
        self._gauge_series.append((gauge, series))

    def clear_gauges(self) -> None:
        """Call it before each scrape's gauges are set, so that no outdated series remains."""
        for gauge, series in set(self._gauge_series):
            gauge.remove(*series)
        self._gauge_series = []
