"""Choose the healthy period: from, until, what to exclude, and each asset's first rows."""

import numpy as np

from latentwatch.batch import Floats, Ints
from latentwatch.errors import LatentwatchError
from latentwatch.formats.timestamps import meanings
from latentwatch.runs import Runs
from latentwatch.state import number_assets
from latentwatch_training.recipe import Recipe


def healthy_period(rows: Ints, assets: list[str], seconds: Floats, recipe: Recipe) -> Ints:
    if recipe.start is not None or recipe.until is not None or recipe.exclude:
        if np.isnan(seconds).all():
            raise LatentwatchError("a period needs times; name their column with --time-column")
        kept = within(seconds, (recipe.start, recipe.until), recipe.time_zone)
        for period in recipe.exclude:
            kept &= ~within(seconds, period, recipe.time_zone)
        rows = rows[kept[rows]]
    if recipe.first and len(rows):
        slots = number_assets(assets)[rows]
        order = np.argsort(slots, kind="stable")
        runs = Runs(slots[order])
        rows = rows[np.sort(order[np.arange(len(rows)) - runs.firsts[runs.run] < recipe.first])]
    if not len(rows):
        raise LatentwatchError("no row lies in the chosen period; check --from, --until, --exclude")
    return rows


def within(seconds: Floats, period: object, zone: str | None) -> np.typing.NDArray[np.bool_]:
    """Which times are in the period. Ends are inclusive and optional; a date covers its day."""
    ends = period.split("..") if isinstance(period, str) else period
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise LatentwatchError(f"write a period as FROM..UNTIL, not {period!r}")
    start, until = (str("" if end is None else end).strip() for end in ends)
    first, last = _meanings(start or "-1e10", zone)[0], _meanings(until or "9e10", zone)[1]
    if len(until) == len("2026-01-31") and until.count("-") == 2:
        last = _meanings(f"{until} 23:59:59.999999", zone)[1]
    if last < first:
        raise LatentwatchError(f"the period from {start} until {until} ends before it starts")
    return (seconds >= first) & (seconds <= last)


def _meanings(text: str, zone: str | None) -> tuple[float, float]:
    [earliest], [latest] = meanings([text], None, zone)
    if np.isnan(earliest):
        raise LatentwatchError(f"cannot read the time {text!r}; write it as 2026-01-31 08:00")
    return earliest, latest
