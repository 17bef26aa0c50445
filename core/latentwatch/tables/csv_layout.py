"""Find the table in the first lines of a text: its separator, header and decimal marks."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from latentwatch.errors import LatentwatchError
from latentwatch.formats.names import MAX_FOLDED_LENGTH, fold
from latentwatch.formats.numbers import STATUS_WORDS, parse_number, proven_mark
from latentwatch.formats.timestamps import CLOCK, MOMENT

SAMPLE_ROWS, SAMPLE_CELLS = 300, 2000
PLAIN_ROWS = 8  # enough to pass any rows of units under a header that is known
SEPARATORS = ";\t|, "  # the comma comes late, since it is also a decimal mark

_TIME = re.compile(f"{MOMENT}|{CLOCK.removeprefix('(?i)')}")

Row = list[str]


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    names: list[str]
    header_line: int | None  # from 1
    lines_before_data: int
    decimal_marks: dict[str, str]  # of the columns that hold numbers
    fractional: list[str]  # those of them that cannot be identifiers


def find_layout(head: str, sensors: Collection[str]) -> CsvLayout:
    first_lines = head.split("\n", PLAIN_ROWS)[:PLAIN_ROWS]
    if sensors and '"' not in head and set(sensors) <= set(first_lines[0].split(",")):
        head = "\n".join(first_lines)  # no number can hold a comma, so a few rows are enough
    separator, lines, rows = _best_split(head)
    width = Counter(len(row) for row in rows if any(row)).most_common(1)[0][0]
    first = _first_data_row(rows, width)
    header = _header(rows[:first], width)
    # The shape of a few rows can mislead, so a model's sensors have the last word.
    wanted = set(map(fold, sensors))
    if wanted and (header is None or not _names_sensors(rows[header], wanted)):
        separator, lines, rows, header = _split_at(head, wanted) or (separator, lines, rows, header)
    if header is not None and _names_sensors(rows[header], wanted):
        first = header + 1 + _count_unit_rows(rows[header + 1 :])
    data = [row for row in rows[first:] if any(row)]
    given = [] if header is None else rows[header]
    if given and sum(any(row[len(given) :]) for row in data) > len(data) / 2:
        raise LatentwatchError(
            f"line {lines[first] + 1} has {len(data[0])} fields, but the header has {len(given)}; "
            "name every column, and put quotes round numbers that hold the separator"
        )
    names = _unique(given or [""] * width)
    columns = {name: _column(data, place) for place, name in enumerate(names)}
    # A column that is empty so far may hold numbers further on.
    numeric = {
        name: x for name, cells in columns.items() if (x := _mostly_numbers(cells)) or not cells
    }
    return CsvLayout(
        separator=separator,
        names=names,
        header_line=None if header is None else lines[header] + 1,
        lines_before_data=lines[first],
        decimal_marks=_decimal_marks(numeric, separator),
        fractional=[name for name, cells in numeric.items() if re.search("[.,]", "".join(cells))],
    )


def widest_row(head: str) -> int:
    """Roughly the most cells on one line, found without parsing. A name may have a few words."""
    return max(
        max(*map(line.count, SEPARATORS.strip(" ")), len(re.findall(" +", line[: 2**20])) // 8)
        for line in head.split("\n")
    )


def _splits(head: str) -> Iterator[tuple[str, list[int], list[Row]]]:
    """Each separator that occurs, with each row's first line and the rows."""
    for separator in (mark for mark in SEPARATORS if mark in head or mark == ","):
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        lines, rows, cells = [0], [], 0
        for row in islice(reader, SAMPLE_ROWS):
            rows.append([cell.strip() for cell in row])
            lines.append(reader.line_num)
            if (cells := cells + len(row)) > SAMPLE_CELLS and len(rows) > 30:
                break
        yield separator, lines, rows


def _names_sensors(row: Row, wanted: set[str]) -> bool:
    return len(wanted.intersection(map(fold, row))) >= max(2, len(wanted) / 2)


def _split_at(head: str, wanted: set[str]) -> tuple[str, list[int], list[Row], int] | None:
    """The first split under which a row names the sensors, with that row's place."""
    for separator, lines, rows in _splits(head):
        if found := [place for place, row in enumerate(rows) if _names_sensors(row, wanted)]:
            return separator, lines, rows, rows.index(rows[found[-1]])  # a preamble may list them
    return None


def _count_unit_rows(rows: Sequence[Row]) -> int:
    """How many rows below a header hold units or descriptions, and are no records."""
    last = next(filter(any, reversed(rows)), [])
    time = next((place for place, cell in enumerate(last) if _kind(cell) == "time"), None)

    def is_record(row: Row) -> bool:
        kinds = list(map(_kind, row))
        if time is not None and kinds[time : time + 1] == ["text"]:
            return any(map(str.isdigit, row[time])) and "number" in kinds
        numbers = {cell for cell, kind in zip(row, kinds, strict=True) if kind == "number"}
        return "time" in kinds or bool(
            numbers - {"1"} if "text" in kinds else numbers
        )  # 1: no unit

    return next((place for place, row in enumerate(rows) if is_record(row)), 0)


def _best_split(head: str) -> tuple[str, list[int], list[Row]]:
    """The first split that gives most rows the same number of cells."""
    splits = []
    for separator, lines, rows in _splits(head):
        widths = Counter(len(row) for row in rows[len(rows) // 3 :] if any(row))
        if not widths:
            continue
        [(width, count)] = widths.most_common(1)
        splits.append((separator, lines, rows))
        is_only_text = next(len(row) for row in rows if any(row)) == 1 and _is_table(head, rows)
        if width > 1 and count >= widths.total() / 2 and not is_only_text:
            return splits[-1]
    if not splits:
        raise LatentwatchError("it holds no rows")
    return next((split for split in splits if split[0] == ","), splits[0])


def _is_table(head: str, rows: Sequence[Row]) -> bool:
    """Whether commas split every line alike. Any other separator is then only text."""
    widths = {len(row) for row in islice(csv.reader(io.StringIO(head)), len(rows)) if row}
    return len(widths) == 1 and widths != {1}


def _kind(cell: str) -> str:
    if cell.lower() in STATUS_WORDS:
        return "blank"
    return "time" if _TIME.match(cell) else "text" if parse_number(cell, ".") is None else "number"


def _first_data_row(rows: Sequence[Row], width: int) -> int:
    """The first row that has times and numbers where the later rows have them."""
    later = [row for row in rows[len(rows) // 2 :] if any(row)][-20:] or rows
    usual = [Counter(map(_kind, _column(later, place))) for place in range(width)]
    times = [place for place, kinds in enumerate(usual) if kinds["time"] > kinds.total() / 2]
    numbers = [
        place for place, kinds in enumerate(usual) if kinds["number"] >= max(kinds["text"], 1)
    ]

    def is_data(row: Row) -> bool:
        kinds = [_kind(cell) for cell in row] + ["blank"] * width
        if times and kinds[times[0]] != "blank":
            return kinds[times[0]] == "time" and len(row) > width / 2
        found = Counter(kinds[place] for place in numbers)
        numbers_columns = [cell for cell in row if cell] == list(
            map(str, range(width - row.count("")))
        )
        return found["number"] > found["text"] and len(row) > width / 2 and not numbers_columns

    filled = [place for place, row in enumerate(rows) if any(row)]
    for at, place in enumerate(filled):  # a title may look like data, but a header follows it
        following = [
            is_data(rows[x]) or "number" in map(_kind, rows[x]) for x in filled[at + 1 : at + 2]
        ]
        if is_data(rows[place]) and all(following):
            return place
    return min(filled[0] + 1, len(rows))


def _header(above: Sequence[Row], width: int) -> int | None:
    """The row with the most distinct cells: titles have few, and units repeat."""
    best, most = None, 0
    for place in reversed(range(len(above))):
        distinct = len(set(above[place]) - {""})
        if not distinct and best is not None:
            break
        if distinct >= max(most, width / 2):
            best, most = place, distinct
    return best


def _unique(cells: Row) -> list[str]:
    names: dict[str, None] = {}
    for place, cell in enumerate(cells, 1):
        composed = unicodedata.normalize("NFC", cell) if len(cell) <= MAX_FOLDED_LENGTH else cell
        name = " ".join(composed.split()) or f"column_{place}"
        if name in names:
            raise LatentwatchError(f"it has two columns named {name!r}; rename one")
        names[name] = None
    return list(names)


def _column(rows: Sequence[Row], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row) and row[place]]


def _mostly_numbers(cells: Sequence[str]) -> list[str]:
    found = [cell for cell in cells if _kind(cell) == "number"]
    return found if len(found) > len(cells) / 2 else []


def _decimal_marks(columns: dict[str, list[str]], separator: str) -> dict[str, str]:
    """Each column's decimal mark. A column of ambiguous numbers (1,234) follows the others."""
    if separator == "," and "," not in "".join(chain.from_iterable(columns.values())):
        return dict.fromkeys(columns, ".")

    def proven(cells: Sequence[str]) -> str | None:
        marks = Counter(filter(None, map(proven_mark, cells)))
        if marks:
            return marks.most_common(1)[0][0]
        return "." if separator == "," and "." in "".join(cells) else None

    marks = {name: proven(cells) for name, cells in columns.items()}
    if known := Counter(filter(None, marks.values())):
        usual = known.most_common(1)[0][0]
    else:
        doubtful = next((x for cells in columns.values() for x in cells if "," in x), None)
        if doubtful and separator != ";":
            raise LatentwatchError(
                f"{doubtful!r} may have a decimal comma or a thousands separator; "
                "save the file with decimal points and no separators"
            )
        usual = "," if doubtful else "."
    return {name: mark or usual for name, mark in marks.items()}
