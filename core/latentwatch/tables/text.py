"""Read a text file piece by piece: CSV and its kin, or JSON Lines."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import IO

import charset_normalizer
import polars as pl

from latentwatch.errors import LatentwatchError
from latentwatch.formats.numbers import numbers
from latentwatch.tables.csv_layout import CsvLayout, find_layout
from latentwatch.tables.notices import Notices

HEAD = 2**18  # bytes in which the encoding and the layout are looked for
PIECE = 2**24  # characters

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252", "latin_1"]


class _Borrowing(io.TextIOWrapper):
    """Leaves its source open, for that may be read a second time."""

    def close(self) -> None:
        pass


def read_text(
    source: IO[bytes], sensors: Collection[str], names: Collection[str], notices: Notices
) -> Iterator[pl.DataFrame]:
    """Whole numbers stay text unless they are `sensors`, and `names` always do: 007 survives."""
    text = _decoded(source)
    head = text.read(HEAD) + text.readline(PIECE)
    text.seek(0)
    if re.match(r"\s*\[\s*\{", head):
        yield pl.read_json(text.read().encode(), infer_schema_length=None)
    elif re.match(r"\s*\{", head):
        for piece in _pieces(text):
            yield pl.read_ndjson(piece.encode(), infer_schema_length=None)
    else:
        layout = find_layout(head, sensors)
        notices.layout = {"separator": layout.separator, "header_line": layout.header_line}
        notices.layout["decimal_comma"] = "," in layout.decimal_marks.values()
        above = [text.readline() for _ in range(layout.lines_before_data)]
        notices.add(
            "lines of titles and units",
            sum(map(bool, map(str.strip, above))) - bool(layout.header_line),
        )
        readings = {*sensors, *layout.fractional}.difference(names)
        numeric = [name for name in layout.names if name in readings]
        for piece in _pieces(text):
            yield _table(piece, layout, numeric, notices)


def _decoded(source: IO[bytes]) -> IO[str]:
    head = source.read(HEAD)
    source.seek(0)
    is_whole = b"\0" in head or len(head) < HEAD  # UTF-16 has zeros, and HEAD is even
    whole_characters = head if is_whole else head[: max(map(head.rfind, b"\r\n")) + 1] or head
    found = charset_normalizer.from_bytes(
        whole_characters, threshold=1, cp_isolation=_ENCODINGS
    ).best()
    if found is None or "\0" in str(found):
        raise LatentwatchError("it is not text; give CSV, xlsx, Parquet or JSON Lines")
    return _Borrowing(source, found.encoding.replace("utf_8", "utf_8_sig"), "replace")


def _pieces(text: IO[str]) -> Iterator[str]:
    """Whole lines, and never half a quoted cell."""
    while piece := text.read(PIECE) + text.readline(PIECE):
        quotes = piece.count('"') if '"' in piece else 0
        for _ in range(1000 * (quotes % 2)):
            piece += (line := text.readline(PIECE))
            if line.count('"') % 2:
                break
        yield piece


def _table(piece: str, layout: CsvLayout, numeric: list[str], notices: Notices) -> pl.DataFrame:
    if layout.separator == " ":
        piece = re.sub(r"(?m)^ +| +$| (?= )", "", piece)
    marks = {layout.decimal_marks.get(name, ".") for name in numeric}
    schema = dict.fromkeys(layout.names, pl.String())
    try:
        table = pl.read_csv(
            piece.encode(),
            has_header=False,
            separator=layout.separator,
            schema=schema | dict.fromkeys(numeric if marks == {"."} else (), pl.Float64()),
        )
    except pl.exceptions.PolarsError:
        table = _table_by_hand(piece, layout, notices)
    text = [name for name, kind in table.schema.items() if kind == pl.String]
    table = table.with_columns(_tidy(table[name], layout.decimal_marks.get(name)) for name in text)
    for name in (name for name in numeric if name in text):
        values, is_text = numbers(table[name])
        notices.add_cells(name, table[name].filter(is_text))
        table = table.with_columns(values.fill_nan(None))
    return table


def _table_by_hand(piece: str, layout: CsvLayout, notices: Notices) -> pl.DataFrame:
    """For text among the numbers, rows of uneven length, and quotes out of place."""
    width, schema = len(layout.names), dict.fromkeys(layout.names, pl.String())
    try:
        return pl.read_csv(
            piece.encode(), has_header=False, separator=layout.separator, schema=schema
        )
    except pl.exceptions.PolarsError:
        reader = csv.reader(io.StringIO(piece), delimiter=layout.separator, skipinitialspace=True)
        rows = list(reader)
    if len(rows) < 0.9 * reader.line_num and any(
        cell.count("\n") > 20 for row in rows for cell in row
    ):
        raise LatentwatchError("a quotation mark is never closed; remove it or close it")
    notices.add(
        "cells beyond the header's columns",
        sum(bool(x.strip()) for row in rows for x in row[width:]),
    )
    return pl.DataFrame([(row + [""] * width)[:width] for row in rows], schema, orient="row")


def _tidy(cells: pl.Series, decimal_mark: str | None) -> pl.Series:
    cells = cells.str.strip_chars().replace("", None)
    if decimal_mark is None:
        return cells
    group = rf"[{'.' if decimal_mark == ',' else ','}' \xa0\u202f]"
    if cells.str.contains(group).any():
        grouped = cells.str.contains(
            rf"^[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+(\{decimal_mark}\d*)?$"
        )
        cells = cells.str.replace_all(group, "").zip_with(grouped, cells)
    return cells.str.replace(r"^(\W?\d*),(\d)", "${1}.${2}") if decimal_mark == "," else cells
