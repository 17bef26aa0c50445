"""The normal rows in three folds, so that each row can both train and calibrate.

A fold is one third of the time, so that its held-out rows show how much a new period differs.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from latentwatch.batch import Floats, Ints, Mask, Singles
from latentwatch.feeds.types import Rate
from latentwatch.model.auto_score import MAX_SCALED
from latentwatch.model.timeline import LineClock, Timeline
from latentwatch.runs import Runs
from latentwatch.state import History
from latentwatch_training.data.rows import TrainingRows
from latentwatch_training.data.splits import Splits

FOLDS = 3
MAX_ROWS, MAX_VALUES = 200_000, 6_000_000  # a longer history is sampled
STRETCH = 500  # rows that the sample keeps together


@dataclass(frozen=True)
class Folds:
    """The arrays are by row. The rows are sorted by asset, and then as they came."""

    rows: Ints  # of the training rows
    positions: Ints  # among all rows in that order. A step of more than one is a break
    assets: Ints
    seconds: Floats
    scaled: Singles
    numbers: Ints  # of each row's fold
    range: Singles  # the lowest and highest scaled reading, also of rows outside the sample

    @classmethod
    def of(cls, rows: TrainingRows, inputs: Floats, normal: Mask, splits: Splits) -> Self:
        def scaled(values: Floats) -> Singles:
            centred = (values - splits.centre) / splits.scale
            return centred.clip(-MAX_SCALED, MAX_SCALED).astype(np.float32)

        positions = np.flatnonzero(normal[rows.by_asset])
        most = min(MAX_ROWS, max(MAX_VALUES // inputs.shape[1], 20 * STRETCH))
        stretches = np.arange(len(positions)) // STRETCH
        chosen = np.random.default_rng(0).permutation(stretches[-1] + 1)[: most // STRETCH]
        positions = positions[np.isin(stretches, chosen)]
        own, among = rows.by_asset[positions], normal[:, None]
        order = np.concatenate([splits.fitted, splits.held_out])  # by time, or else at random
        order, numbers = order[np.isin(order, own)], np.zeros(len(inputs), np.intp)
        numbers[order] = np.arange(len(order)) * FOLDS // len(order)
        ends = (
            inputs.min(0, where=among, initial=np.inf),
            inputs.max(0, where=among, initial=-np.inf),
        )
        columns = rows.slots[own], rows.seconds[own], scaled(inputs[own]), numbers[own]
        return cls(own, positions, *columns, scaled(np.array(ends)))

    def without(self, dropped: Mask) -> Self:
        columns = {name: x[~dropped] for name, x in vars(self).items() if name != "range"}
        return replace(self, **columns)

    def periods(self) -> list[Mask]:
        return [self.numbers == fold for fold in range(FOLDS)]

    def timeline(self, rate: Rate) -> Timeline:
        """With a new history, in which each unbroken run of rows is an asset of its own."""
        breaks = (np.diff(self.positions, prepend=0) != 1) | (np.diff(self.assets, prepend=0) != 0)
        slots = np.cumsum(breaks) - breaks[0]
        history = History.of(list(map(str, range(slots[-1] + 1))))
        return LineClock(rate).advance(
            history, Runs(slots), self.seconds, np.ones_like(slots), False
        )
