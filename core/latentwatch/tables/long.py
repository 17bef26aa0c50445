"""Turn a long table (time, tag, value) into a wide one, by the align stage's rules."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from latentwatch.batch import UNCHANGED
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.feeds.holding import Tag
from latentwatch.feeds.merging import Merger, Plan
from latentwatch.feeds.types import FAR, Rate, Record, Row
from latentwatch.formats.names import fold, spellings
from latentwatch.formats.quality import DA_GOOD, is_bad
from latentwatch.formats.series import as_numbers, as_scalars, as_seconds, as_times
from latentwatch.limits import check_table_size
from latentwatch.tables.notices import Notices
from latentwatch.tables.time_column import time_column

MAX_TAGS = 5000
DENSE = 0.8  # if each tag has this share of the times, the readings of a time are a whole row

_TAG = re.compile(
    r"(?i)_?(tag|pid|sensor|signal|variable|metric|parameter|channel|point|item|field|name)"
    r"[_ ]?(name|id)?"
)
_METADATA = re.compile(r"(?i)quality|status|flag|id$|index|^column_")
_VALUE = re.compile(r"(?i)_?(value|val|reading|measurement)")


def long_columns(table: pl.DataFrame, known: list[str]) -> tuple[str, str] | None:
    """The tag and value columns of a long table. None if other columns hold readings too."""
    tag, value = (next(filter(name.fullmatch, table.columns), None) for name in (_TAG, _VALUE))
    if not (tag and value):
        return None
    known = [*known, tag, value, time_column(table) or table.columns[0]]
    others = (x for x in table.head(200) if x.name not in known and not _METADATA.search(x.name))
    has_readings = any(as_numbers(column)[0].is_finite().any() for column in others)
    return None if has_readings else (tag, value)


@dataclass(frozen=True)
class LongTable:
    """The names of its columns. `keys` are those that tell assets apart."""

    tag: str
    value: str
    time: str
    keys: list[str]

    def pivot(
        self, table: pl.DataFrame, columns: Columns, notices: Notices, is_body: bool
    ) -> pl.DataFrame:
        """One column for each tag. A request's body is only part of a feed, and is not merged."""
        readings = self._readings(table, columns, notices)
        tags, moments = readings["_tag"].unique(maintain_order=True), [*self.keys, "_at"]
        if not 0 < len(tags) <= MAX_TAGS:
            raise LatentwatchError(
                f"it is a long table of {len(tags):,} tags; give from 1 to {MAX_TAGS:,}"
            )
        records = readings.select(moments).n_unique()
        if is_body:
            check_table_size(records, len(tags))
        if is_body or readings["_tag"].unique_counts().to_numpy().min() >= DENSE * records:
            wide = readings.pivot("_tag", index=["_at", *self.keys], values="_value")
        else:
            wide = self._merged(readings, tags, columns)
        notices.decisions.append(
            f"Turned {len(table):,} rows of {self.tag!r} and {self.value!r} "
            f"into {len(wide):,} rows of {len(tags)} sensors."
        )
        return wide.rename({"_at": self.time})

    def _readings(self, table: pl.DataFrame, columns: Columns, notices: Notices) -> pl.DataFrame:
        """In time order, with one for each asset, tag and time."""
        times = as_times(table[self.time])
        if times is None:
            raise LatentwatchError(
                f"it is a long table, but the times in {self.time!r} cannot be read"
            )
        values, is_text = as_numbers(table[self.value])
        notices.add_cells(self.value, table[self.value].filter(is_text))
        bad = _bad_quality(table)
        notices.add("readings of bad quality", int(bad.sum()))
        readings = table.select(
            *self.keys,
            _at=times,
            _tag=pl.col(self.tag).cast(pl.String),
            _value=values.set(bad, math.nan),
        ).drop_nulls(["_at", "_tag"])
        notices.add("rows with no time or tag", len(table) - len(readings))
        names = readings["_tag"].unique()
        found = spellings(columns, names)
        known = [name for sensor in columns.sensors for name in found[sensor]]
        tags = known or readings.filter(pl.col("_value").is_not_nan())["_tag"].unique().to_list()
        used = readings.filter(pl.col("_tag").is_in(tags))
        notices.add("readings of tags that are no sensors", len(readings) - len(used))
        used = used.sort("_at", maintain_order=True)
        distinct = used.unique([*self.keys, "_at", "_tag"], keep="last", maintain_order=True)
        notices.add(
            "readings that a later one of the same time replaces", len(used) - len(distinct)
        )
        return distinct

    def _merged(self, readings: pl.DataFrame, tags: pl.Series, columns: Columns) -> pl.DataFrame:
        """For a model, a held value stays marked as such, and its align stage fills it in."""
        readings = readings.with_columns(
            _seconds=as_seconds(readings["_at"]),
            _place=pl.col("_tag").replace_strict(tags, range(len(tags))),
        )
        period = columns.period or self._period(readings, bool(columns.sensors))
        plan, firsts, values = Plan(Rate.of(period, FAR), len(tags)), [], []
        numbered = readings.select(*self.keys, "_seconds", "_place", "_value", _row=pl.row_index())
        for own in numbered.partition_by(self.keys) if self.keys else [numbered]:
            merger = Merger([Tag() for _ in tags], is_holding=True)
            for row in _rows(own, merger, plan):
                firsts.append(row.first.index)
                values.append(np.array(row.values))
                if columns.sensors:
                    values[-1][[tag.unsent > 0 for tag in merger.tags]] = UNCHANGED
        cells = pl.DataFrame(np.array(values), tags.to_list(), orient="row")
        return readings.select("_at", *self.keys)[firsts].hstack(cells)[np.argsort(firsts)]

    def _period(self, readings: pl.DataFrame, for_model: bool) -> float:
        """The typical tag's short intervals; for a model, which thins rows out, the fastest's."""
        interval = pl.col("_seconds").diff().over(*self.keys, "_tag")
        intervals = readings.select("_tag", interval).filter(pl.col("_seconds") > 0)
        by_tag = intervals.group_by("_tag").agg(pl.col("_seconds").quantile(0.25))["_seconds"]
        return float(np.quantile(by_tag, 0 if for_model else 0.5)) if len(by_tag) else 1.0


def _rows(readings: pl.DataFrame, merger: Merger, plan: Plan) -> Iterator[Row]:
    """The readings of one time are one record."""
    seconds, numbers = readings["_seconds"].to_numpy(), readings["_row"].to_numpy()
    cells = list(zip(readings["_place"].to_list(), readings["_value"].to_list(), strict=True))
    starts = np.flatnonzero(np.diff(seconds, prepend=np.nan) != 0).tolist()
    for start, stop in pairwise([*starts, len(cells)]):
        record = Record(seconds.item(start), math.nan, numbers.item(start), dict(cells[start:stop]))
        yield from merger.add(record, plan, seen=0)
    if merger.first:
        yield merger.close(plan)


def _bad_quality(table: pl.DataFrame) -> pl.Series:
    name = next((name for name in table.columns if fold(name) == "quality"), None)
    if name is None or table[name].dtype.is_nested():
        return pl.repeat(False, len(table), eager=True)
    flags = table[name].unique()
    is_classic = bool((as_numbers(flags)[0] == DA_GOOD).any())
    bad = flags.filter([is_bad(flag, is_classic) for flag in as_scalars(flags)])
    return table[name].is_in(bad.implode()).fill_null(False)
