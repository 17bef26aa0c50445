"""Prometheus metrics. Counters are this replica's own; gauges describe the whole detector."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from latentwatch.batch import Floats
from latentwatch.model.model import Scores
from latentwatch_service.detector.detector import Detector
from latentwatch_service.storage.store import Commit, Output, Totals

_COUNTERS = {
    "records_accepted": "Records that HTTP stored in the stream",
    "records_scored": "Records of the stream that were scored",
    "records_answered": "Records that /v1/score scored",
    "anomalies": "Records of the stream that were flagged",
    "records_rejected": "Records that could not be scored, over HTTP or as dead letters",
    "dead_letters": "Records of the stream that could not be scored",
    "records_lost": "Unscored records that someone else trimmed or deleted",
    "incident_entries": "Incidents that opened, re-alarmed or closed",
    "webhook_deliveries": "Incident entries that the webhook took",
    "webhook_failures": "Attempts that it did not",
    "requests_refused": "Requests to /v1/records that were answered 429 or 503",
}


def _steps(first_decade: int, last_decade: int, within: Sequence[float]) -> list[float]:
    return [float(f"{x}e{decade}") for decade in range(first_decade, last_decade) for x in within]


_HISTOGRAMS = {
    "score": ("Scores of the stream's records", _steps(-4, 6, (1, 3))),
    "batch_size": ("Records in one run of the model", [4.0**power for power in range(9)]),
    "inference_seconds": ("Time of one run of the model", _steps(-5, 0, (1, 3))),
    "verdict_delay_seconds": (
        "Time from a record's arrival to its verdict",
        _steps(-3, 3, (1, 2, 5)),
    ),
}


class Histogram:
    """Observes a whole array at once, which prometheus-client's own cannot."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = np.array(bounds)
        self._counts = np.zeros(len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[self._bounds.searchsorted(value)] += 1
        self.sum += value

    def observe_all(self, values: ArrayLike) -> None:
        # Capped, or one broken reading's score would drown the sum for good.
        values = np.minimum(values, 10 * self._bounds[-1])
        self._counts += np.bincount(self._bounds.searchsorted(values), minlength=len(self._counts))
        self.sum += float(values.sum())

    def buckets(self) -> list[tuple[str, float]]:
        labels = map(floatToGoString, [*self._bounds, np.inf])
        return list(zip(labels, self._counts.cumsum().tolist(), strict=True))


class Metrics:
    """What this replica has done for one detector."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_COUNTERS, 0)
        self.missing = Counter[str]()  # by sensor
        self.histograms = {name: Histogram(bounds) for name, (_, bounds) in _HISTOGRAMS.items()}

    @contextmanager
    def inference(self, records: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if records:
            self.histograms["inference_seconds"].observe(time.perf_counter() - start)
            self.histograms["batch_size"].observe(records)

    def committed(self, scores: Scores, arrivals: Floats, output: Output, commit: Commit) -> None:
        self.counts["records_lost"] += commit.lost
        self.counts["incident_entries"] += len(output.incidents)
        if not len(scores):
            return
        self.counts["records_scored"] += output.scored
        self.counts["anomalies"] += len(output.events)
        self.counts["dead_letters"] += len(output.dead_letters)
        self.counts["records_rejected"] += len(output.dead_letters)
        self.histograms["score"].observe_all(scores.score[~np.isnan(scores.score)])
        delays = np.maximum(commit.at_ms / 1000 - arrivals, 0)
        self.histograms["verdict_delay_seconds"].observe_all(delays)
        self.count_missing(scores.missing)

    def count_missing(self, missing: Mapping[int, Sequence[str]]) -> None:
        if missing:
            self.missing.update(chain.from_iterable(missing.values()))


@dataclass(frozen=True)
class Snapshot:
    """One detector at the time of a scrape."""

    detector: Detector
    metrics: Metrics
    partitions: int  # that this replica works on
    totals: Totals | None  # None while Redis is out of reach
    drift: dict[str, Any] | None


@dataclass(frozen=True)
class Scrape:
    snapshots: Sequence[Snapshot]

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"latentwatch_{name}", meaning, labels=["detector"])
            for snapshot in self.snapshots:
                counter.add_metric([snapshot.detector.name], snapshot.metrics.counts[name])
            yield counter
        meaning = "Readings that were estimated from the others"
        counter = CounterMetricFamily(
            "latentwatch_missing_readings", meaning, labels=["detector", "sensor"]
        )
        for snapshot in self.snapshots:
            for sensor, count in snapshot.metrics.missing.items():
                counter.add_metric([snapshot.detector.name, sensor], count)
        yield counter
        for name, (meaning, _) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"latentwatch_{name}", meaning, labels=["detector"])
            for snapshot in self.snapshots:
                histogram = snapshot.metrics.histograms[name]
                family.add_metric([snapshot.detector.name], histogram.buckets(), histogram.sum)
            yield family
        gauges: dict[str, GaugeMetricFamily] = {}
        for snapshot in self.snapshots:
            for name, meaning, value, labels in _gauges(snapshot):
                gauge = gauges.setdefault(name, GaugeMetricFamily(f"latentwatch_{name}", meaning))
                gauge.add_sample(gauge.name, {"detector": snapshot.detector.name, **labels}, value)
        yield from gauges.values()


def _gauges(snapshot: Snapshot) -> Iterator[tuple[str, str, float, dict[str, str]]]:
    active, totals = snapshot.detector.active, snapshot.totals
    about = {"model": active.model.id, "device": active.model.runtime.device}
    yield "model_info", "The active model, and the device that runs it", 1, about
    yield "threshold", "Records that score above this are flagged", active.threshold, {}
    yield "partitions_owned", "Partitions that this replica works on", snapshot.partitions, {}
    yield "redis_up", "Whether Redis answered", totals is not None, {}
    if totals:
        yield "backlog_records", "Records that wait to be scored", totals.backlog, {}
        yield "backlog_age_seconds", "Wait of the oldest of them", totals.backlog_age_seconds, {}
        meaning = "Whether scoring waits for this consumer group to acknowledge its entries"
        yield "paused", meaning, bool(totals.paused_by), {"group": totals.paused_by or ""}
        yield "open_incidents", "Incidents that have not closed", totals.open_incidents, {}
    if drift := snapshot.drift:
        yield "drifted", "Whether live records have moved away from training", drift["drifted"], {}
        yield "score_drift", "The live median score over training's", drift["score_ratio"], {}
        for sensor in drift["sensors"]:
            meaning = "For a sensor that has drifted, the share of readings outside its usual range"
            yield "sensor_drift", meaning, sensor["outside"], {"sensor": sensor["name"]}
