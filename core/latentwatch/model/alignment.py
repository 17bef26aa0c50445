"""The align stage: put each usable record after its asset's earlier ones."""

from dataclasses import dataclass

import numpy as np

from latentwatch.batch import Batch, Floats, Ints, Mask
from latentwatch.model.manifest import Manifest
from latentwatch.model.state import History, StateArray
from latentwatch.runs import Runs, by_slot

BROKEN_SPREADS = 1e15  # further than this from its centre, a reading's square may overflow


@dataclass(frozen=True, slots=True)
class Timeline:
    """Where each of some records, sorted by asset, stands among its asset's records."""

    history: History
    runs: Runs
    pauses: Floats  # seconds since the asset's previous record; NaN if unknown
    ages: Ints  # the asset's records since its last gap


@dataclass(frozen=True, slots=True)
class Group:
    """Rows of a batch that are scored together: those with history, or those without."""

    rows: Ints | slice
    values: Floats
    timeline: Timeline | None
    is_complete: bool  # known to hold no NaN


class AssetClock:
    """Keeps each asset's last time, and counts its records since the last gap."""

    def __init__(self, max_gap: float | None, prefix: str = "") -> None:
        self._max_gap = max_gap or np.inf
        self.state = StateArray(f"{prefix}time"), StateArray(f"{prefix}age", (), int)

    def advance(self, history: History, slots: Ints, seconds: Floats) -> Timeline:
        runs, (last_time, age) = Runs(slots), self.state
        pauses = seconds - runs.advance_last(seconds, history[last_time])
        is_gap = (pauses < 0) | (pauses > self._max_gap)
        return Timeline(history, runs, pauses, runs.advance_count(is_gap, history[age]))


class ValidRange:
    """A reading outside this range, such as infinity, is *broken*."""

    def __init__(self, manifest: Manifest) -> None:
        centre, reach = np.array(manifest.centre), BROKEN_SPREADS * np.array(manifest.scale)
        reach[[manifest.sensors.index(name) for name in manifest.conditioning.counters]] = np.inf
        reach = np.minimum(reach, np.finfo(np.float32).max)
        self._lowest, self._highest = centre - reach, centre + reach
        self._shared = self._lowest.max(), self._highest.min()

    def broken(self, values: Floats) -> Mask:
        broken: Mask = (values <= self._lowest) | (values >= self._highest)
        return broken

    def holds_all(self, values: Floats) -> bool:
        """Whether no reading is missing or broken. The range that all sensors share is quicker."""
        low, high = self._shared
        if values.min(initial=high) > low and values.max(initial=low) < high:
            return True
        return bool(((values > self._lowest) & (values < self._highest)).all())


class Aligner:
    def __init__(self, manifest: Manifest, prefix: str, max_assets: int) -> None:
        self.max_assets = max_assets
        self._range, self._is_fleet = ValidRange(manifest), manifest.conditioning.fleet
        self._clock = AssetClock(manifest.conditioning.max_gap, prefix)
        self.state = self._clock.state

    def align(
        self,
        batch: Batch,
        history: History | None,
        seconds: Floats | None,
        newest_first: bool = False,
    ) -> list[Group]:
        """With no `history` or `seconds`, each record stands alone.

        Rejected and broken records are in no group. They must reach neither the history nor the
        graph, where the effect of NaN and infinity differs by device.
        """
        values = np.ascontiguousarray(batch.values)
        is_complete = not batch.rejected and self._range.holds_all(values)
        if is_complete and history is None:
            return [Group(slice(None), values, None, True)] if len(values) else []
        rows = np.arange(len(values))
        if not is_complete:
            is_usable = np.logical_not(self._range.broken(values).any(axis=1))
            is_usable[list(batch.rejected)] = False
            rows = rows[is_usable]

        def group(rows: Ints, timeline: Timeline | None) -> Group:
            return Group(rows, values.take(rows, axis=0), timeline, is_complete)

        if history is None or seconds is None:
            return [group(rows, None)] if len(rows) else []
        slots = history.assign_slots(batch.assets(), self.max_assets)
        if self._is_fleet:  # a record with no asset could be from any of the fleet's
            slots[slots == history.slot("")] = -1
        rows = by_slot(rows[::-1] if newest_first else rows, slots)
        alone, known = np.split(rows, [np.searchsorted(slots[rows], 0)])
        groups = [group(alone, None)] if len(alone) else []
        if len(known):
            groups.append(group(known, self._clock.advance(history, slots[known], seconds[known])))
        return groups
