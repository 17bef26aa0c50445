"""Go through tables oldest first, and put the results back in the order of the input."""

import tempfile
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from latentwatch.formats.timestamps import is_newest_first
from latentwatch.tables.series_times import SeriesTimes


class Piece(NamedTuple):
    table: pl.DataFrame
    rows: range  # the number of each of its rows in the input

    def reversed(self) -> "Piece":
        return Piece(self.table.reverse(), self.rows[::-1])


class _Spool:
    """Holds pieces on disk, since they may not fit in memory. It needs no folder until then."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.cleanup()

    def put(self, piece: Piece) -> range:
        piece.table.write_ipc(self._path(piece.rows), compression="lz4")
        return piece.rows

    def take(self, rows: range) -> Piece:
        table = pl.read_ipc((path := self._path(rows)).read_bytes())
        path.unlink()
        return Piece(table, rows)

    def _path(self, rows: range) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="latentwatch-")
        return Path(self._folder.name, str(rows.start))


def runs_newest_first(table: pl.DataFrame, times: SeriesTimes) -> bool:
    seconds = times.read(table).seconds
    return bool((np.diff(seconds) < 0).any()) and is_newest_first(seconds, times.slots(table))


def oldest_first(files: Iterable[Iterator[Piece]], times: SeriesTimes) -> Generator[Piece]:
    """The pieces of some files. The first piece of a file tells which way it runs.

    A file that runs newest first waits on disk with those after it. They then go by their times.
    """
    waiting: list[tuple[float, bool, list[range]]] = []
    with _Spool() as spool:
        for pieces in files:
            first = next(pieces)
            is_reversed = runs_newest_first(first.table, times)
            if is_reversed or waiting:
                start = np.fmin.reduce(times.read(first.table).seconds, initial=np.inf)
                waiting.append((start, is_reversed, list(map(spool.put, chain([first], pieces)))))
            else:
                yield from chain([first], pieces)
        for _, is_reversed, parts in sorted(waiting, key=lambda file: file[0]):
            if is_reversed:
                yield from (spool.take(rows).reversed() for rows in reversed(parts))
            else:
                yield from map(spool.take, parts)


def in_input_order(pieces: Iterable[Piece]) -> Iterator[pl.DataFrame]:
    """Undo `oldest_first`."""
    due, waiting = 0, dict[int, range]()
    with _Spool() as spool:
        for given in pieces:
            piece = given.reversed() if given.rows.step < 0 else given
            if piece.rows.start != due:
                waiting[piece.rows.start] = spool.put(piece)
                continue
            yield piece.table
            due = piece.rows.stop
            while rows := waiting.pop(due, None):
                yield spool.take(rows).table
                due = rows.stop


def with_offsets(table: pl.DataFrame, times: SeriesTimes) -> pl.DataFrame:
    """Give an offset to the local times of a table that is held whole, whichever way it runs."""
    if not times.zone:
        return table
    if runs_newest_first(table, times):
        return times.with_offsets(table.reverse()).reverse()
    return times.with_offsets(table)
