"""Write tables as CSV or Parquet, whole or piece by piece."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl

from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError

_FORMULA = r"^([=+\-@\t\r])"


class TableWriter(ExitStack):
    """Writes a table in pieces. The file appears atomically, if the `with` block succeeds."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        check_output(path)
        self._draft = self.enter_context(replacing(path))
        self._parts: list[Path] = []
        self._is_csv = path.suffix.lower() == ".csv"
        self._folder = self.enter_context(tempfile.TemporaryDirectory(dir=path.parent, prefix="."))
        self.push(self._join)

    def add(self, table: pl.DataFrame) -> None:
        if self._is_csv:
            with self._draft.open("ab") as file:
                _escape_table(table).write_csv(file, include_header=not file.tell())
        else:
            self._parts.append(Path(self._folder, f"{len(self._parts)}.arrow"))
            table.write_ipc(self._parts[-1])

    def _join(self, failure: object, *_: Any) -> None:
        if self._parts and not failure:
            parts = [pl.scan_ipc(part, glob=False) for part in self._parts]
            pl.concat(parts, how="diagonal_relaxed").sink_parquet(self._draft)


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise LatentwatchError(f"cannot tell the format of {path}; end it in .csv or .parquet")


def write_file(table: pl.DataFrame, path: Path) -> None:
    with TableWriter(path) as writer:
        writer.add(table)


def _escape_table(table: pl.DataFrame) -> pl.DataFrame:
    text = [column.cast(pl.String) for column in table if column.dtype in _TEXT_TYPES]
    table = table.with_columns(map(escape_formulas, text))
    names = escape_formulas(pl.Series(table.columns))
    return table.rename(dict(zip(table.columns, names, strict=True)))


_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)


def escape_formulas(text: pl.Series) -> pl.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_number = text.cast(pl.Float64, strict=False).is_not_null()
    return text.zip_with(is_number, text.str.replace(_FORMULA, "'$1"))
