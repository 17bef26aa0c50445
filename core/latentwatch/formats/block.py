"""A block: many records in one binary message, with their column names.

The layout is `MAGIC`, the header's length as a little-endian uint32, the header as JSON, then
the readings row by row as little-endian float64. NaN is a missing reading, but for the two
that `batch.py` gives another meaning. If most cells are absent, the header gives the number of
`records`, and only the other cells follow: their values, then their flat indices as uint32.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np

from latentwatch.batch import ABSENT, Batch, Floats, Scalar, is_absent
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.formats.records import layout_of
from latentwatch.limits import check_table_size, check_width

MAGIC = b"\x00LW1"  # No JSON starts with a zero byte. The digit is the format version.
MAX_RECORDS = 2048
MAX_VALUES = 65_536  # 512 KiB

_HEADER_AT = len(MAGIC) + 4


class _Header(msgspec.Struct):
    sensors: tuple[str, ...]
    meta: dict[str, list[Scalar]]
    records: Annotated[int, msgspec.Meta(ge=0, le=MAX_RECORDS)] | None = None


_decode_header = msgspec.json.Decoder(_Header).decode


def split(batch: Batch) -> Iterator[Batch]:
    """Cut a batch into parts that each fit one stream entry."""
    most = max(1, min(MAX_RECORDS, MAX_VALUES // batch.values.shape[1]))
    for start in range(0, len(batch), most):
        yield batch.slice(start, start + most)


def encode(batch: Batch, sensors: Sequence[str]) -> bytes:
    meta = {key: column for key, column in batch.meta.items() if column.count(None) < len(column)}
    fields: dict[str, object] = {"sensors": sensors, "meta": meta}
    values = np.ascontiguousarray(batch.values, "<f8")
    if batch.rejected:  # blank, so that the reader rejects these rows too
        values = values.copy()
        values[list(batch.rejected)] = np.nan
    cells = [values.data]
    if not batch.is_complete and len(named := np.flatnonzero(~is_absent(values))) < values.size / 2:
        fields["records"], cells = len(batch), [values.take(named).data, named.astype("<u4").data]
    header = msgspec.json.encode(fields)
    header += b" " * (-len(header) % 8)  # keeps the readings aligned
    return b"".join((MAGIC, len(header).to_bytes(4, "little"), header, *cells))


def decode(content: bytes, columns: Columns) -> Batch:
    """Read a block for a model, which need not be the model that it was written for."""
    sensors, values, meta = unpack(content)
    check_width(len(sensors) + len(meta), len(columns.sensors))
    places = {key: place for place, key in enumerate(sensors) if key not in meta}
    layout = layout_of(columns, (*places, *meta))
    if layout.reading_keys != list(sensors):
        values = np.column_stack([values, np.full(len(values), ABSENT)])
        values = values[:, [places.get(key, -1) for key in layout.reading_keys]]
    blank = [None] * len(values)
    return layout.batch(values, {key: meta.get(key, blank) for key in layout.meta_keys})


def unpack(content: bytes) -> tuple[tuple[str, ...], Floats, dict[str, list[Scalar]]]:
    """The sensors, readings and meta columns of a block, as they were written."""
    values_at = _HEADER_AT + int.from_bytes(content[len(MAGIC) : _HEADER_AT], "little")
    try:
        header = _decode_header(memoryview(content)[_HEADER_AT:values_at])
        values = _values(memoryview(content)[values_at:], header).reshape(-1, len(header.sensors))
    except (ValueError, IndexError, RecursionError) as error:
        raise LatentwatchError(f"the block is damaged: {error}") from None
    if any(len(column) != len(values) for column in header.meta.values()):
        raise LatentwatchError("the block is damaged: its columns differ in length")
    if len(values) > MAX_RECORDS:
        raise LatentwatchError(f"the block holds more than {MAX_RECORDS:,} records")
    return header.sensors, values, header.meta


def _values(content: memoryview, header: _Header) -> Floats:
    if header.records is None:
        return np.frombuffer(content, "<f8")
    check_table_size(header.records, len(header.sensors))
    values, end = np.full(header.records * len(header.sensors), ABSENT), len(content) // 12 * 8
    values[np.frombuffer(content[end:], "<u4")] = np.frombuffer(content[:end], "<f8")
    return values
