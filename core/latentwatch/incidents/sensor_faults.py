"""Incidents for missing and stuck sensors. Only every few records are sampled, which is cheaper."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentwatch.batch import Floats, Ints, Mask
from latentwatch.incidents.episodes import Change, Episodes, SortedScores
from latentwatch.incidents.types import Kind
from latentwatch.model.manifest import SAMPLED_EVERY, Manifest
from latentwatch.runs import Runs
from latentwatch.state import StateArray, state_key

MISSING_ROWS = 22  # in a row


class SensorFaults:
    def __init__(self, manifest: Manifest) -> None:
        self._sensors = sensors = manifest.sensors
        self._stuck_after = np.array([samples or 2**31 for samples in manifest.stuck_looks])
        key = state_key(sensors)
        self.state = (
            StateArray("records", (), int),
            StateArray(f"{key}:look", (len(sensors),)),  # the last sample
            StateArray(f"{key}:same", (len(sensors),), np.int32),  # equal samples in a row
            StateArray(f"{key}:gap", (len(sensors),), np.int32),  # rows since the last reading
        )

    def track(self, batch: SortedScores, episodes: Episodes) -> Iterator[Change]:
        records, last, counts, gap = map(episodes.history.__getitem__, self.state)
        steps = batch.steps[batch.rows]
        ages = batch.runs.advance_count(np.zeros(len(steps), bool), records, steps)
        places = np.flatnonzero(ages % SAMPLED_EVERY < steps)
        if not gap[slots := batch.runs.slots].all():  # a checkpoint of 0.1.0 has only samples
            sampled = np.isnan(last[slots]) * counts[slots] * SAMPLED_EVERY
            gap[slots] = np.where(gap[slots], gap[slots], sampled)
        missing_for = _advance_gaps(batch, gap, places)
        if not len(places):
            return
        rows, runs = batch.rows[places], Runs(batch.runs.slots[batch.runs.run[places]])
        samples = batch.scores.batch.values[rows]
        repeats = advance_repeats(samples, runs, last, counts)
        any_open = (episodes.is_open(runs, "missing") | episodes.is_open(runs, "stuck")).any()
        if not (any_open or repeats.any()):
            return
        gaps = np.isnan(samples)
        held = batch.aligned.held  # a held value is not stuck, and the feed judges it
        is_sent = ~gaps & ~held.is_held[rows] if held else ~gaps
        faults: dict[Kind, Mask] = {
            "missing": missing_for >= MISSING_ROWS,
            "stuck": is_sent & (repeats >= self._stuck_after),
        }
        for kind, faulty in faults.items():
            differs = (faulty != np.roll(faulty, 1, axis=0)).any(axis=1) & ~runs.is_first
            starts = runs.is_first & (faulty.any(axis=1) | episodes.is_open(runs, kind)[runs.run])
            for sample in np.flatnonzero(differs | starts).tolist():
                sensors = list(compress(self._sensors, faulty[sample].tolist()))
                yield from _update(batch, rows.item(sample), episodes, kind, sensors)


def _advance_gaps(batch: SortedScores, counts: NDArray[Any], places: Ints) -> Ints:
    """For each cell of the rows at `places`, for how many rows it has been missing."""
    runs, readings = batch.runs, batch.scores.batch
    found, own = np.zeros((len(places), counts.shape[1]), np.intp), counts[runs.slots]
    counts[runs.slots] = 1
    if not readings.is_complete:
        gaps = np.isnan(readings.values)[batch.rows]
        state = own[:, some := np.flatnonzero(gaps.any(axis=0))]
        found[:, some] = Runs(runs.run).advance_count(~gaps[:, some], state)[places]
        counts[runs.slots[:, None], some] = state
    return found


def advance_repeats(samples: Floats, runs: Runs, last: Floats, counts: NDArray[Any]) -> Ints:
    """For each cell, how many samples in a row before it were equal. NaN equals NaN."""
    previous = runs.advance_last(samples, last)
    same: Mask = (samples == previous) | (np.isnan(samples) & np.isnan(previous))
    # Few sensors repeat at all, and only those need counting.
    some, found = np.flatnonzero(same.any(axis=0)), np.zeros(samples.shape, np.intp)
    own = counts[runs.slots]
    counts[runs.slots] = 1
    if len(some):
        state = own[:, some]
        found[:, some] = Runs(runs.run).advance_count(~same[:, some], state)
        counts[runs.slots[:, None], some] = state
    return found


def _update(
    batch: SortedScores, row: int, episodes: Episodes, kind: Kind, faulty: list[str]
) -> Iterator[Change]:
    """An asset's faulty sensors share one incident, since a frozen logger is one fault."""
    episode = episodes.get(batch.assets[row], kind)
    if episode and not faulty:
        episode.ended = batch.seconds.item(row)
        yield episodes.change(batch, row, episode, "closed")
    elif faulty and not (episode and set(faulty) <= set(episode.sensors)):
        episode = episode or episodes.begin(batch, row, kind)
        episode.sensors = list(dict.fromkeys(episode.sensors + faulty))
        yield episodes.change(batch, row, episode, "realarmed" if episode.entries else "opened")
