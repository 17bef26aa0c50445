"""Choose the healthy period: from, until, what to exclude, and each asset's first rows."""

import numpy as np

from latentwatch.batch import Floats, Ints
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import to_seconds
from latentwatch.model.state import number_assets
from latentwatch.runs import Runs
from latentwatch_training.recipe import Recipe


def healthy_period(rows: Ints, assets: list[str], seconds: Floats, recipe: Recipe) -> Ints:
    if recipe.start is not None or recipe.until is not None or recipe.exclude:
        if np.isnan(seconds).all():
            raise LatentwatchError("a period needs times; name their column with --time-column")
        kept = within(seconds, (recipe.start, recipe.until))
        for period in recipe.exclude:
            kept &= ~within(seconds, period)
        rows = rows[kept[rows]]
    if recipe.first and len(rows):
        slots = number_assets(assets)[rows]
        order = np.argsort(slots, kind="stable")
        runs = Runs(slots[order])
        rows = rows[np.sort(order[np.arange(len(rows)) - runs.firsts[runs.run] < recipe.first])]
    if not len(rows):
        raise LatentwatchError("no row lies in the chosen period; check --from, --until, --exclude")
    return rows


def within(seconds: Floats, period: object) -> np.typing.NDArray[np.bool_]:
    """Which times are in the period. Ends are inclusive and optional; a date covers its day."""
    ends = period.split("..") if isinstance(period, str) else period
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise LatentwatchError(f"write a period as FROM..UNTIL, not {period!r}")
    start, until = (str("" if end is None else end).strip() for end in ends)
    first, last = _parse_time(start or "-1e10"), _parse_time(until or "9e10")
    if len(until) == len("2026-01-31") and until.count("-") == 2:
        last += 86_400 - 1e-6
    if last < first:
        raise LatentwatchError(f"the period from {start} until {until} ends before it starts")
    return (seconds >= first) & (seconds <= last)


def _parse_time(text: str) -> float:
    [seconds] = to_seconds([text])
    if np.isnan(seconds):
        raise LatentwatchError(f"cannot read the time {text!r}; write it as 2026-01-31 08:00")
    return float(seconds)
