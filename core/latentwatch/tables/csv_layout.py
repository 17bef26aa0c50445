"""Find the table in the first lines of a text: its separator, header, and ways with numbers."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from latentwatch.batch import WORDS
from latentwatch.errors import LatentwatchError
from latentwatch.formats.dates import CLOCK, MOMENT

SAMPLE_ROWS, SAMPLE_CELLS = 300, 2000
PLAIN_ROWS = 8  # enough to pass any rows of units under a header that is known
SEPARATORS = ";\t|, "  # the comma comes late, since it is also a decimal mark

_NUMBER = re.compile(
    r"(?i)[+\-\N{MINUS SIGN}]?[.,]?\d[\d.,' \xa0\u202f]*(e[+-]?\d+)?$|-?inf|true$|false$"
)
_TIME = re.compile(f"{MOMENT}|{CLOCK.removeprefix('(?i)')}")
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(\{0}\d{{3}})+$"  # as 1,234 or 1.234 may be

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
        head = "\n".join(first_lines)  # no number can hold a comma, so more rows tell nothing
    separator, lines, rows = _best_split(head)
    width = Counter(len(row) for row in rows if any(row)).most_common(1)[0][0]
    first = _first_data_row(rows, width)
    header = _header(rows[:first], width)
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


def _best_split(head: str) -> tuple[str, list[int], list[Row]]:
    """The first separator that cuts most lines alike, each row's first line, and the rows."""
    splits = []
    for separator in (mark for mark in SEPARATORS if mark in head or mark == ","):
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        lines, rows, cells = [0], [], 0
        for row in islice(reader, SAMPLE_ROWS):
            rows.append([cell.strip() for cell in row])
            lines.append(reader.line_num)
            if (cells := cells + len(row)) > SAMPLE_CELLS and len(rows) > 30:
                break
        widths = Counter(len(row) for row in rows[len(rows) // 3 :] if any(row))
        if not widths:
            continue
        [(width, count)] = widths.most_common(1)
        splits.append((separator, lines, rows))
        in_cells = next(len(row) for row in rows if any(row)) == 1 and _is_table(head, rows)
        if width > 1 and count >= widths.total() / 2 and not in_cells:
            return splits[-1]
    if not splits:
        raise LatentwatchError("it holds no rows")
    return next((split for split in splits if split[0] == ","), splits[0])


def _is_table(head: str, rows: Sequence[Row]) -> bool:
    """Whether commas cut every line alike, the first too: then another mark is only text."""
    widths = {len(row) for row in islice(csv.reader(io.StringIO(head)), len(rows)) if row}
    return len(widths) == 1 and widths != {1}


def _kind(cell: str) -> str:
    if cell.lower() in ("nan", "nat") or (cell.lower() in WORDS and not _NUMBER.match(cell)):
        return "blank"
    return "time" if _TIME.match(cell) else "number" if _NUMBER.match(cell) else "text"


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
        counts_up = [cell for cell in row if cell] == list(map(str, range(width - row.count(""))))
        return found["number"] > found["text"] and len(row) > width / 2 and not counts_up

    filled = [place for place, row in enumerate(rows) if any(row)]
    for at, place in enumerate(filled):  # a title may look like data, but a header follows it
        following = [
            is_data(rows[x]) or "number" in map(_kind, rows[x]) for x in filled[at + 1 : at + 2]
        ]
        if is_data(rows[place]) and all(following):
            return place
    return min(filled[0] + 1, len(rows))


def _header(above: Sequence[Row], width: int) -> int | None:
    """Titles have few cells and units repeat, so it is the fullest row of the last paragraph."""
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
        name = " ".join(unicodedata.normalize("NFC", cell).split()) or f"column_{place}"
        if name in names:
            raise LatentwatchError(f"it has two columns named {name!r}; rename one")
        names[name] = None
    return list(names)


def _column(rows: Sequence[Row], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row) and row[place]]


def _mostly_numbers(cells: Sequence[str]) -> list[str]:
    found = [cell for cell in cells if _NUMBER.match(cell) and not _TIME.match(cell)]
    return found if len(found) > len(cells) / 2 else []


def _decimal_marks(columns: dict[str, list[str]], separator: str) -> dict[str, str]:
    """1,234 proves nothing, so a column that holds only such numbers follows the others."""
    if separator == "," and "," not in "".join(chain.from_iterable(columns.values())):
        return dict.fromkeys(columns, ".")
    grouped = {mark: re.compile(_GROUPED.format(mark)).match for mark in ".,"}

    def proven(cells: Sequence[str]) -> str | None:
        lasts = ((max(".,", key=cell.rfind), cell) for cell in cells)
        marks = Counter(mark for mark, cell in lasts if mark in cell and not grouped[mark](cell))
        return marks.most_common(1)[0][0] if marks else None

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
