"""Read and write CSV and Parquet files."""

import csv
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError, listing

_PARQUET = (".parquet", ".pq")
_TEXT = (".csv", ".tsv")
_DECIMAL_COMMA = r"^\s*([+-]?\d*),(\d+(?:[eE][+-]?\d+)?)\s*$"
_FORMULA = r"^([=+\-@\t\r])"


def read_files(paths: Sequence[Path]) -> pl.DataFrame:
    """Read files, or the CSV and Parquet files in folders, as one table."""
    files = [file for path in paths for file in _files_at(path)]
    tables = [_read_file(file) for file in files]
    for file, table in zip(files, tables, strict=True):
        if odd := sorted(set(table.columns) ^ set(tables[0].columns)):
            raise LatentwatchError(
                f"{files[0]} and {file} differ in columns {listing(odd)}; "
                "give files with the same columns"
            )
    return pl.concat(tables, how="diagonal_relaxed")


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".csv", *_PARQUET):
        raise LatentwatchError(f"cannot tell the format of {path}; end it in .csv or .parquet")


def write_file(table: pl.DataFrame, path: Path) -> None:
    check_output(path)
    with replacing(path) as draft:
        if path.suffix.lower() in _PARQUET:
            table.write_parquet(draft)
        else:
            _defused(table).write_csv(draft)


def _defused(table: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = [column.cast(pl.String) for column in table if column.dtype in _WORDY]
    table = table.with_columns(map(_defused_text, text))
    names = _defused_text(pl.Series(table.columns))
    return table.rename(dict(zip(table.columns, names, strict=True)))


_WORDY = (pl.String, pl.Categorical, pl.Enum)


def _defused_text(text: pl.Series) -> pl.Series:
    is_number = text.cast(pl.Float64, strict=False).is_not_null()
    return text.zip_with(is_number, text.str.replace(_FORMULA, "'$1"))


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise LatentwatchError(f"{path} does not exist; check the path")
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in _PARQUET + _TEXT)
    if not files:
        raise LatentwatchError(f"the folder {path} holds no .csv or .parquet file; name a file")
    return files


def _read_file(path: Path) -> pl.DataFrame:
    try:
        if path.suffix.lower() in _PARQUET:
            table = pl.read_parquet(path, glob=False)
        else:
            table = _read_text(path)
    except (OSError, UnicodeError, csv.Error, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise LatentwatchError(
            f"cannot read {path}: {cause}; give Parquet, or UTF-8 CSV with the names on line 1"
        ) from None
    if table.is_empty():
        raise LatentwatchError(f"{path} holds no rows; give a file with data")
    return table


def _read_text(path: Path) -> pl.DataFrame:
    """Every cell stays text here, so that an id of 007 survives and a stray word can be named."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        header = file.readline(2**22)
    line_end = "\r" if header.endswith("\r") else "\n"
    splits = {mark: next(csv.reader([header], delimiter=mark), []) for mark in ";\t,|"}
    separator = max(splits, key=lambda mark: len(splits[mark]))
    names = [name.strip() or f"column_{at}" for at, name in enumerate(splits[separator], 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise LatentwatchError(f"{path} has two columns named {listing(twice)}; rename one")
    table = pl.read_csv(
        path,
        separator=separator,
        eol_char=line_end,
        new_columns=names,
        infer_schema=False,
        glob=False,
    )
    if separator == ";":  # how spreadsheets save where the comma is the decimal mark
        table = table.select(pl.all().str.replace(_DECIMAL_COMMA, "${1}.${2}"))
    return table.filter(pl.any_horizontal(pl.all().is_not_null()))
