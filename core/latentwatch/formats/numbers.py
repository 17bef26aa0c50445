"""Read a column's cells as numbers or as text."""

import numpy as np
import polars as pl

from latentwatch.batch import DECIMAL_COMMA, WORDS

_TRUTHS = {word: str(value) for word, value in WORDS.items() if not np.isnan(value)}


def numbers(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """A column as floats, and which of its cells hold text. Those and blanks are NaN."""
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        text = pl.repeat(False, len(column), eager=True)
        return column.cast(pl.Float64).fill_null(np.nan), text
    column = as_text(column)
    values = column.cast(pl.Float64, strict=False)
    if values.null_count() > column.null_count():
        column = column.str.strip_chars().str.to_lowercase().replace(_TRUTHS | {"": None})
        column = column.str.replace("\N{MINUS SIGN}", "-")
        if column.str.contains(DECIMAL_COMMA).any():
            column = column.str.replace(r"^([+-]?\d+),(\d+)$", "${1}.${2}")
        values = column.cast(pl.Float64, strict=False)
    return values.fill_null(np.nan), values.is_null() & column.is_not_null()


def as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    return column.cast(pl.String)
