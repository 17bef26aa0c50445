"""Read files of any supported kind as one table, whole or piece by piece."""

import csv
import io
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import IO

import polars as pl
from msgspec.structs import replace

from latentwatch.columns import UNKNOWN, Columns, DateOrder
from latentwatch.errors import LatentwatchError, listing
from latentwatch.formats.local_time import check_zone
from latentwatch.formats.names import fold, spellings
from latentwatch.formats.records import layout_of
from latentwatch.formats.series import starts_with_year
from latentwatch.tables.files import files_at, parquet_pieces, text_of
from latentwatch.tables.long import LongTable, long_columns
from latentwatch.tables.notices import Notices
from latentwatch.tables.order import Piece, in_input_order, oldest_first, runs_newest_first
from latentwatch.tables.series_times import SeriesTimes
from latentwatch.tables.text import read_text
from latentwatch.tables.time_column import Dates, find_dates, time_column

_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, csv.Error, pl.exceptions.PolarsError)


class Reader:
    """Reads files as tables whose known `columns` have the model's spelling.

    `times` names further columns to read as times. The local times of files and long tables
    get their offsets from `time_zone`, or else from the zone of `columns`.
    """

    def __init__(
        self,
        columns: Columns = UNKNOWN,
        date_order: DateOrder | None = None,
        times: Sequence[str] = (),
        time_zone: str | None = None,
    ) -> None:
        check_zone(time_zone)
        columns = replace(columns, time_zone=time_zone) if time_zone else columns
        self.notices = Notices()
        self.done = 0.0  # the share of the input that has been read
        self.order_found: DateOrder | None = None  # these three say how the times were written
        self.long_time: str | None = None  # the time column of a long table, whatever its name
        self.clock_column: str | None = None
        self._is_body = False  # a request's body is held to the limits on size
        self._columns, self._date_order = columns, date_order
        self._times = [*times, *filter(None, [columns.time_column])]
        self._names = ["asset", "id", *filter(None, [columns.asset_column]), *columns.tag_columns]

    def read(self, paths: Sequence[Path]) -> pl.DataFrame:
        """The whole table. What was decided or passed over is logged as warnings."""
        if self._columns.time_zone:
            tables = in_input_order(self._oldest_first(paths))
        else:
            tables = (piece.table for _, piece in self._pieces(paths))
        table = pl.concat(tables, how="diagonal_relaxed")
        self.notices.log()
        return table

    def pieces(self, paths: Sequence[Path]) -> Iterator[Piece]:
        """The pieces, oldest first. Each is read while the caller works on the one before."""
        pieces = self._oldest_first(paths)
        with closing(pieces), ThreadPoolExecutor(1) as thread:
            coming = thread.submit(next, pieces, None)
            while (piece := coming.result()) is not None:
                coming = thread.submit(next, pieces, None)
                yield piece

    def _oldest_first(self, paths: Sequence[Path]) -> Generator[Piece]:
        times, by_file = SeriesTimes(self._columns), groupby(self._pieces(paths), itemgetter(0))
        for table, rows in oldest_first((map(itemgetter(1), own) for _, own in by_file), times):
            yield Piece(times.with_offsets(table), rows)

    def _pieces(self, paths: Sequence[Path]) -> Iterator[tuple[int, Piece]]:
        """Each piece that has rows, with the number of its file."""
        files, first_columns = [file for path in paths for file in files_at(path)], set[str]()
        start = 0
        for number, file in enumerate(files):
            rows = 0
            try:
                with file.open("rb") as source:
                    for piece, share in self._pieces_of(source):
                        first_columns = first_columns or set(piece.columns)
                        if not rows and (odd := first_columns ^ set(piece.columns)):
                            raise LatentwatchError(
                                f"it differs from {files[0]} in columns {listing(sorted(odd))}; "
                                "give files with the same columns"
                            )
                        rows += len(piece)
                        self.done = (number + share) / len(files)
                        if len(piece):
                            yield number, Piece(piece, range(start, start := start + len(piece)))
                if not rows:
                    raise LatentwatchError("it holds no rows")
            except (LatentwatchError, *_READ_ERRORS) as error:
                cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                raise LatentwatchError(f"cannot read {file}: {cause}") from None

    def read_bytes(self, content: bytes) -> pl.DataFrame:
        """A request's body: plain text only, since an archive could unpack to any size."""
        source, self._is_body = io.BytesIO(content), True
        try:
            pieces = list(self._normalised(lambda notices: self._text(source, notices)))
        except _READ_ERRORS as error:
            raise LatentwatchError(str(error).partition("\n")[0]) from None
        if not pieces:
            raise LatentwatchError("it holds no rows")
        return pl.concat(pieces, how="diagonal_relaxed")

    def read_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Parse a frame's dates, and pivot it if it is long, as for a file."""
        [table] = self._normalised(lambda _: iter([frame]))
        self.notices.log()
        return table

    def _pieces_of(self, source: IO[bytes]) -> Iterator[tuple[pl.DataFrame, float]]:
        """Each piece, with the share of the file that has been read."""
        magic, size = source.read(4), source.seek(0, io.SEEK_END)
        if magic == b"PAR1":
            table, seen = pl.scan_parquet(source.name, glob=False), 0
            rows = table.select(pl.len()).collect().item()
            for piece in self._normalised(lambda _: parquet_pieces(table, rows)):
                yield piece, (seen := seen + len(piece)) / rows
            return
        text = text_of(source, magic, self.notices)
        for piece in self._normalised(lambda notices: self._text(text, notices)):
            yield piece, source.tell() / size

    def _text(self, source: IO[bytes], notices: Notices) -> Iterator[pl.DataFrame]:
        source.seek(0)
        return read_text(source, self._columns, notices, self._is_body)

    def _normalised(
        self, raw: Callable[[Notices], Iterator[pl.DataFrame]]
    ) -> Iterator[pl.DataFrame]:
        pieces = raw(self.notices)
        first = next(pieces, None)
        if first is None:
            return
        first, orders = self._renamed(first), dict[Dates, DateOrder]()
        for dates in find_dates(
            first, self._times, self._unread(first), self._columns.clock_column
        ):
            order = dates.order(first, self._date_order, self.notices)
            if order is None:  # later dates may settle it
                whole = pl.concat(self._renamed(x).select(dates.name) for x in raw(Notices()))
                order = dates.order(whole, None, self.notices)
                order = order or dates.trained_order(whole, self._columns.date_order, self.notices)
                pieces = raw(Notices())
                next(pieces)
            orders[dates] = order
            self.order_found = None if starts_with_year(first[dates.name]) else order
            self.clock_column = dates.clock if dates.has_header_name else None
        cleaned = (self._cleaned(piece, orders) for piece in chain([first], pieces))
        long = long_columns(first, self._names)
        if long is None or long[1] in self._columns.sensors:
            yield from cleaned
            return
        table = pl.concat(cleaned, how="diagonal_relaxed")
        keys = [x for x in table.columns if fold(x) == "asset" or x == self._columns.asset_column]
        time = next(filter(table.__contains__, self._times), time_column(table)) or table.columns[0]
        self.long_time = time
        table = self._ready_to_pivot(table, time, long[0])
        wide = LongTable(*long, time, keys).pivot(table, self._columns, self.notices, self._is_body)
        yield self._renamed(wide)

    def _ready_to_pivot(self, table: pl.DataFrame, time: str, tag: str) -> pl.DataFrame:
        """A long table oldest first, with the two passes of a repeated hour told apart."""
        times = SeriesTimes(replace(self._columns, time_column=time), [tag])
        table = table.reverse() if runs_newest_first(table, times) else table
        resolved = times.with_offsets(table)
        if self._is_body and times.zone and table[time].dtype == pl.Datetime:
            written, meant = (times.read(x).seconds for x in (table, resolved))
            if not (meant > written + 1).any():  # only the stream knows which pass it lies in
                return table
        return resolved

    def _cleaned(self, piece: pl.DataFrame, orders: dict[Dates, DateOrder]) -> pl.DataFrame:
        if piece.width and piece.to_series().has_nulls():
            kept = piece.filter(pl.any_horizontal(pl.all().is_not_null()))
            self.notices.add("empty rows", len(piece) - len(kept))
            piece = kept
        piece = self._renamed(piece)
        for dates, order in orders.items():
            piece = dates.read(piece, order, self.notices, bool(self._columns.time_zone))
        return piece

    def _renamed(self, piece: pl.DataFrame) -> pl.DataFrame:
        """Give each column that the model reads the model's spelling."""
        if not self._columns.sensors:
            return piece
        found = spellings(self._columns, piece.columns)
        # If a column spells two names, it keeps its own, or else gets the earlier one.
        return piece.rename(
            {x[0]: name for name, x in reversed(found.items()) if x and x[0] not in found}
        )

    def _unread(self, piece: pl.DataFrame) -> list[str]:
        """The columns in which no dates are looked for. A model ignores all but its own time."""
        layout = layout_of(self._columns, piece.columns)
        is_model = self._is_body or self._columns.time_column  # in training it has yet to be found
        if not (is_model and layout.reading_keys):  # a long table has no sensor's column
            return self._names
        return [name for name in piece.columns if name not in layout.roles["time"]]
