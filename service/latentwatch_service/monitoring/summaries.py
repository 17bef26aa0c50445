"""Per-second score summaries, and the live view and drift report that are built from them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from latentwatch.batch import Floats
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores

DRIFT_SECONDS, VIEW_SECONDS = 120, 300  # in which records came
MAX_PER_SECOND = 4  # summaries from all partitions together
BINS_PER_DECADE = 40
MIN_SCORE, MAX_SCORE = 1e-9, 1e12  # scores beyond are counted at the edge
MIN_BATCH_SAMPLES = 16  # rows sampled from each batch, besides the flagged ones
MAX_SAMPLES = 512  # in a second
MAX_NAMES = 24  # assets or tags in one summary
MIN_DRIFT_SAMPLES = 100  # to report drift
DRIFT_SHARE = 0.25  # of readings outside the range that held 99% of training
DRIFT_FACTOR = 2.0  # of the median score


class ScoreSummary(msgspec.Struct):
    model: str
    time: float
    records: int
    flagged: int
    bins: dict[int, int]
    assets: dict[str, float]  # the highest score seen
    flagged_assets: dict[str, int]
    flagged_tags: dict[str, int]
    looks: int  # the number of sampled rows
    shifts: list[float]  # by sensor: the mean reading, scaled as in training
    outside: list[float]  # by sensor: the share of readings outside their usual range


class SummaryBuilder:
    """Accumulates the next summary from a bounded sample of the readings."""

    def __init__(self, model: Model) -> None:
        self.model, self._random = model, np.random.default_rng(0)
        self._last_slot = -1
        self._start()

    def _start(self) -> None:
        self._scores: list[Floats] = []
        self._inputs: list[Floats] = []
        self._highest: dict[str, float] = {}
        self._assets, self._tags, self._sampled = Counter[str](), Counter[str](), 0

    def add(self, scores: Scores) -> None:
        flagged = scores.attribution.rows.tolist()
        if not scores.groups and not flagged:
            return
        self._scores.append(scores.score)
        rows, batch = list(flagged), scores.batch
        if self._sampled < MAX_SAMPLES and scores.groups:
            inputs = scores.groups[-1].inputs
            count = max(MIN_BATCH_SAMPLES, min(len(inputs), (MAX_SAMPLES - self._sampled) // 2))
            self._inputs.append(inputs[self._random.permutation(len(inputs))[:count]])
            self._sampled += len(self._inputs[-1])
            rows += self._random.permutation(len(batch))[:count].tolist()
        if not rows:
            return
        sample = batch.take(rows)
        assets = sample.assets()
        for asset, score in zip(assets, scores.score[rows].tolist(), strict=True):
            if score > self._highest.get(asset, 0):
                self._highest[asset] = score
        self._assets.update(assets[: len(flagged)])
        for tag in self.model.manifest.tag_columns:
            self._tags.update(f"{tag}: {value}" for value in sample.meta[tag][: len(flagged)])

    def take(self, now: float, partitions: int) -> list[bytes]:
        if not self._scores or _slot(now, partitions) == self._last_slot:
            return []
        self._last_slot = _slot(now, partitions)
        scores, graph = np.concatenate(self._scores), self.model.graph
        scores = scores[~np.isnan(scores)]
        first = round(np.log10(MIN_SCORE) * BINS_PER_DECADE)
        places = np.log10(scores.clip(MIN_SCORE, MAX_SCORE)) * BINS_PER_DECADE - first
        counts = np.bincount(places.astype(int))
        inputs = np.concatenate([*self._inputs, graph.centre[None]])  # never empty
        shifts = np.nan_to_num((inputs - graph.centre) / graph.scale).clip(-10, 10).mean(axis=0)
        low, high = np.array(self.model.manifest.usual_range).T
        outside = ((inputs < low) | (inputs > high)).sum(axis=0) / max(self._sampled, 1)
        summary = ScoreSummary(
            model=self.model.id,
            time=now,
            records=len(scores),
            flagged=self._assets.total(),
            bins={place + first: int(counts[place]) for place in np.flatnonzero(counts).tolist()},
            assets=dict(Counter(self._highest).most_common(MAX_NAMES)),
            flagged_assets=dict(self._assets.most_common(MAX_NAMES)),
            flagged_tags=dict(self._tags.most_common(MAX_NAMES)),
            looks=self._sampled,
            shifts=shifts.round(3).tolist(),
            outside=outside.round(3).tolist(),
        )
        self._start()
        return [msgspec.json.encode(summary)]


def read_summaries(
    bodies: Sequence[bytes], model: Model, seconds: int, partitions: int
) -> list[ScoreSummary]:
    """The model's summaries of the last `seconds` in which records came."""
    summaries = [msgspec.json.decode(body, type=ScoreSummary) for body in bodies]
    slots = sorted({_slot(summary.time, partitions) for summary in summaries})
    recent = set(slots[-math.ceil(seconds / _interval(partitions)) :])
    return [x for x in summaries if x.model == model.id and _slot(x.time, partitions) in recent]


def seconds_covered(summaries: Sequence[ScoreSummary], partitions: int) -> float:
    return len({_slot(summary.time, partitions) for summary in summaries}) * _interval(partitions)


def _interval(partitions: int) -> float:
    """The seconds between one partition's summaries."""
    return max(1, partitions / MAX_PER_SECOND)


def _slot(time: float, partitions: int) -> int:
    return int(time / _interval(partitions))


def drift(summaries: Sequence[ScoreSummary], model: Model) -> dict[str, Any] | None:
    """Compare live readings and scores with training. None until there are enough samples."""
    looks = [summary.looks for summary in summaries]
    if sum(looks) < MIN_DRIFT_SAMPLES:
        return None
    shifts = np.average([summary.shifts for summary in summaries], 0, looks)
    outside = np.average([summary.outside for summary in summaries], 0, looks)
    edges, counts = np.array(_histogram(summaries)).T
    median = edges[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
    ratio = float(median / model.manifest.median_score)
    drifted = [place for place in np.argsort(-outside).tolist() if outside[place] > DRIFT_SHARE]
    return {
        "drifted": bool(drifted) or ratio > DRIFT_FACTOR,
        "score_ratio": ratio,
        "sensors": [
            {"name": model.sensors[x], "outside": float(outside[x]), "shift": float(shifts[x])}
            for x in drifted
        ],
    }


def live_view(summaries: Sequence[ScoreSummary]) -> dict[str, Any]:
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    assets, tags = Counter[str](), Counter[str]()
    for summary in summaries:
        assets.update(summary.flagged_assets)
        tags.update(summary.flagged_tags)
        for asset, score in summary.assets.items():
            series[asset].append((summary.time, score))
    shown = sorted(series, key=lambda asset: (-assets[asset], -len(series[asset]), asset))
    return {
        "series": {asset: series[asset] for asset in shown[:MAX_NAMES]},
        "histogram": _histogram(summaries),
        "bin_ratio": 10 ** (1 / BINS_PER_DECADE),
        "assets": assets.most_common(8),
        "tags": tags.most_common(8),
    }


def _histogram(summaries: Sequence[ScoreSummary]) -> list[tuple[float, int]]:
    """Each bin's lower edge and count."""
    counts = Counter[int]()
    for summary in summaries:
        counts.update(summary.bins)
    return [(10 ** (place / BINS_PER_DECADE), counts[place]) for place in sorted(counts)]
