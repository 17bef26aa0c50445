"""Read the mapping from OPC UA nodes to assets and sensors: a CSV file, perhaps from Excel."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from asyncua import ua

from latentwatch.errors import LatentwatchError
from latentwatch.formats.names import fold
from latentwatch.tables.encoding import decoded

COLUMNS = ("node", "asset", "sensor")


class Tag(NamedTuple):
    node: str
    asset: str
    sensor: str


def read_nodes(path: Path) -> list[Tag]:
    """Other columns are ignored, and so are rows with no sensor."""
    try:
        return _tags(_text(path.read_bytes()))
    except (OSError, ValueError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LatentwatchError(
            f"cannot read {path}: {cause}; it needs the columns node, asset and sensor, "
            "and --list writes such a file"
        ) from None


def _text(content: bytes) -> str:
    if (text := decoded(io.BytesIO(content))) is None:
        raise ValueError("it is not text; if it is a workbook, save it as CSV")
    return text.read()


def _tags(text: str) -> list[Tag]:
    heading = next((line for line in text.splitlines() if "node" in line.lower()), "")
    separator = max(",;\t", key=heading.count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows = ([fold(cell) for cell in row] for row in reader)
    if not (names := next((row for row in rows if set(COLUMNS) <= set(row)), None)):
        raise ValueError("it has no such heading")
    first = names.index("node")
    tags: dict[tuple[str, str], Tag] = {}
    for row in reader:
        if (surplus := len(row) - len(names)) > 0 and any(row[len(names) :]):
            # A node id holds `;`, and may have been written with no quotes.
            row[first : first + surplus + 1] = [separator.join(row[first : first + surplus + 1])]
        cells = dict(zip(names, row, strict=False))
        tag = Tag(*(cells.get(name, "").strip() for name in COLUMNS))
        if not tag.sensor or tag.node.startswith("#"):
            continue
        try:
            ua.NodeId.from_string(tag.node).to_binary()
        except Exception:  # the library raises whatever its parts raise
            raise ValueError(
                f"on line {reader.line_num}, {tag.node!r} is not a node id such as "
                "ns=2;s=Pump1.Flow or ns=3;i=1001"
            ) from None
        if tags.setdefault((tag.asset, fold(tag.sensor)), tag).node != tag.node:
            raise ValueError(
                f"line {reader.line_num} gives a second node for the sensor {tag.sensor!r} "
                f"of {tag.asset!r}"
            )
    if not tags:
        raise ValueError("it lists no node with a sensor")
    return list(tags.values())
