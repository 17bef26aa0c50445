"""Choose the rows and columns to learn from, and account for all that is left out."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from latentwatch.batch import Floats
from latentwatch.errors import LatentwatchError, listing
from latentwatch.survey import Survey, survey
from latentwatch.tables import numbers, readings
from latentwatch.times import read_times
from latentwatch_training.recipe import Recipe

FEWEST_ROWS = 30

_NORMAL_WORDS = ("normal", "ok", "good", "healthy", "no", "n")


@dataclass(frozen=True)
class Rows:
    survey: Survey
    normal: Floats  # (rows, sensors), oldest first if `in_time_order`
    anomalies: Floats  # those that the label column marks
    in_time_order: bool
    notices: list[str]


def select_rows(table: pl.DataFrame, recipe: Recipe) -> Rows:
    found = survey(
        table,
        time_column=recipe.time_column,
        asset_column=recipe.asset_column,
        label_column=recipe.label_column,
        tag_columns=recipe.tag_columns,
        ignore=recipe.ignore,
    )
    _check_sensors(found, recipe)
    notices = [f"Left out {name!r}: {found.skipped[name]}." for name in found.guessed]

    batch = readings(table, found.columns.sensors)
    usable = (np.abs(batch.values) < np.finfo(np.float32).max).all(axis=1)
    if not usable.all():
        first = int(usable.argmin())
        reason = batch.rejected.get(first, "a reading is infinite or beyond 3e38")
        notices.append(
            f"Left out {np.sum(~usable):,} of {len(table):,} rows that lack a usable number. "
            f"The first is data row {first + 1:,}: {reason}."
        )
    marked = np.zeros(len(table), bool)
    if recipe.label_column:
        marked = _marked(table[recipe.label_column])
        notices.append(f"Left out {marked.sum():,} rows that {recipe.label_column!r} marks.")

    order = np.arange(len(table))
    if time_column := found.columns.time_column:
        times = read_times(table[time_column])
        if times is None:
            notices.append(
                f"{time_column!r} is neither ISO 8601 nor a number, so the rows' order is "
                "taken as their order in time."
            )
        else:
            order = np.argsort(times.to_physical().to_numpy(), kind="stable")
    normal = batch.values[order[(usable & ~marked)[order]]]
    if len(normal) < FEWEST_ROWS:
        raise LatentwatchError(
            f"only {len(normal)} rows can be trained on; give at least {FEWEST_ROWS}. "
            + " ".join(notices[len(found.guessed) :])
        )
    if not np.ptp(normal, axis=0).any():
        raise LatentwatchError("every sensor is constant; give data in which the readings vary")
    return Rows(found, normal, batch.values[usable & marked], time_column is not None, notices)


def _check_sensors(found: Survey, recipe: Recipe) -> None:
    sensors = found.columns.sensors
    if len(sensors) < 2:
        reasons = [f"{name!r}: {reason}" for name, reason in list(found.skipped.items())[:5]]
        raise LatentwatchError(
            f"a model learns how sensors relate, so it needs at least two; the data has "
            f"{listing(sensors) or 'none'}" + (f" (left out {'; '.join(reasons)})" * bool(reasons))
        )
    if "body" in (*sensors, *(name for names in found.columns.meta.values() for name in names)):
        raise LatentwatchError("'body' names a stream entry's JSON; rename or --ignore that column")
    if recipe.shape and math.prod(recipe.shape) != len(sensors):
        raise LatentwatchError(
            f"the shape holds {math.prod(recipe.shape)} values, but the data has "
            f"{len(sensors)} sensors; correct --shape, or --ignore the other columns"
        )


def _marked(label: pl.Series) -> NDArray[np.bool_]:
    """Zero, false, blank and words such as "normal" mark a normal row."""
    values, is_text = numbers(label)
    marked = values.fill_nan(0) != 0
    if is_text.any():
        words = label.cast(pl.String).str.strip_chars().str.to_lowercase()
        marked |= is_text & ~words.is_in(_NORMAL_WORDS).fill_null(True)
    return marked.to_numpy()
