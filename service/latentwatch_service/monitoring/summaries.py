"""A summary of each second's scores, and what a run of them says: the live view, and drift."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from latentwatch.batch import Floats
from latentwatch.model.model import Model
from latentwatch.model.scores import Scores

BINS_PER_DECADE = 40
LOWEST, HIGHEST = 1e-9, 1e12  # scores beyond are counted at the edge
LOOKS = 16  # rows of each batch that stand for it, beside the flagged ones
MOST_LOOKS = 512  # in a second
MOST_NAMES = 24  # assets or tags in one pulse
FEWEST_LOOKS = 100  # to speak of drift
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
    looks: int
    shifts: list[float]  # by sensor: the mean, in training's spreads from its centre
    outside: list[float]  # by sensor: the share of readings outside their usual range


class SummaryBuilder:
    """Keeps what the next pulse needs, at a cost that does not grow with the traffic."""

    def __init__(self, model: Model) -> None:
        self.model, self._random = model, np.random.default_rng(0)
        self._start()

    def _start(self) -> None:
        self._scores: list[Floats] = []
        self._inputs: list[Floats] = []
        self._highest: dict[str, float] = {}
        self._assets, self._tags, self._looks = Counter[str](), Counter[str](), 0

    def add(self, scores: Scores) -> None:
        flagged = scores.attribution.rows.tolist()
        if not scores.groups and not flagged:
            return
        self._scores.append(scores.score)
        rows, batch = list(flagged), scores.batch
        if self._looks < MOST_LOOKS and scores.groups:
            inputs = scores.groups[-1].inputs
            count = max(LOOKS, min(len(inputs), (MOST_LOOKS - self._looks) // 2))
            self._inputs.append(inputs[self._random.permutation(len(inputs))[:count]])
            self._looks += len(self._inputs[-1])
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

    def take(self, now: float) -> list[bytes]:
        if not self._scores:
            return []
        scores, graph = np.concatenate(self._scores), self.model.graph
        scores = scores[~np.isnan(scores)]
        first = round(np.log10(LOWEST) * BINS_PER_DECADE)
        places = np.log10(scores.clip(LOWEST, HIGHEST)) * BINS_PER_DECADE - first
        counts = np.bincount(places.astype(int))
        inputs = np.concatenate([*self._inputs, graph.centre[None]])  # never empty
        shifts = np.nan_to_num((inputs - graph.centre) / graph.scale).clip(-10, 10).mean(axis=0)
        low, high = np.array(self.model.manifest.usual_range).T
        outside = ((inputs < low) | (inputs > high)).sum(axis=0) / max(self._looks, 1)
        pulse = ScoreSummary(
            model=self.model.id,
            time=now,
            records=len(scores),
            flagged=self._assets.total(),
            bins={place + first: int(counts[place]) for place in np.flatnonzero(counts).tolist()},
            assets=dict(Counter(self._highest).most_common(MOST_NAMES)),
            flagged_assets=dict(self._assets.most_common(MOST_NAMES)),
            flagged_tags=dict(self._tags.most_common(MOST_NAMES)),
            looks=self._looks,
            shifts=shifts.round(3).tolist(),
            outside=outside.round(3).tolist(),
        )
        self._start()
        return [msgspec.json.encode(pulse)]


def read_summaries(bodies: Sequence[bytes], model: Model) -> list[ScoreSummary]:
    pulses = (msgspec.json.decode(body, type=ScoreSummary) for body in bodies)
    return [pulse for pulse in pulses if pulse.model == model.id]


def drift(pulses: Sequence[ScoreSummary], model: Model) -> dict[str, Any] | None:
    """Live readings and scores against training. None until there are enough to say."""
    looks = [pulse.looks for pulse in pulses]
    if sum(looks) < FEWEST_LOOKS:
        return None
    shifts = np.average([pulse.shifts for pulse in pulses], 0, looks)
    outside = np.average([pulse.outside for pulse in pulses], 0, looks)
    edges, counts = np.array(_histogram(pulses)).T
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


def live_view(pulses: Sequence[ScoreSummary]) -> dict[str, Any]:
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    assets, tags = Counter[str](), Counter[str]()
    for pulse in pulses:
        assets.update(pulse.flagged_assets)
        tags.update(pulse.flagged_tags)
        for asset, score in pulse.assets.items():
            series[asset].append((pulse.time, score))
    shown = sorted(series, key=lambda asset: (-assets[asset], -len(series[asset]), asset))
    return {
        "series": {asset: series[asset] for asset in shown[:MOST_NAMES]},
        "histogram": _histogram(pulses),
        "bin_ratio": 10 ** (1 / BINS_PER_DECADE),
        "assets": assets.most_common(8),
        "tags": tags.most_common(8),
    }


def _histogram(pulses: Sequence[ScoreSummary]) -> list[tuple[float, int]]:
    """Each bin's lower edge and count."""
    counts = Counter[int]()
    for pulse in pulses:
        counts.update(pulse.bins)
    return [(10 ** (place / BINS_PER_DECADE), counts[place]) for place in sorted(counts)]
