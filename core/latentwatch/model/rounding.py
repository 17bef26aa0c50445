"""Find readings that have fewer digits than those of training, and how far off each may be.

Rounding breaks tight relations between sensors, and would flag every row. One round reading may be
chance, so it counts only if the last few were round too, or many others in its row are.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats, Mask
from latentwatch.model.manifest import Manifest, Resolution
from latentwatch.model.timeline import Group, Timeline
from latentwatch.runs import Runs
from latentwatch.state import StateArray

IN_A_ROW = 5  # round readings of one sensor
PROOF = 8  # changes from one round reading to another. Until then, it may be stuck on one
DIGITS = 3  # significant ones. Any coarser rounding needs that proof
FLOAT32 = 1.2e-7  # a round number that was sent as one is off by up to this share
_MISSING = 127  # in place of the digits that a reading has lost


class Rounding:
    def __init__(self, manifest: Manifest, plan: Resolution, prefix: str) -> None:
        self._places = np.array(plan.places)
        self._names = [manifest.sensors[place] for place in plan.places]
        self._plan, self._step, self._largest = plan, np.array(plan.step), np.array(plan.largest)
        self._surprise = np.array(plan.surprise, np.float32)
        by_digits = digits_step(self._largest)
        by_spread = np.maximum(np.array(manifest.scale)[self._places], by_digits)
        self._most, self._most_if_proven = (
            np.floor(np.log10(x / self._step) + 1.001).clip(1).astype(np.int8)
            for x in (by_digits, by_spread)
        )
        width = len(self._places)
        self.state = [
            StateArray(f"{prefix}lost digits", (IN_A_ROW - 1, width), np.int8),
            StateArray(f"{prefix}round readings", (width,), np.float32),
            StateArray(f"{prefix}round changes", (width,), np.int32),
        ]

    def add_reach(self, group: Group) -> Group:
        """Widen the group's reach by half of each rounded reading's step."""
        values = group.values.take(self._places, axis=1)
        is_round = is_multiple(values, self._step, self._largest)
        if not (group.timeline or is_round.any()):
            return group
        own = self._lost_digits(values, is_round)
        is_surprising = is_round.astype(np.float32) @ self._surprise > self._plan.usual_surprise
        digits = own * is_surprising[:, None]
        most, rounded = self._most, {}
        if group.timeline:
            own[np.isnan(values)] = _MISSING
            lasting = self._lasting(own, group.timeline)
            np.copyto(digits, lasting, where=lasting > 0)
            is_proven = self._proven(values, lasting > 0, group.timeline)
            if is_proven.any():
                most = np.where(is_proven, self._most_if_proven, most)
                counts = zip(self._names, is_proven.sum(axis=0).tolist(), strict=True)
                rounded = {name: count for name, count in counts if count}
        if not digits.any():
            return group
        digits, reach = np.minimum(digits, most), np.zeros(group.values.shape)
        reach[:, self._places] = (digits > 0) * self._step * 10.0 ** (digits - 1) / 2
        reach = reach if group.reach is None else np.maximum(reach, group.reach)
        return replace(group, reach=reach, is_complete=False, rounded=rounded)

    def _lost_digits(self, values: Floats, is_round: Mask) -> NDArray[np.int8]:
        """0 for a fine reading, 1 for a multiple of the step, 2 for one of ten steps, and so on."""
        digits = is_round.astype(np.int8)
        rows, places = np.divmod(np.flatnonzero(is_round), values.shape[1])
        for lost in range(2, self._most_if_proven.max() + 1 if len(rows) else 0):
            steps = self._step[places] * 10.0 ** (lost - 1)
            kept = is_multiple(values[rows, places], steps, self._largest[places])
            rows, places = rows[kept], places[kept]
            digits[rows, places] = lost
        return digits

    def _lasting(self, digits: NDArray[np.int8], timeline: Timeline) -> NDArray[np.int8]:
        """The fewest digits that each sensor has lost in its last few readings."""
        series, at = timeline.runs.advance_window(digits, timeline.history[self.state[0]])
        for lag in range(1, IN_A_ROW):
            digits = np.minimum(digits, series.take(at - lag, axis=0))
        digits[digits == _MISSING] = 0
        return digits

    def _proven(self, values: Floats, is_round: Mask, timeline: Timeline) -> Mask:
        runs, (last, counts) = timeline.runs, map(timeline.history.__getitem__, self.state[1:])
        is_proven = np.zeros(values.shape, bool)
        if is_round.any() or counts[runs.slots].any():
            some = np.flatnonzero(is_round.any(axis=0) | counts[runs.slots].any(axis=0))
            cells, own = np.ix_(runs.slots, some), Runs(runs.run, runs.moves)
            readings = np.where(is_round[:, some], values[:, some], 0).astype(np.float32)
            earlier, changes = last[cells], counts[cells]
            has_changed = np.abs(readings - own.advance_last(readings, earlier)) > 0
            has_changed &= is_round[:, some]
            is_proven[:, some] = own.advance_count(~is_round[:, some], changes, has_changed) > PROOF
            last[cells], counts[cells] = earlier, np.minimum(changes, PROOF + 1)
        return is_proven & is_round


def is_multiple(values: Floats, steps: Floats, largest: Floats) -> Mask:
    quotients = values / steps
    quotients -= np.rint(quotients)
    found: Mask = np.abs(quotients, out=quotients) <= FLOAT32 * largest / steps
    return found


def digits_step(largest: Floats) -> Floats:
    """The step of readings that are rounded to `DIGITS` significant digits."""
    steps: Floats = 10.0 ** (np.floor(np.log10(largest)) + 1 - DIGITS)
    return steps
