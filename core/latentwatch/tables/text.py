"""Read a text file piece by piece: delimited text, JSON or JSON Lines."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import polars as pl
from pydantic_core import from_json

from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.formats.records import layout_of
from latentwatch.formats.series import as_numbers
from latentwatch.limits import check_table_size, check_width
from latentwatch.tables.csv_layout import CsvLayout, find_layout, widest_row
from latentwatch.tables.encoding import HEAD, decoded
from latentwatch.tables.notices import Notices

PIECE = 2**24  # characters


def read_text(
    source: IO[bytes], columns: Columns, notices: Notices, is_body: bool = False
) -> Iterator[pl.DataFrame]:
    """Assets, ids, tags and whole numbers that are no sensors stay text, with leading zeros.

    A request's body is always delimited text, and its size is checked before it is parsed.
    """
    if (text := decoded(source)) is None:
        raise LatentwatchError("it is not text; give CSV, xlsx, Parquet or JSON Lines")
    head = text.read(HEAD) + text.readline(PIECE)
    text.seek(0)
    if not is_body and re.match(r"\s*\[\s*\{", head):
        yield _json_table(text.read(), columns, is_array=True)
    elif not is_body and re.match(r"\s*\{", head):
        first = pl.DataFrame()  # a key that is seldom sent may be absent from a whole piece
        for piece in _pieces(text):
            table = _json_table(piece, columns, is_array=False)
            yield table.with_columns(
                pl.lit(None, x.dtype).alias(x.name) for x in first if x.name not in table
            )
            first = first if first.width else table.clear()
    else:
        if is_body:
            check_width(widest_row(head), len(columns.sensors))
        layout = find_layout(head, columns.sensors)
        notices.layout = {"separator": layout.separator, "header_line": layout.header_line}
        notices.layout["decimal_comma"] = "," in layout.decimal_marks.values()
        above = [text.readline() for _ in range(layout.lines_before_data)]
        titles = sum(bool(line.strip()) for line in above) - bool(layout.header_line)
        notices.add("lines of titles and units", titles)
        known = layout_of(columns, layout.names)
        names = {key for role, keys in known.roles.items() if role != "time" for key in keys}
        numeric = {*known.reading_keys, *layout.fractional} - names
        rows = 0
        for piece in _pieces(text):
            if is_body:  # a short row takes as much memory as a full one
                check_width(len(layout.names), len(columns.sensors))
                rows += piece.strip().count("\n") + 1
                check_table_size(rows, len(layout.names))
                if piece.count(layout.separator) > rows * len(layout.names):
                    check_width(widest_row(piece), len(columns.sensors))
            yield _table(piece, layout, numeric, names, notices)


def _pieces(text: IO[str]) -> Iterator[str]:
    """Pieces that end at the end of a line, and not inside a quoted cell."""
    while piece := text.read(PIECE) + text.readline(PIECE):
        quotes = piece.count('"') if '"' in piece else 0
        for _ in range(1000 * (quotes % 2)):
            piece += (line := text.readline(PIECE))
            if line.count('"') % 2:
                break
        yield piece


def _json_table(text: str, columns: Columns, is_array: bool) -> pl.DataFrame:
    """Polars refuses bare NaN and some mixes of types. Such cells are read as text, as in CSV.

    So are partial records with a null, which polars cannot tell from an absent key.
    """
    with suppress(pl.exceptions.PolarsError):
        read = pl.read_json if is_array else pl.read_ndjson
        table = read(text.encode(), infer_schema_length=None)
        keys = layout_of(columns, table.columns).reading_keys
        named = (table[key].is_not_null() for key in keys)
        if not (
            keys
            and "null" in text
            and table.select(pl.sum_horizontal(named).min()).item() < len(keys) / 2
        ):
            return table
    records = from_json(text) if is_array else [from_json(x) for x in text.split("\n") if x.strip()]
    if not all(isinstance(record, dict) for record in records):
        raise LatentwatchError("a record must be a JSON object of sensor names and numbers")
    nulls = dict.fromkeys(layout_of(columns, set().union(*records)).reading_keys, "null")
    cells = [
        {key: nulls.get(key) if x is None else str(x) for key, x in row.items()} for row in records
    ]
    return pl.DataFrame(cells, infer_schema_length=None)


def _table(
    piece: str, layout: CsvLayout, numeric: set[str], names: set[str], notices: Notices
) -> pl.DataFrame:
    def converted(column: pl.Series) -> pl.Series:
        if column.dtype != pl.String:
            return column
        name, mark = column.name, layout.decimal_marks.get(column.name)
        column = column.str.strip_chars().replace("", None)
        # A column of whole numbers may turn out to hold fractions further on.
        has_marks = mark and name not in names and column.str.contains(r"\d[.,]\d").any()
        if name not in numeric and not has_marks:
            return column
        values, is_text = as_numbers(column, mark)
        if name not in numeric and is_text.any():
            return column
        notices.add_cells(name, column.filter(is_text))
        return values.set(column.is_null(), None)  # an empty cell says nothing; text says "missing"

    return pl.DataFrame(list(map(converted, _parse_csv(piece, layout, numeric, notices))))


def _parse_csv(piece: str, layout: CsvLayout, numeric: set[str], notices: Notices) -> pl.DataFrame:
    """Try polars with numbers, polars with text, and last Python's reader, for irregular rows."""
    if layout.separator == " ":
        piece = re.sub("  +", " ", piece).replace(" \n", "\n").replace("\n ", "\n").strip(" ")
    read_csv = partial(pl.read_csv, has_header=False, separator=layout.separator)
    content = piece.encode()
    width, schema = len(layout.names), dict.fromkeys(layout.names, pl.String())
    if {layout.decimal_marks.get(name, ".") for name in numeric} == {"."}:
        with suppress(pl.exceptions.PolarsError):
            return read_csv(content, schema=schema | dict.fromkeys(numeric, pl.Float64()))
    with suppress(pl.exceptions.PolarsError):
        return read_csv(content, schema=schema)
    return read_csv(_regular(piece, layout.separator, width, notices), schema=schema)


def _regular(piece: str, separator: str, width: int, notices: Notices) -> bytes:
    """The same rows, each with `width` cells and with standard quoting."""
    reader = csv.reader(io.StringIO(piece), delimiter=separator, skipinitialspace=True)
    writer = csv.writer(regular := io.StringIO(), delimiter=separator, lineterminator="\n")
    rows, spans_many_lines = 0, False
    for row in reader:
        rows += 1
        spans_many_lines |= reader.line_num > rows and any(x.count("\n") > 20 for x in row)
        notices.add("cells beyond the header's columns", sum(bool(x.strip()) for x in row[width:]))
        writer.writerow(row[:width] + [""] * (width - len(row)))
    if rows < 0.9 * reader.line_num and spans_many_lines:
        raise LatentwatchError("a quotation mark is never closed; remove it or close it")
    return regular.getvalue().encode()
