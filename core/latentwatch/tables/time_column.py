"""Find a table's time column, and read it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from latentwatch.columns import DateOrder
from latentwatch.errors import LatentwatchError
from latentwatch.formats.names import fold
from latentwatch.formats.series import infer_order, parse_dates, starts_with_year
from latentwatch.formats.timestamps import CLOCK, MOMENT
from latentwatch.tables.notices import Notices

TIME_NAMES = ("time", "timestamp", "datetime", "date_time", "date", "_time", "ts")

_CLOCK_NAME = re.compile(r"(?i)time|uhrzeit|zeit|heure|hora|ora|tijd")
_FULL_YEAR = r"^\d{4}\D|^\w+\W+\w+\W+(\d\d|\d{4})(\D|$)|^[A-Za-z]"  # unlike the version 1.2.3
_WITH_CLOCK = r"(?i)\d[t ]+\d+[:.]\d"
_SUMMARY = r"(?i)^(grand )?(totals?|sum|mean|average|avg|min(imum)?|max(imum)?)\W*$"
_ORDERS = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}


@dataclass(frozen=True)
class Dates:
    """A text column of dates, and the column with their times of day if they are apart."""

    name: str
    clock: str | None

    @property
    def has_header_name(self) -> bool:
        return not self.name.startswith("column_")

    def order(
        self, table: pl.DataFrame, given: DateOrder | None, notices: Notices
    ) -> DateOrder | None:
        dates = table[self.name].cast(pl.String)
        if given and not starts_with_year(dates):
            return given
        inferred = infer_order(dates)
        if inferred.order and inferred.by_steadiness:
            notices.decisions.append(
                f"Read the dates as {_ORDERS[inferred.order]}, the order in which time runs "
                "steadily. If that is wrong, give --date-order."
            )
        return inferred.order

    def trained_order(
        self, table: pl.DataFrame, usual: DateOrder | None, notices: Notices
    ) -> DateOrder:
        """The model's order, for dates that stay ambiguous to the end of the file."""
        if usual is None:
            raise LatentwatchError(
                f"{table[self.name].drop_nulls()[0]!r} in {self.name!r} may have the day or the "
                "month first; say which, with --date-order dmy or mdy"
            )
        notices.decisions.append(f"Read the dates as {_ORDERS[usual]}, as in training.")
        return usual

    def read(
        self, piece: pl.DataFrame, order: DateOrder, notices: Notices, has_zone: bool
    ) -> pl.DataFrame:
        text, name = piece[self.name].cast(pl.String), self.name
        times = parse_dates(
            text + " " + piece[self.clock].fill_null("") if self.clock else text, order, has_zone
        )
        if times.has_nulls():
            is_summary = (text.str.contains(_SUMMARY) | (text == name)).fill_null(False)
            notices.add("rows of totals or repeated headers", int(is_summary.sum()))
            notices.add_cells(name, text.filter(times.is_null() & ~is_summary).drop_nulls())
            piece, times = piece.filter(~is_summary), times.filter(~is_summary)
        if self.clock:
            name, spare = (name, self.clock) if self.has_header_name else (self.clock, name)
            piece = piece.drop(spare)
        return piece.with_columns(times.alias(name))


def time_column(table: pl.DataFrame) -> str | None:
    """The column with a usual name for the time, or else the first that holds dates."""
    dated = [name for name, kind in table.schema.items() if kind in (pl.Datetime, pl.Date)]
    return next(iter([*_named(table), *dated, *(x.name for x in find_dates(table, (), ()))]), None)


def find_dates(
    table: pl.DataFrame, given: Collection[str], others: Collection[str], clock: str | None = None
) -> list[Dates]:
    """The `given` columns that hold dates, or else the time column; none of the `others`.

    `clock` is the column of the time of day, if a model knows it.
    """
    text = {x.name: x.drop_nulls().to_list() for x in table.head(200) if x.dtype == pl.String}
    clocks = [name for name, cells in text.items() if _mostly(CLOCK, cells)]
    dated = [
        name
        for name, cells in text.items()
        if fold(name) not in ("asset", "id") and name not in others
        if _mostly(MOMENT, cells) and _mostly(_FULL_YEAR, cells)
    ]
    wanted = [name for name in given if name in table] or _named(table)[:1]
    wanted = [name for name in wanted if name not in clocks or dated[:1] == [name]] or dated[:1]

    def clock_of(name: str) -> str | None:
        after = table.columns[table.get_column_index(name) + 1 :][:1]
        repeats = len(set(text[name])) < len(text[name])
        fitting = (
            x
            for x in clocks
            if x != name and (x == clock or _CLOCK_NAME.fullmatch(x) or (repeats and [x] == after))
        )
        return None if _mostly(_WITH_CLOCK, text[name]) else next(fitting, None)

    return [Dates(name, clock_of(name)) for name in wanted if name in dated]


def _mostly(pattern: str, cells: list[str]) -> bool:
    sample = cells[:: len(cells) // 30 + 1]
    return sum(map(bool, map(re.compile(pattern).search, sample))) > 0.8 * len(sample)


def _named(table: pl.DataFrame) -> list[str]:
    by_name = {fold(name): name for name in table.columns}
    return [by_name[name] for name in TIME_NAMES if name in by_name]
