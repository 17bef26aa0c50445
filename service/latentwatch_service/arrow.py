"""Arrow streams, in and out."""

import struct

import numpy as np
import polars as pl
from flatbuffers.table import Table

from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.manifest import Columns
from latentwatch.model import Scores
from latentwatch.records import MAX_RECORDS
from latentwatch.tables import to_padded_batch
from latentwatch_service.entries import MAX_BODY_BYTES

_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_DAMAGE = (struct.error, ValueError, TypeError, OSError, *_POLARS_ERRORS)
_DICTIONARY, _RECORDS = 2, 3  # kinds of message


def read_arrow(body: bytes, columns: Columns) -> Batch:
    try:
        _check_sizes(body)
        return to_padded_batch(pl.read_ipc_stream(body), columns)
    except _DAMAGE as error:
        raise LatentwatchError(f"the body is not a sound Arrow stream: {error}") from None


def write_scores(scores: Scores) -> bytes:
    """The columns of the JSON reply, with a row for each record."""
    if scores.rejected or scores.missing:
        table = scores.to_polars(top_sensor=False)
    else:
        table = pl.DataFrame(
            {name: scores[name] for name in ("score", "reconstruction_error", "is_anomaly")}
        )
    table.insert_column(3, pl.Series("threshold", np.full(len(table), scores.threshold)))
    return table.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()


def _check_sizes(body: bytes) -> None:
    """A reader allocates what the headers claim, so they are held to the limits first."""
    at = rows = unpacked = 0
    while at + 8 <= len(body) and (length := struct.unpack_from("<I", body, at + 4)[0]):
        start, at = at + 8, at + 8 + length
        message = Table(body, start + struct.unpack_from("<I", body, start)[0])
        kind = body[message.Pos + message.Offset(6)]
        size = (
            struct.unpack_from("<q", body, message.Pos + message.Offset(10))[0]
            if message.Offset(10)
            else 0
        )
        if not 0 <= size <= len(body) - at:
            raise ValueError("it is cut short")
        if kind in (_DICTIONARY, _RECORDS):
            batch = _child(message, 8)
            batch = _child(batch, 6) if kind == _DICTIONARY else batch
            lengths, buffers = _pairs(batch, 6)[:, 0], _pairs(batch, 8)
            if (lengths < 0).any() or (buffers < 0).any() or (buffers > size).any():
                raise ValueError("its sizes do not fit")
            rows += int(lengths.max(initial=0)) * (kind == _RECORDS)
            unpacked += int(lengths.sum(dtype=float))
            if batch.Offset(10):  # compressed: each buffer starts with its full length
                starts = buffers[buffers[:, 1] > 0, 0].tolist()
                unpacked += sum(max(struct.unpack_from("<q", body, at + x)[0], 0) for x in starts)
        if rows > MAX_RECORDS or unpacked > 2 * MAX_BODY_BYTES:
            raise TooLargeError(
                f"the stream holds over {MAX_RECORDS:,} records, or unpacks too far"
            )
        at += size


def _child(table: Table, field: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Pos + table.Offset(field)))


def _pairs(table: Table, field: int) -> np.typing.NDArray[np.int64]:
    offset = table.Offset(field)
    count, start = (table.VectorLen(offset), table.Vector(offset)) if offset else (0, 0)
    return np.frombuffer(table.Bytes, "<i8", 2 * count, start).reshape(-1, 2)
