"""The prepare stage: find rounding, difference counters, centre assets, detrend, clip context."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from latentwatch.batch import Floats, Mask
from latentwatch.model.imputation import impute
from latentwatch.model.manifest import AssetBaseline, Conditioning, Drift
from latentwatch.model.rounding import Rounding
from latentwatch.model.timeline import Group, Timeline
from latentwatch.runs import Runs
from latentwatch.state import StateArray, state_key

BUCKETS = 5  # in a trailing baseline. Their median ignores a bucket that holds a spike.
MIN_BUCKETS = 3
ASIDE_WEIGHT = 0.5  # of the drifting sensors, while a stray or a second line has no baseline
SKIPPED_PERIODS = 1.5  # after a longer pause, a counter's step covers several records


class Preprocessor:
    def __init__(
        self,
        plan: Conditioning,
        sensors: Sequence[str],
        prefix: str = "",
        context: Mapping[str, tuple[float, float]] = {},
        rounding: Rounding | None = None,
    ) -> None:
        self._is_counter = np.array([name in plan.counters for name in sensors])
        self._steps: list[_Differencing | _Centring | _Detrending] = []
        if plan.counters:
            self._steps.append(_Differencing(plan, sensors, prefix))
        if plan.asset_baseline:
            self._steps.append(_Centring(plan.asset_baseline, sensors, plan.counters))
        if plan.drift:
            self._steps.append(_Detrending(plan.drift, sensors, prefix))
        self.state = [array for step in self._steps for array in step.state]
        self.has_history = bool(self.state)
        self._rounding = rounding
        self.state += rounding.state if rounding else []
        ranges = [context.get(name, (-np.inf, np.inf)) for name in sensors]
        self._ranges = np.array(ranges).T if context else None

    def prepare(self, groups: list[Group]) -> list[Group]:
        """Replace each group's readings by the network's inputs."""
        if self._rounding:
            groups = list(map(self._rounding.add_reach, groups))
        if not self._steps and self._ranges is None:
            return groups
        return list(map(self._prepare, groups))

    def _prepare(self, group: Group) -> Group:
        values, timeline = group.values, group.timeline
        if group.held:  # a running total that is held has no step
            values = np.where(group.held.is_held & self._is_counter, np.nan, values)
        inputs, warm = self.apply(values, timeline)
        timeline = timeline and replace(timeline, is_cold=~warm)
        return replace(group, values=inputs, timeline=timeline, is_complete=False)

    def apply(self, values: Floats, timeline: Timeline | None) -> tuple[Floats, Mask]:
        """The network's inputs, and which of the records had all the history that they need."""
        values, warm = values.copy(), np.ones(len(values), bool)
        for step in self._steps:
            warm &= step.apply(values, timeline)
        # Context only explains the other sensors, so a new extreme in it is no fault.
        return values if self._ranges is None else values.clip(*self._ranges), warm


class _Differencing:
    """Replaces each running total by its step. It is missing unless it covers one period."""

    def __init__(self, plan: Conditioning, sensors: Sequence[str], prefix: str) -> None:
        self._places = [sensors.index(name) for name in plan.counters]
        self._longest_pause = SKIPPED_PERIODS * (plan.period or np.inf)
        self._shortest_pause = plan.period or 0  # of a row that does not advance the state
        self.state = [StateArray(f"{prefix}totals", (len(self._places),))]

    def apply(self, values: Floats, timeline: Timeline | None) -> bool:
        totals, steps = values[:, self._places], np.array(np.nan)
        if timeline:
            steps = totals - timeline.runs.advance_last(totals, timeline.history[self.state[0]])
            is_unknown = (timeline.pauses > self._longest_pause) | (timeline.ages == 0)
            if timeline.runs.moves is not None:
                is_unknown |= ~timeline.runs.moves & (timeline.pauses < self._shortest_pause)
            steps[(steps < 0) | is_unknown[:, None]] = np.nan
        values[:, self._places] = steps
        return True


class _Centring:
    """Centres each asset on the mean of its own first records."""

    def __init__(self, plan: AssetBaseline, sensors: Sequence[str], counters: object) -> None:
        self._plan = plan
        # An asset's first records never come again, so models that agree on these share the state.
        key = state_key((sensors, counters, plan.records))
        self.state = [StateArray(f"{key}:{name}", (len(sensors),)) for name in ("sums", "counts")]

    def apply(self, values: Floats, timeline: Timeline | None) -> Mask:
        plan, level, reach = self._plan, np.array(self._plan.level), np.array(self._plan.reach)
        alone = level + (values - level) * plan.shrink
        if timeline is None:
            values[:] = alone
            return np.zeros(len(values), bool)
        if timeline.by_asset:  # an asset's two lines share its baseline
            (order, runs), own = timeline.by_asset, values[timeline.by_asset[0]]
            is_warm = self.apply(own, replace(timeline, runs=runs, by_asset=None))
            values[order] = own
            return is_warm[np.argsort(order)]
        runs, (sums, seen) = timeline.runs, map(timeline.history.__getitem__, self.state)
        present = ~np.isnan(values)
        counts = np.minimum(runs.advance_sum(present * 1.0, seen), plan.records)
        early = present & (counts < plan.records)
        distances = np.where(early, (values - level).clip(-reach, reach), 0)
        # The state holds plain sums, which mean the same to a model with another level.
        sums[runs.slots] -= counts[runs.firsts] * level
        mean = runs.advance_sum(distances, sums) / np.maximum(counts, 1)
        sums[runs.slots] += np.minimum(seen[runs.slots], plan.records) * level
        # The mean of a few records is itself uncertain, so a distance from it counts for less.
        trust = np.sqrt((1 + 1 / plan.records) / (1 + 1 / np.maximum(counts, 1)))
        values[:] = np.where(counts > 0, level + (values - level - mean) * trust, alone)
        warm: Mask = counts.max(axis=1) > 0
        return warm


class _Detrending:
    """Subtracts a trailing baseline, along the directions in which the sensors drift."""

    def __init__(self, plan: Drift, sensors: Sequence[str], prefix: str) -> None:
        self._plan, self._places = plan, [sensors.index(name) for name in plan.sensors]
        self.state = [
            StateArray(f"{prefix}drift age", (), int),
            StateArray(f"{prefix}open bucket", (2, len(self._places))),  # sums and counts
            StateArray(f"{prefix}buckets", (BUCKETS, len(self._places))),
        ]

    def apply(self, values: Floats, timeline: Timeline | None) -> Mask:
        plan = self._plan
        directions, spread = np.array(plan.directions), np.array(plan.spread)
        scaled = (values[:, self._places] - plan.level) / spread
        baseline = self._baseline(scaled, timeline) if timeline else np.full_like(scaled, np.nan)
        unknown = np.isnan(baseline)
        warm: Mask = ~(unknown & ~np.isnan(scaled)).any(axis=1) & ~unknown.all(axis=1)
        # A missing sensor is taken to have drifted along with the others.
        steady = np.eye(len(spread)) * 1.0001 - directions.T @ directions
        here, there = (impute(x, steady) @ directions.T for x in (scaled, baseline))
        is_aside = ~warm & (timeline.is_aside if timeline else False)
        cold = here * plan.shrink
        cold[is_aside] = 0  # only the order of delivery left these with no baseline
        trend = here - plan.weight * np.where(warm[:, None], here - there, cold)
        change = trend @ directions
        change[is_aside] += (scaled - change)[is_aside] * (1 - ASIDE_WEIGHT)
        values[:, self._places] -= change * spread
        return warm

    def _baseline(self, values: Floats, timeline: Timeline) -> Floats:
        """For each record, the median of the means of its asset's last full buckets."""
        plan, runs = self._plan, timeline.runs
        ages, open_bucket, buckets = map(timeline.history.__getitem__, self.state)
        restarts = np.abs(timeline.pauses) > (plan.seconds or np.inf)
        moves = np.ones(len(values), bool) if runs.moves is None else runs.moves
        steps = np.where(moves, np.minimum(timeline.steps, plan.bucket), 0)
        full, within = np.divmod(runs.advance_count(restarts, ages, steps), plan.bucket)
        fills = within + steps >= plan.bucket
        # A piece is the part of a bucket that lies in this batch.
        starts_piece = runs.is_first | np.roll(fills, 1) | (restarts & moves)
        starts = np.flatnonzero(starts_piece)
        is_full = np.logical_or.reduceat(fills, starts)
        pieces = Runs(runs.slots[runs.run[starts]], is_full)

        present = ~np.isnan(values) & moves[:, None]
        totals = np.add.reduceat(np.stack([np.where(present, values, 0), present], 1), starts)
        totals[pieces.firsts] += open_bucket[runs.slots] * (within[runs.firsts] > 0)[:, None, None]
        open_bucket[runs.slots] = totals[pieces.lasts] * ~is_full[pieces.lasts, None, None]
        means = totals[:, 0] / np.where(totals[:, 1] > 0, totals[:, 1], np.nan)

        series, at = pieces.advance_window(means, buckets)
        lags = np.arange(1, BUCKETS + 1)
        recent = series[at[:, None] - lags]  # (pieces, buckets, sensors)
        recent[lags > full[starts, None]] = np.nan
        recent.sort(axis=1)  # NaN goes last
        known = np.sum(~np.isnan(recent), axis=1, keepdims=True)
        middle = np.take_along_axis(recent, np.concatenate([(known - 1) // 2, known // 2], 1), 1)
        medians = np.where(known[:, 0] >= MIN_BUCKETS, middle.mean(axis=1), np.nan)
        by_record: Floats = medians[np.cumsum(starts_piece) - 1]
        by_record[restarts] = np.nan
        return by_record
