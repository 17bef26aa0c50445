"""Select the training rows and columns, and report what is left out."""

import math
import reprlib
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
import polars as pl

from latentwatch.batch import Floats, Ints, Mask, asset_names
from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.frame import meta_columns, seconds, to_batch
from latentwatch.formats.series import as_numbers, as_scalars
from latentwatch.state import number_assets
from latentwatch.tables.order import with_offsets
from latentwatch.tables.reader import Reader
from latentwatch.tables.roles import TableProfile, profile_table
from latentwatch.tables.series_times import SeriesTimes
from latentwatch.tables.sources import as_table, paths_in
from latentwatch_training.data.period import healthy_period
from latentwatch_training.recipe import Recipe

MIN_ROWS = 30

_NORMAL_WORDS = ("normal", "ok", "good", "healthy", "no", "n")


@dataclass(frozen=True)
class TrainingRows:
    """The rows of the healthy period, in the order in which a service would receive them."""

    profile: TableProfile
    values: Floats  # (rows, sensors), with NaN for missing readings
    assets: list[str]
    seconds: Floats  # NaN where unknown
    numbers: Ints  # in the user's data, from 0
    marked: Mask  # by the label column
    in_order: bool  # whether the rows are a time series
    notices: list[str]

    @cached_property
    def slots(self) -> Ints:
        return number_assets(self.assets)

    @cached_property
    def by_asset(self) -> Ints:
        return np.argsort(self.slots, kind="stable")

    @cached_property
    def by_time(self) -> Ints:
        return np.argsort(self.seconds, kind="stable")

    @cached_property
    def pauses(self) -> Floats:
        """The positive intervals, in seconds, between consecutive rows of an asset."""
        pauses = np.diff(self.seconds[self.by_asset])
        forward: Floats = pauses[(np.diff(self.slots[self.by_asset]) == 0) & (pauses > 0)]
        return forward


def select_rows(data: object, recipe: Recipe) -> TrainingRows:
    reader = Reader(recipe.columns, recipe.date_order)
    table = reader.read(paths) if (paths := paths_in(data)) else reader.read_frame(as_table(data))
    time_format = {
        "clock_column": reader.clock_column or recipe.clock_column,
        "date_order": reader.order_found or recipe.date_order,
        "time_zone": recipe.time_zone,
    }

    def profile_rows(table: pl.DataFrame) -> TableProfile:
        found = profile_table(
            table,
            time_column=recipe.time_column or reader.long_time,
            asset_column=recipe.asset_column,
            label_column=recipe.label_column,
            tag_columns=recipe.tag_columns,
            ignore=recipe.ignore,
            missing_values=recipe.missing_values,
            keep=(*recipe.sensors, *recipe.context, *recipe.counters),
        )
        return replace(found, columns=msgspec.structs.replace(found.columns, **time_format))

    found = profile_rows(table)
    columns = found.columns
    asset_column = meta_columns(table, columns).get("asset")
    assets = asset_names(None if asset_column is None else as_scalars(asset_column), len(table))
    times = seconds(with_offsets(table, SeriesTimes(columns)), columns)
    numbers = _row_order(assets, times)
    numbers = healthy_period(numbers, assets, times, recipe)
    notices = []
    if len(numbers) < len(table):
        notices.append(f"Kept the {len(numbers):,} of {len(table):,} rows in the chosen period.")
        found = profile_rows(table[numbers])
    if columns.time_column and np.isnan(times).all():
        notices.append(
            f"The times in {columns.time_column!r} cannot be read; the row order is used."
        )
    _check_sensors(found, recipe)
    notices += [f"Left out {name!r}: {found.skipped[name]}." for name in found.guessed]

    batch = to_batch(table, found.columns, ())
    usable: Mask = np.fmax.reduce(np.abs(batch.values), axis=1) < np.finfo(np.float32).max
    usable[list(batch.rejected)] = False
    if len(unusable := numbers[~usable[numbers]]):
        first = int(unusable.min())
        reason = batch.rejected.get(first, "a reading is infinite or beyond 3e38")
        notices.append(
            f"Left out {len(unusable):,} unusable rows. "
            f"The first is data row {first + 1:,}: {reason}."
        )
    numbers = numbers[usable[numbers]]
    values = batch.values[numbers]
    if (gaps := np.isnan(values).sum(axis=0)).any():
        name = found.columns.sensors[gaps.argmax()]
        text = table[name].filter(as_numbers(table[name])[1])
        example = f" (such as {reprlib.repr(text[0])})" if len(text) else ""
        notices.append(
            f"Estimated {gaps.sum():,} missing readings from the others, "
            f"most of them in {name!r}{example}."
        )
    marked = np.zeros(len(numbers), bool)
    if recipe.label_column:
        marked = _marked(table[recipe.label_column])[numbers]
        notices.append(f"Left out {marked.sum():,} rows that {recipe.label_column!r} marks.")
    if (count := np.sum(~marked)) < MIN_ROWS:
        shortage = f"only {count} rows can be trained on; give at least {MIN_ROWS}."
        raise LatentwatchError(" ".join([shortage, *notices[-2:]]))
    if not (np.fmax.reduce(values[~marked]) > np.fmin.reduce(values[~marked])).any():
        raise LatentwatchError("every sensor is constant; give data in which the readings vary")
    in_order = bool(columns.time_column or recipe.asset_baseline or recipe.counters)
    own_assets = [assets[number] for number in numbers.tolist()]
    return TrainingRows(
        found, values, own_assets, times[numbers], numbers, marked, in_order, notices
    )


def _row_order(assets: list[str], times: Floats) -> Ints:
    """Keep the file's order, which separates runs. Sort by time if it is shuffled or reversed."""
    slots = number_assets(assets)
    order = np.argsort(slots, kind="stable")
    backward = (np.diff(times[order]) < 0) & (np.diff(slots[order]) == 0)
    is_shuffled = backward.sum() > len(times) / 10
    return np.argsort(times, kind="stable") if is_shuffled else np.arange(len(times))


def _check_sensors(found: TableProfile, recipe: Recipe) -> None:
    sensors = found.columns.sensors
    if len(sensors) < 2:
        reasons = [f"{name!r}: {reason}" for name, reason in list(found.skipped.items())[:5]]
        raise LatentwatchError(
            f"a model learns how sensors relate, so it needs at least two; the data has "
            f"{listing(sensors) or 'none'}" + (f" (left out {'; '.join(reasons)})" * bool(reasons))
        )
    if "body" in (*sensors, *(name for names in found.columns.meta.values() for name in names)):
        raise LatentwatchError("'body' names a stream entry's JSON; rename or --ignore that column")
    for name in (*recipe.sensors, *recipe.context, *recipe.counters):
        if name not in sensors:
            raise LatentwatchError(f"{name!r} is not a sensor: {found.skipped[name]}")
    if set(sensors) <= set(recipe.context):
        raise LatentwatchError("every sensor is context; leave some to be watched")
    if recipe.shape and math.prod(recipe.shape) != len(sensors):
        raise LatentwatchError(
            f"the shape holds {math.prod(recipe.shape)} values, but the data has "
            f"{len(sensors)} sensors; correct --shape, or --ignore the other columns"
        )


def _marked(label: pl.Series) -> Mask:
    """Which rows are labelled as anomalies. Zero, false, blank and words like "ok" are normal."""
    values, is_text = as_numbers(label)
    marked = values.fill_nan(0) != 0
    if is_text.any():
        words = label.cast(pl.String).str.strip_chars().str.to_lowercase()
        marked |= is_text & ~words.is_in(_NORMAL_WORDS).fill_null(True)
    return marked.to_numpy()
