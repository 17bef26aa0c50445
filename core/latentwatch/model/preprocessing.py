"""Take off each record what its asset's past explains: counters, its own level, slow drift."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latentwatch.batch import Floats
from latentwatch.model.imputation import impute
from latentwatch.model.manifest import AssetBaseline, Conditioning, Drift
from latentwatch.model.state import History, Ints, Mask, Runs

BUCKETS = 5  # in a trailing baseline. Their median ignores a bucket that holds a spike.
FEWEST_BUCKETS = 3
SKIPPED_PERIODS = 1.5


@dataclass(frozen=True, slots=True)
class Past:
    """Where a batch's records, sorted by asset, stand after those that came before."""

    history: History
    runs: Runs
    pauses: Floats  # seconds since the asset's last record; NaN if unknown
    ages: Ints  # the asset's records since its last gap
    prefix: str  # of this model's arrays

    def state(self, name: str, *shape: int, kind: type = float) -> Floats:
        return self.history.array(self.prefix + name, shape, kind)


def look_back(
    history: History, slots: Ints, seconds: Floats, plan: Conditioning, prefix: str
) -> Past:
    runs = Runs(slots)
    pauses = seconds - runs.previous(seconds, history.array(prefix + "time"))
    stale = (pauses < 0) | (pauses > (plan.max_gap or np.inf))
    ages = runs.ages(stale, history.array(prefix + "age", (), int))
    return Past(history, runs, pauses, ages, prefix)


class Preprocessor:
    def __init__(self, plan: Conditioning, sensors: Sequence[str]) -> None:
        self._plan = plan
        self._counters = [sensors.index(name) for name in plan.counters]
        self._drifting = [sensors.index(name) for name in plan.drift.sensors] if plan.drift else []
        self.idle = not (plan.counters or plan.asset_baseline or plan.drift)
        # An asset cannot be new twice, so its baseline outlives a change of model if it can.
        meaning = sensors, plan.counters, plan.asset_baseline and plan.asset_baseline.records
        self.lasting_prefix = hashlib.sha256(repr(meaning).encode()).hexdigest()[:12] + ":"

    def apply(self, values: Floats, past: Past | None) -> tuple[Floats, Mask]:
        """The network's inputs, and which of the records had all the history that they need."""
        warm = np.ones(len(values), bool)
        if self.idle:
            return values, warm
        values = values.copy()
        if self._counters:
            values[:, self._counters] = _steps(values[:, self._counters], past, self._plan.period)
        if baseline := self._plan.asset_baseline:
            values, warm = _centred(values, baseline, past, self.lasting_prefix)
        if drift := self._plan.drift:
            offsets, has_baseline = _drift(values[:, self._drifting], drift, past)
            values[:, self._drifting] -= offsets
            warm &= has_baseline
        return values, warm


def _steps(totals: Floats, past: Past | None, period: float | None) -> Floats:
    """A step is unknown, and so missing, after a reset or when a record has been skipped."""
    if past is None:
        return np.full_like(totals, np.nan)
    steps: Floats = totals - past.runs.previous(totals, past.state("totals", totals.shape[1]))
    is_late = past.pauses > SKIPPED_PERIODS * (period or np.inf)
    steps[(steps < 0) | (is_late | (past.ages == 0))[:, None]] = np.nan
    return steps


def _centred(
    values: Floats, plan: AssetBaseline, past: Past | None, prefix: str
) -> tuple[Floats, Mask]:
    level, reach = np.array(plan.level), np.array(plan.reach)
    alone = level + (values - level) * plan.shrink
    if past is None:
        return alone, np.zeros(len(values), bool)
    array, width = past.history.array, (values.shape[1],)
    present = ~np.isnan(values)
    counts = np.minimum(
        past.runs.sums(present * 1.0, array(prefix + "counts", width)), plan.records
    )
    early = present & (counts < plan.records)
    # The state holds plain sums, which mean the same to a model with another level.
    distances = np.where(early, (values - level).clip(-reach, reach), 0)
    sums, seen = array(prefix + "sums", width), array(prefix + "counts", width)
    slots = past.runs.slots
    sums[slots] -= counts[past.runs.firsts] * level
    mean = past.runs.sums(distances, sums) / np.maximum(counts, 1)
    sums[slots] += np.minimum(seen[slots], plan.records) * level
    # The mean of a few records is itself uncertain, so a distance from it counts for less.
    trust = np.sqrt((1 + 1 / plan.records) / (1 + 1 / np.maximum(counts, 1)))
    centred = level + (values - level - mean) * trust
    return np.where(counts > 0, centred, alone), counts.max(axis=1) > 0


def _drift(values: Floats, plan: Drift, past: Past | None) -> tuple[Floats, Mask]:
    directions, spread = np.array(plan.directions), np.array(plan.spread)
    scaled = (values - plan.level) / spread
    baseline = np.full_like(scaled, np.nan) if past is None else _trailing(scaled, plan, past)
    warm = ~(np.isnan(baseline) & ~np.isnan(scaled)).any(axis=1) & ~np.isnan(baseline).all(axis=1)
    # A sensor that is missing is taken to have drifted along with the others.
    steady = np.eye(len(spread)) * 1.0001 - directions.T @ directions
    here, there = (impute(x, steady) @ directions.T for x in (scaled, baseline))
    drifted = here - plan.weight * np.where(warm[:, None], here - there, here * plan.shrink)
    return drifted @ directions * spread, warm


def _trailing(values: Floats, plan: Drift, past: Past) -> Floats:
    """For each record, the median of the means of its asset's last full buckets."""
    runs, width = past.runs, values.shape[1]
    afresh = np.abs(past.pauses) > (plan.seconds or np.inf)
    full, within = np.divmod(runs.ages(afresh, past.state("drift age", kind=int)), plan.bucket)
    starts_piece = runs.is_first | (within == 0)  # a piece: the part of a bucket in this batch
    starts = np.flatnonzero(starts_piece)
    pieces = Runs(runs.slots[runs.run[starts]])

    present = ~np.isnan(values)
    totals = np.add.reduceat(np.stack([np.where(present, values, 0), present], 1), starts)
    open_bucket = past.state("open bucket", 2, width)
    totals[pieces.firsts] += open_bucket[runs.slots] * (within[runs.firsts] > 0)[:, None, None]
    open_bucket[runs.slots] = totals[pieces.lasts]
    means = totals[:, 0] / np.where(totals[:, 1] > 0, totals[:, 1], np.nan)

    unfinished = within[runs.lasts] < plan.bucket - 1
    laid, at = pieces.behind(means, past.state("buckets", BUCKETS, width), unfinished)
    lags = np.arange(1, BUCKETS + 1)
    recent = laid[at[:, None] - lags]  # (pieces, buckets, sensors)
    recent[lags > full[starts, None]] = np.nan
    recent.sort(axis=1)  # NaN goes last
    known = np.sum(~np.isnan(recent), axis=1, keepdims=True)
    middle = np.take_along_axis(recent, np.concatenate([(known - 1) // 2, known // 2], 1), 1)
    medians = np.where(known[:, 0] >= FEWEST_BUCKETS, middle.mean(axis=1), np.nan)
    by_record: Floats = medians[np.cumsum(starts_piece) - 1]
    return by_record
