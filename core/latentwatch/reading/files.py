"""Read files of any supported kind as one table, whole or piece by piece."""

import csv
import gzip
import io
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, cast

import polars as pl

from latentwatch.errors import LatentwatchError, listing
from latentwatch.manifest import Columns
from latentwatch.reading.long import long_columns, pivot
from latentwatch.reading.tally import Tally
from latentwatch.reading.text import read_text
from latentwatch.times import CLOCK, MOMENT, DateOrder, parse, spelling_of

SUFFIXES = (".csv", ".tsv", ".dat", ".parquet", ".xlsx", ".jsonl", ".ndjson", ".gz")  # in a folder
TIME_NAMES = ("time", "timestamp", "datetime", "date_time", "date time", "date", "_time", "ts")
PIECE_CELLS = 2_000_000

_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, csv.Error, pl.exceptions.PolarsError)
_ORDERS = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}


class Reader:
    """With a model's `columns`, names are matched whatever their case, and numbers read faster."""

    def __init__(
        self,
        columns: Columns | None = None,
        date_order: DateOrder | None = None,
        asset_column: str | None = None,
    ) -> None:
        self.tally = Tally()
        self.done = 0.0  # the share of the input that has been read
        self._columns, self._date_order = columns, date_order
        self._asset_column = columns.asset_column if columns else asset_column

    def read(self, paths: Sequence[Path]) -> pl.DataFrame:
        """The whole table. What was decided or passed over is logged as warnings."""
        table = pl.concat(self.pieces(paths), how="diagonal_relaxed")
        self.tally.log()
        return table

    def pieces(self, paths: Sequence[Path]) -> Iterator[pl.DataFrame]:
        files, first_columns = [file for path in paths for file in _files_at(path)], None
        for number, file in enumerate(files):
            rows = 0
            try:
                with file.open("rb") as source:
                    for piece, share in self._pieces_of(source):
                        if not rows and (
                            odd := set(piece.columns) ^ set(first_columns or piece.columns)
                        ):
                            raise LatentwatchError(
                                f"it differs from {files[0]} in columns {listing(sorted(odd))}; "
                                "give files with the same columns"
                            )
                        first_columns, rows = first_columns or piece.columns, rows + len(piece)
                        self.done = (number + share) / len(files)
                        yield piece
                if not rows:
                    raise LatentwatchError("it holds no rows")
            except (LatentwatchError, *_READ_ERRORS) as error:
                cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                raise LatentwatchError(f"cannot read {file}: {cause}") from None

    def read_bytes(self, content: bytes) -> pl.DataFrame:
        """A request's body: plain text only, since nothing bounds what an archive unpacks to."""
        source = io.BytesIO(content)
        try:
            return pl.concat(
                self._shaped(lambda tally: self._text(source, tally)), how="diagonal_relaxed"
            )
        except _READ_ERRORS as error:
            raise LatentwatchError(str(error).partition("\n")[0]) from None

    def _pieces_of(self, source: IO[bytes]) -> Iterator[tuple[pl.DataFrame, float]]:
        """The kind of a file is told by its first bytes, whatever its name."""
        magic, size = source.read(4), source.seek(0, io.SEEK_END)
        if magic == b"PAR1":
            table, seen = pl.scan_parquet(source.name, glob=False), 0
            rows = table.select(pl.len()).collect().item()
            for piece in self._shaped(lambda _: _slices(table, rows)):
                yield piece, (seen := seen + len(piece)) / rows
            return
        source.seek(0)
        text = source
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            text = _sheet_as_text(source, self.tally)
        elif magic.startswith(b"\x1f\x8b"):
            text = cast(IO[bytes], gzip.GzipFile(fileobj=source))
        for piece in self._shaped(lambda tally: self._text(text, tally)):
            yield piece, source.tell() / size

    def _text(self, source: IO[bytes], tally: Tally) -> Iterator[pl.DataFrame]:
        source.seek(0)
        sensors = self._columns.sensors if self._columns else ()
        text = (self._asset_column or "", "asset", "id")
        return read_text(source, sensors, text, tally)

    def _shaped(self, raw: Callable[[Tally], Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
        pieces = raw(self.tally)
        first = next(pieces, None)
        if first is None:
            return
        dates = _date_columns(first)
        orders = {name: self._order_of(first[name]) for name in dates}
        if None in orders.values():  # later dates may settle it
            whole = pl.concat(piece.select(*dates) for piece in raw(Tally()))
            orders = {name: self._order_of(whole[name], certain=True) for name in dates}
            pieces = raw(Tally())
            next(pieces)
        shaped = (self._tidied(piece, dates, orders) for piece in chain([first], pieces))
        sensors = self._columns.sensors if self._columns else ()
        if (long := long_columns(first)) and long[1] not in sensors:
            table = pl.concat(shaped, how="diagonal_relaxed")
            time = time_column(table) or table.columns[0]
            keys = [
                name
                for name in table.columns
                if name.lower() == "asset" or name == self._asset_column
            ]
            shaped = (
                self._renamed(pivot(whole, *long, time, keys, self.tally)) for whole in [table]
            )
        yield from shaped

    def _order_of(self, dates: pl.Series, certain: bool = False) -> DateOrder | None:
        spelling = spelling_of(dates)
        if self._date_order and not dates.head(100).str.contains(r"^\d{4}").all():
            return self._date_order
        if spelling.order is None and certain:
            raise LatentwatchError(
                f"{dates.drop_nulls()[0]!r} in {dates.name!r} may have the day or the month first; "
                "say which, with --date-order dmy or mdy"
            )
        if spelling.order and spelling.inferred:
            self.tally.decisions.append(
                f"Read the dates as {_ORDERS[spelling.order]}, the order in which time runs "
                "steadily. If that is wrong, give --date-order."
            )
        return spelling.order

    def _tidied(
        self, piece: pl.DataFrame, dates: dict[str, str | None], orders: dict[str, DateOrder | None]
    ) -> pl.DataFrame:
        if piece.width and piece.to_series().has_nulls():
            kept = piece.filter(pl.any_horizontal(pl.all().is_not_null()))
            self.tally.add("empty rows", len(piece) - len(kept))
            piece = kept
        for name, clock in dates.items():
            text = piece[name].cast(pl.String)
            text = text + " " + piece[clock] if clock else text
            times = parse(text, orders[name] or "ymd")
            if times.has_nulls():
                is_note = text.str.contains(r"^\D+$").fill_null(False)
                self.tally.add("rows of totals, notes or repeated headers", int(is_note.sum()))
                self.tally.add_cells(name, text.filter(times.is_null() & ~is_note).drop_nulls())
                piece, times = piece.filter(~is_note), times.filter(~is_note)
            if clock and name.startswith("column_"):
                piece, name = piece.drop(name), clock
            elif clock:
                piece = piece.drop(clock)
            piece = piece.with_columns(times.alias(name))
        return self._renamed(piece)

    def _renamed(self, piece: pl.DataFrame) -> pl.DataFrame:
        if self._columns is None:
            return piece
        wanted = [*self._columns.sensors, *chain.from_iterable(self._columns.meta.values())]
        present = set(piece.columns)
        absent = {_folded(name): name for name in wanted if name not in present}
        spare = present.difference(wanted)
        return piece.rename(
            {name: absent.pop(_folded(name)) for name in spare if _folded(name) in absent}
        )


def time_column(table: pl.DataFrame) -> str | None:
    """One that has a usual name, or else the first that holds dates."""
    by_name = {name.lower(): name for name in table.columns}
    named = (by_name[name] for name in TIME_NAMES if name in by_name)
    dated = (name for name, kind in table.schema.items() if kind in (pl.Datetime, pl.Date))
    return next(chain(named, dated, _date_columns(table)), None)


def _date_columns(table: pl.DataFrame) -> dict[str, str | None]:
    """The text columns that hold dates, each with its column of times of day, if it has one."""
    text = table.head(200).select(pl.selectors.string())

    def mostly(pattern: str) -> list[str]:
        if not text.width:
            return []
        shares = text.select(pl.all().str.contains(pattern).mean()).row(0, named=True)
        return [name for name, share in shares.items() if (share or 0) > 0.8]

    clocks, timed = mostly(CLOCK), mostly(r"(?i)\d[t ]+\d+[:.]\d")
    dates: dict[str, str | None] = {}
    for name in mostly(MOMENT):
        if name not in dates.values():  # 18.00.00 looks like a date, but follows one
            free = (x for x in clocks if x != name and x not in dates and x not in dates.values())
            dates[name] = None if name in timed else next(free, None)
    return dates


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise LatentwatchError(f"{path} does not exist; check the path")
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    if not files:
        raise LatentwatchError(f"the folder {path} holds no data file; name a file")
    return files


def _slices(table: pl.LazyFrame, rows: int) -> Iterator[pl.DataFrame]:
    step = max(1, PIECE_CELLS // len(table.collect_schema()))
    return (table.slice(start, step).collect() for start in range(0, rows, step))


def _sheet_as_text(source: IO[bytes], tally: Tally) -> IO[bytes]:
    """A workbook's largest sheet, so that it is searched for its table like any text."""
    import python_calamine

    try:
        book = python_calamine.load_workbook(source)
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
        ]
    except python_calamine.CalamineError as error:
        raise LatentwatchError(f"it is no workbook ({error}); give xlsx, or unpack it") from None
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    if len(sheets) > 1:
        tally.decisions.append(f"Read the sheet {sheet.name!r}, the largest of {len(sheets)}.")
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows(
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in sheet.iter_rows()
    )
    return io.BytesIO(text.getvalue().encode("utf-8-sig"))
