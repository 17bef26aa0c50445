"""Read and write Arrow streams."""

import struct
from itertools import compress

import numpy as np
import polars as pl
from flatbuffers.table import Table

from latentwatch.batch import Batch
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.formats.frame import read_frame
from latentwatch.formats.zones import with_known_zones
from latentwatch.limits import MAX_BODY_BYTES, MAX_RECORDS

MAX_TEXT_BYTES = 4 * MAX_BODY_BYTES

_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_DAMAGE = (struct.error, ValueError, IndexError, TypeError, OSError, *_POLARS_ERRORS)
_DICTIONARY, _RECORDS = 2, 3  # kinds of message
# Offsets of fields in the flatbuffers Message, DictionaryBatch and RecordBatch.
_KIND, _HEADER, _BODY_LENGTH = 6, 8, 10
_DICTIONARY_DATA = 6
_NODES, _BUFFERS, _COMPRESSION = 6, 8, 10


def read_arrow(body: bytes, columns: Columns) -> Batch:
    try:
        _check_sizes(body)
        table = with_known_zones(pl.read_ipc_stream(body))
        if sum(map(_text_bytes, table)) > MAX_TEXT_BYTES:
            raise TooLargeError(
                f"the stream's text unpacks to over {MAX_TEXT_BYTES // 2**20} MiB; send it in parts"
            )
        return read_frame(table, columns)
    except _DAMAGE as error:
        raise LatentwatchError(f"the body is not a valid Arrow stream: {error}") from None


def write_arrow(table: pl.DataFrame) -> bytes:
    return table.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()


def _check_sizes(body: bytes) -> None:
    """Check each message's header first, because a reader allocates whatever a header claims."""
    at = rows = unpacked = 0
    while at + 8 <= len(body) and (length := struct.unpack_from("<I", body, at + 4)[0]):
        start, at = at + 8, at + 8 + length
        message = Table(body, start + struct.unpack_from("<I", body, start)[0])
        kind, size_at = body[message.Pos + message.Offset(_KIND)], message.Offset(_BODY_LENGTH)
        size = struct.unpack_from("<q", body, message.Pos + size_at)[0] if size_at else 0
        if not 0 <= size <= len(body) - at:
            raise ValueError("it is cut short")
        if kind in (_DICTIONARY, _RECORDS):
            batch = _child(message, _HEADER)
            batch = _child(batch, _DICTIONARY_DATA) if kind == _DICTIONARY else batch
            nodes, buffers = _pairs(batch, _NODES), _pairs(batch, _BUFFERS)
            if nodes.min() < 0 or buffers.min() < 0 or buffers.max() > size:
                raise ValueError("its sizes do not fit")
            longest = int(nodes[:, 0].max())
            rows += longest * (kind == _RECORDS)
            unpacked += longest * len(nodes)
            if batch.Offset(_COMPRESSION):  # each buffer then starts with its full length
                filled = compress((at + buffers[:, 0]).tolist(), buffers[:, 1].tolist())
                unpacked += sum(max(struct.unpack_from("<q", body, x)[0], 0) for x in filled)
        if rows > MAX_RECORDS or unpacked > 2 * MAX_BODY_BYTES:
            raise TooLargeError(
                f"the stream holds over {MAX_RECORDS:,} records, or unpacks to over "
                f"{2 * MAX_BODY_BYTES // 2**20} MiB; send it in parts"
            )
        at += size


def _text_bytes(column: pl.Series) -> float:
    """The size of a column's text. In a dictionary or a view, every row may share one long text."""
    match column.dtype:
        case pl.Struct():
            return sum(map(_text_bytes, column.struct.unnest()))
        case pl.List() | pl.Array():
            return _text_bytes(column.explode())
        case pl.Categorical() | pl.Enum():
            sizes = column.cat.len_bytes()
        case pl.String():
            sizes = column.str.len_bytes()
        case pl.Binary():
            sizes = column.bin.size()
        case _:
            return 0
    return float(sizes.cast(pl.Float64).sum())


def _child(table: Table, field: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Pos + table.Offset(field)))


def _pairs(table: Table, field: int) -> np.typing.NDArray[np.int64]:
    offset = table.Offset(field)
    count, start = (table.VectorLen(offset), table.Vector(offset)) if offset else (0, 0)
    return np.frombuffer(table.Bytes, "<i8", 2 * count, start).reshape(-1, 2)
