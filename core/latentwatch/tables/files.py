"""Find the files, and open each kind as text or as a table."""

import csv
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import polars as pl

from latentwatch.errors import LatentwatchError
from latentwatch.formats.zones import with_known_zones
from latentwatch.tables.notices import Notices

SUFFIXES = (".csv", ".tsv", ".dat", ".parquet", ".xlsx", ".jsonl", ".ndjson", ".gz")  # in a folder
PIECE_CELLS, PIECES_IN_A_READ = 2_000_000, 5


def files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise LatentwatchError(f"{path} does not exist; check the path")
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    if not files:
        raise LatentwatchError(f"the folder {path} holds no data file; name a file")
    return files


def parquet_pieces(table: pl.LazyFrame, rows: int) -> Iterator[pl.DataFrame]:
    """Yield a Parquet table in pieces. Reads are long, because each decodes whole row groups."""
    step = max(1, PIECE_CELLS // len(table.collect_schema()))
    for start in range(0, rows, PIECES_IN_A_READ * step):
        read = table.slice(start, PIECES_IN_A_READ * step).collect()
        yield from with_known_zones(read).iter_slices(step)


def _sheet_as_text(source: IO[bytes], notices: Notices) -> IO[bytes]:
    """Convert a workbook's largest sheet to CSV, so that the text reader can find its table."""
    import python_calamine

    try:
        book = python_calamine.load_workbook(source)
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
        ]
    except python_calamine.CalamineError as error:
        raise LatentwatchError(f"it is not a workbook ({error}); give xlsx, or unpack it") from None
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    if len(sheets) > 1:
        notices.decisions.append(f"Read the sheet {sheet.name!r}, the largest of {len(sheets)}.")
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows(
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in sheet.iter_rows()
    )
    return io.BytesIO(text.getvalue().encode("utf-8-sig"))


def text_of(source: IO[bytes], magic: bytes, notices: Notices) -> IO[bytes]:
    """Open a workbook, gzip or plain file as text. Its magic bytes decide, not its name."""
    source.seek(0)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return _sheet_as_text(source, notices)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=source))
    return source
