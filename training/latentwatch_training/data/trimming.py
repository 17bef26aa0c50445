"""Find the faults that nobody labelled, so that they are neither learned nor calibrated on."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from latentwatch.batch import Floats, Ints, Mask
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.statistics import tamed, thinned, whitening

BULK, EDGE = 0.8, 0.94  # quantiles that faults are taken not to reach
CLEAN_SHARE = 2e-4  # of a clean history that is trimmed, at most, if its tail is a power law
NEAREST_CUT = 2.0  # times the score at the edge
NEIGHBOURS = 7  # rows, over which a lasting fault stands out though no single row does
MARGIN = 4  # rows on each side of a lasting fault, in which it grows and fades
ROUNDS = 3
# A few lone outliers harm a fit little, and often are the edge of normal. They spoil a threshold.
LONE_LENIENCY = 5.0
ROUTINE_DAYS, ROUTINE_SHARE = 4, 0.5
SLOT = 600  # seconds of the day


@dataclass(frozen=True)
class Period:
    asset: str
    first: int  # in the user's data, from 0
    last: int
    start: float  # seconds
    end: float
    rows: int


def find_faults(rows: TrainingRows, inputs: Floats, candidates: Mask) -> Mask:
    """By Hotelling's distance from the bulk of the rows, which is found by turns with them."""
    sample = thinned(inputs[candidates])
    low, high = np.quantile(sample, [1 - EDGE, EDGE], axis=0)
    # A sensor that nearly always stands still cannot tell a fault from a rare but normal state.
    moving = high - low > 1e-12 * np.abs(low)
    if not moving.any():
        return np.zeros(len(inputs), bool)
    scaled = (inputs[:, moving] - np.median(sample[:, moving], axis=0)) / (high - low)[moving] * 3
    bulk = tamed(thinned(scaled[candidates]))
    core = bulk
    for _ in range(ROUNDS):
        distances = _distances(bulk, core)
        core = bulk[distances <= np.quantile(distances, EDGE)]
    # The core is too tight to judge by, so it only clears the way for a second look.
    for _ in range(2):
        faulty = stand_out(rows, _distances(scaled, core), candidates, LONE_LENIENCY)
        core = thinned(scaled[candidates & ~faulty])
    return faulty


def stand_out(rows: TrainingRows, scores: Floats, candidates: Mask, leniency: float = 1) -> Mask:
    """The candidates that score far beyond what the tail of the others leads one to expect."""
    faulty = scores > _cut(scores[candidates]) * leniency
    if rows.in_order and len(scores) > 10 * NEIGHBOURS:
        order = rows.by_asset
        padded = np.pad(scores[order], NEIGHBOURS // 2, "reflect")
        around = np.median(sliding_window_view(padded, NEIGHBOURS), axis=1)
        lasting = around > _cut(around[candidates[order]])
        faulty[order] |= np.convolve(lasting, np.ones(2 * MARGIN + 1), "same") > 0
    return faulty & candidates & ~_routine(rows, faulty)


def _routine(rows: TrainingRows, odd: Mask) -> Mask:
    """What is odd at the same time on most days is a wash or a backup, and no fault."""
    timed = ~np.isnan(rows.seconds)
    slots = (np.where(timed, rows.seconds, 0) // SLOT).astype(int)

    def days(some: Mask) -> Ints:
        return np.bincount(
            np.unique(slots[some & timed]) % (86_400 // SLOT), minlength=86_400 // SLOT
        )

    routine = days(odd) >= np.maximum(ROUTINE_DAYS, ROUTINE_SHARE * days(timed))
    routine |= np.roll(routine, 1) | np.roll(routine, -1)
    # With a row or two a day, every row is at the same time of day.
    daily = routine[slots % len(routine)] & timed
    routine_rows: Mask = daily & (daily.mean() < 0.25)
    return routine_rows


def as_periods(rows: TrainingRows, faulty: Mask) -> list[Period]:
    """Runs of trimmed rows, longest first."""
    order = rows.by_asset
    places = np.flatnonzero(faulty[order])
    is_other_asset = np.diff(rows.slots[order[places]]) != 0
    apart = is_other_asset | (np.diff(places) > (MARGIN if rows.in_order else 0))
    periods = []
    for run in np.split(order[places], np.flatnonzero(apart) + 1) if len(places) else []:
        ends = run[[0, -1]]
        first, last = rows.numbers[ends].tolist()
        start, end = rows.seconds[ends].tolist()
        periods.append(Period(rows.assets[run[0]], first, last, start, end, len(run)))
    return sorted(periods, key=lambda period: -period.rows)


def _distances(values: Floats, reference: Floats) -> Floats:
    distances: Floats = np.square((values - reference.mean(axis=0)) @ whitening(reference)).sum(1)
    return distances


def _cut(scores: Floats) -> float:
    """A heavy tail that is natural shows in the bulk too, and so moves the cut far out."""
    bulk, edge = np.maximum(np.quantile(scores, [BULK, EDGE]), 1e-12)
    heaviness = np.log(edge / bulk) / np.log((1 - BULK) / (1 - EDGE))
    return float(edge * max(((1 - EDGE) / CLEAN_SHARE) ** min(heaviness, 10), NEAREST_CUT))
