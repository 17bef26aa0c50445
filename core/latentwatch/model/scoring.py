"""The one function that scores, for every interface and for training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Batch, Floats
from latentwatch.model import state as limits
from latentwatch.model.graph import Graph
from latentwatch.model.manifest import Blend, Manifest
from latentwatch.model.preprocessing import BUCKETS, Past, Preprocessor, look_back
from latentwatch.model.state import History, Ints, Mask, by_slot

BROKEN_SCORE = 1e38  # finite in float32, and above every threshold that is allowed
BROKEN_SPREADS = 1e15  # further than this from its centre, a reading's square may overflow

JUMP_LAGS = 3  # their median is the forecast, so one spike among them is passed over
RECENT_SCORES = 15  # likewise
MOST_PERSISTENCE = 5.0  # times a record's own score, so that a normal record after a fault passes


@dataclass(frozen=True, slots=True)
class HistoryContext:
    """Whose each record is, and when it is from."""

    history: History
    assets: Sequence[str]
    seconds: Floats


@dataclass(frozen=True, slots=True)
class Part:
    """Records that were scored together, and what was found on the way."""

    rows: Ints | slice  # of the batch
    inputs: Floats  # after conditioning, with NaN for gaps
    terms: list[Floats]  # the graph's; then, with history, the jump
    jumps: NDArray[np.float32] | None  # by sensor
    score: Floats
    recent: Floats | None  # the median of the asset's last scores


class Scorer:
    def __init__(self, graph: Graph, manifest: Manifest, model_id: str) -> None:
        self._graph, self._manifest, self._prefix = graph, manifest, f"{model_id}:"
        sensors, self._blend = manifest.sensors, manifest.blend
        self._preprocessor = Preprocessor(manifest.conditioning, sensors)
        self.has_history = not self._preprocessor.idle or bool(self._blend and self._blend.jump)
        slot_bytes = 200 + 12 * len(sensors)  # for the last readings, or for incidents
        slot_bytes += 0 if self._preprocessor.idle else 8 * (BUCKETS + 5) * len(sensors)
        self.max_assets = min(limits.MAX_ASSETS, limits.MAX_BYTES // slot_bytes)

        reach = BROKEN_SPREADS * graph.scale
        reach[[sensors.index(name) for name in manifest.conditioning.counters]] = np.inf
        reach = np.minimum(reach, np.finfo(np.float32).max)
        self._lowest, self._highest = graph.centre - reach, graph.centre + reach
        self._common_range = self._lowest.max(), self._highest.min()
        ranges = [manifest.context.get(name, (-np.inf, np.inf)) for name in sensors]
        self._ranges = np.array(ranges).T if manifest.context else None
        if self._blend:
            self._jump_gain = (1 / np.array(self._blend.jump_scale)).astype(np.float32)
            self._jump_gain[[sensors.index(name) for name in manifest.context]] = 0

    def owns(self, array: str) -> bool:
        return array.startswith((self._prefix, self._preprocessor.lasting_prefix))

    def broken(self, values: Floats) -> Mask:
        broken: Mask = (values <= self._lowest) | (values >= self._highest)
        return broken

    def score(
        self, batch: Batch, context: HistoryContext | None
    ) -> tuple[Floats, Floats, list[Part]]:
        """Each record's score and reconstruction error. With no `context`, each stands alone.

        Rejected records get NaN and broken ones `BROKEN_SCORE`. Neither reaches the graph, where
        what NaN and infinity do differs by device, nor the history.
        """
        values = np.ascontiguousarray(batch.values)
        clean = not batch.rejected and self._is_sound(values)
        if clean and context is None and len(values):
            part = self._score_part(values, slice(None), None, clean)
            return part.score, part.terms[0], [part]

        score = np.full(len(values), BROKEN_SCORE)
        score[list(batch.rejected)] = np.nan
        error, rows = score.copy(), np.arange(len(values))
        if not clean:
            rows = np.flatnonzero(~self.broken(values).any(axis=1) & ~np.isnan(score))
        parts = [
            self._score_part(values.take(own, axis=0), own, past, clean)
            for own, past in self._by_history(rows, context)
        ]
        for part in parts:
            score[part.rows], error[part.rows] = part.score, part.terms[0]
        return score, error, parts

    def _is_sound(self, values: Floats) -> bool:
        """Whether no reading is missing or broken. The range that all share nearly always tells."""
        low, high = self._common_range
        if values.min(initial=high) > low and values.max(initial=low) < high:
            return True
        return bool(((values > self._lowest) & (values < self._highest)).all())

    def _by_history(
        self, rows: Ints, context: HistoryContext | None
    ) -> list[tuple[Ints, Past | None]]:
        """The rows that have no history, and the others sorted by asset."""
        if context is None:
            return [(rows, None)] if len(rows) else []
        slots = context.history.slots(context.assets, self.max_assets)
        if self._manifest.conditioning.fleet:  # nameless records may be from any of its assets
            slots[slots == context.history.slot("")] = -1
        rows = by_slot(rows, slots)
        alone, known = np.split(rows, [np.searchsorted(slots[rows], 0)])
        groups: list[tuple[Ints, Past | None]] = [(alone, None)] if len(alone) else []
        if len(known):
            plan, seconds = self._manifest.conditioning, context.seconds[known]
            groups.append(
                (known, look_back(context.history, slots[known], seconds, plan, self._prefix))
            )
        return groups

    def _score_part(
        self, values: Floats, rows: Ints | slice, past: Past | None, clean: bool
    ) -> Part:
        inputs = values if self._preprocessor.idle else self._preprocessor.apply(values, past)[0]
        if self._ranges is not None:  # context explains the others; it is no fault itself
            inputs = inputs.clip(*self._ranges)
        gaps = None if clean and self._preprocessor.idle else np.isnan(inputs)
        terms = self._graph.terms(inputs, gaps if gaps is not None and gaps.any() else None)
        terms[0] = np.fmin(terms[0], BROKEN_SCORE)
        if self._blend is None:
            return Part(rows, inputs, terms, None, terms[0], None)

        jumps = recent = None
        if past and self._blend.jump:
            with np.errstate(over="ignore", invalid="ignore"):  # the score is capped below
                jumps = self._jumps(inputs, past)
                terms.append(np.einsum("ij,ij->i", jumps, jumps).astype(float))
        score = blended(terms, self._graph.term_names, self._blend)
        if past and self._blend.jump:
            recent = _recent(score, past)
            lasting = np.minimum(self._blend.persistence * recent, MOST_PERSISTENCE * score)
            score = np.maximum(score, lasting)
        return Part(rows, inputs, terms, jumps, np.fmin(score, BROKEN_SCORE), recent)

    def _jumps(self, inputs: Floats, past: Past) -> NDArray[np.float32]:
        """Each reading less the median of its last three, in units of its usual jump."""
        scaled = np.empty(inputs.shape, np.float32)
        np.subtract(inputs, self._graph.centre, out=scaled, casting="same_kind")
        scaled *= self._jump_gain
        tails = past.state("readings", JUMP_LAGS, inputs.shape[1], kind=np.float32)
        laid, at = past.runs.behind(scaled, tails)
        a, b, c = (laid.take(at - lag, axis=0) for lag in (1, 2, 3))
        lower, higher = np.fmin(a, b), np.fmax(a, b, out=a)
        scaled -= np.fmax(lower, np.fmin(higher, c, out=c), out=c)
        scaled[past.ages < JUMP_LAGS] = 0
        if np.isnan(scaled.min()):
            scaled[np.isnan(scaled)] = 0
        return scaled


def blended(terms: Sequence[Floats], names: Sequence[str], blend: Blend) -> Floats:
    """The length of the weighted terms: near the largest, but two that agree count for more."""
    weights = {"reconstruction_error": blend.reconstruction, "hotelling": blend.hotelling}
    weights |= {"nearest": blend.nearest, "jump": blend.jump}
    total = np.zeros(len(terms[0]))
    for name, term in zip([*names, "jump"], terms, strict=False):
        total += np.square(weights[name] * term)
    return np.sqrt(total)


def _recent(scores: Floats, past: Past) -> Floats:
    laid, at = past.runs.behind(scores, past.state("scores", RECENT_SCORES - 1))
    window = laid[at[:, None] - np.arange(RECENT_SCORES)]
    window.sort(axis=1)
    return np.where(past.ages >= RECENT_SCORES - 1, window[:, RECENT_SCORES // 2], 0)
