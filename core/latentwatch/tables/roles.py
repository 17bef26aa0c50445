"""Infer the role of each column of a table, with the reason."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentwatch.batch import Floats
from latentwatch.columns import Columns
from latentwatch.formats.frame import require_columns
from latentwatch.formats.names import fold
from latentwatch.formats.series import as_numbers
from latentwatch.limits import MAX_NAME_LENGTH
from latentwatch.tables.time_column import time_column as find_time

SESSION_FEATURES = ("total_seconds", "offline_seconds", "sessions", "gap_variation")

_LABEL_NAME = re.compile(
    r"(is[_ ]?)?(anomaly|anomalous|outlier|label|class|faulty?|failure|change_?point)s?",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"([a-z]I[dD]|[_ ](id|Id|ID))$")
_MIN_EQUAL_STEPS = 0.95
_MIN_INDEX_ROWS = 20  # a shorter column with equal steps may be a sensor


@dataclass(frozen=True)
class Sensor:
    """Statistics of a column's finite readings."""

    count: int
    min: float
    max: float
    missing: int
    distinct: int


@dataclass(frozen=True)
class TableProfile:
    rows: int
    columns: Columns
    sensors: dict[str, Sensor]
    skipped: dict[str, str]  # name -> why it is not a sensor
    guessed: tuple[str, ...]  # the columns that were skipped by inference, not by request


def profile_table(
    table: pl.DataFrame,
    *,
    time_column: str | None = None,
    asset_column: str | None = None,
    label_column: str | None = None,
    tag_columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    missing_values: Sequence[float] = (),
    keep: Sequence[str] = (),
) -> TableProfile:
    if table.columns[:6] == ["time", "asset", *SESSION_FEATURES]:
        # This is the output of `sessions`, so the other columns are tags.
        kept = [name for name in table.columns[6:] if name not in (label_column, *ignore)]
        tag_columns = [*tag_columns, *kept]
    named = dict.fromkeys(ignore, "ignored, as asked") | dict.fromkeys(tag_columns, "a tag")
    given = {time_column: "the time", asset_column: "the asset", label_column: "the label"}
    named |= {name: role for name, role in given.items() if name is not None}
    require_columns(table, [*named, *keep])

    free = [table[name] for name in table.columns if name not in named]
    time_column = time_column or find_time(pl.DataFrame(free))
    asset_column = asset_column or next((c.name for c in free if fold(c.name) == "asset"), None)
    roles = {time_column: "the time", asset_column: "the asset"}
    named |= {name: role for name, role in roles.items() if name is not None}
    sensors, guessed = {}, {}
    for column in (column for column in free if column.name not in named):
        found = _profile_column(column, missing_values, column.name in keep)
        if isinstance(found, Sensor):
            sensors[column.name] = found
        else:
            guessed[column.name] = found
    tags = tuple(tag for tag in dict.fromkeys(tag_columns) if tag not in ("asset", "time", "id"))
    columns = Columns(
        sensors=tuple(sensors),
        asset_column=asset_column,
        time_column=time_column,
        missing_values=tuple(map(float, missing_values)),
        tag_columns=tags,
    )
    return TableProfile(len(table), columns, sensors, named | guessed, tuple(guessed))


def _profile_column(column: pl.Series, missing_values: Sequence[float], kept: bool) -> Sensor | str:
    """The column's statistics, or the reason why it is not a sensor."""
    if fold(column.name) in ("id", "asset", "time"):
        return f"the record's {fold(column.name)}"
    if column.dtype.is_temporal():
        return "holds times"
    values, is_text = as_numbers(column)
    finite = values.filter(values.is_finite()).to_numpy()
    finite = finite[~np.isin(finite, missing_values)] if missing_values else finite
    if 2 * len(finite) < len(column) or not len(finite):
        if is_text.sum() > len(finite):
            return f"text, such as {reprlib.repr(str(column.filter(is_text)[0]))}"
        return f"mostly empty: {len(finite):,} of {len(column):,} rows hold a number"
    missing, distinct = len(column) - len(finite), pl.Series(finite).n_unique()
    sensor = Sensor(len(finite), float(finite.min()), float(finite.max()), missing, distinct)
    if kept:
        return sensor
    if _LABEL_NAME.fullmatch(column.name) and _are_whole(finite):
        return "looks like a label; with --label-column, the rows it marks stay out of training"
    if _IDENTIFIER.search(column.name) and _are_whole(finite):
        return "looks like an identifier; name it with --asset-column or --tag-column to keep it"
    if len(finite) >= _MIN_INDEX_ROWS and _is_row_index(finite):
        return "counts the rows"
    if len(column.name) > MAX_NAME_LENGTH:
        return f"its name is over {MAX_NAME_LENGTH} characters long"
    return sensor


def _are_whole(values: Floats) -> bool:
    return bool(np.all(values == values.round()))


def _is_row_index(values: Floats) -> bool:
    """Whether the values rise by a constant whole step, apart from restarts and dropped rows."""
    steps = np.diff(values)
    step = np.median(steps)
    share = np.mean(np.isclose(steps, step, rtol=1e-6, atol=0))
    return bool(step > 0 and step.is_integer() and share >= _MIN_EQUAL_STEPS)
