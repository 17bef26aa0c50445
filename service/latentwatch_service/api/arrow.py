"""Arrow streams, in and out."""

import struct
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from flatbuffers.table import Table
from numpy.typing import NDArray

from latentwatch.batch import Batch, Floats, validated
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.formats.json import MAX_RECORDS
from latentwatch.model.manifest import Columns
from latentwatch.model.model import Scores
from latentwatch.tables.frames import to_padded_batch
from latentwatch_service.worker.entries import MAX_BODY_BYTES

_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_DAMAGE = (struct.error, ValueError, IndexError, TypeError, OSError, *_POLARS_ERRORS)
_DICTIONARY, _RECORDS = 2, 3  # kinds of message
_END = b"\xff\xff\xff\xff\0\0\0\0"
_FLOATS: dict[object, str] = {frozenset([pl.Float32]): "<f4", frozenset([pl.Float64]): "<f8"}


class _Part(NamedTuple):
    """A message that holds records, uncompressed and with no null in them."""

    rows: int
    starts: list[int]  # of its buffers, in the stream


def read_arrow(body: bytes, columns: Columns) -> Batch:
    try:
        schema, parts = _outline(body)
        if len(parts) == 1 and parts[0] and (plain := _plain_layout(schema, columns.sensors)):
            kind, places = plain
            rows, starts = parts[0]
            values = _matrix(body, kind, rows, [starts[2 * place + 1] for place in places])
            return validated(values, dict.fromkeys(columns.meta, [None] * rows), columns)
        return to_padded_batch(pl.read_ipc_stream(body), columns)
    except _DAMAGE as error:
        raise LatentwatchError(f"the body is not a sound Arrow stream: {error}") from None


def _matrix(body: bytes, kind: str, rows: int, starts: list[int]) -> Floats:
    step = starts[1] - starts[0]
    if step > 0 and starts == list(range(starts[0], starts[-1] + 1, step)):
        strides = np.dtype(kind).itemsize, step
        return np.ndarray((rows, len(starts)), kind, body, starts[0], strides).astype(float, "C")
    return np.stack([np.frombuffer(body, kind, rows, start) for start in starts], 1, dtype=float)


def write_scores(scores: Scores) -> bytes:
    """The columns of the JSON reply, with a row for each record."""
    thresholds = np.full(len(scores), scores.threshold)
    if scores.rejected or scores.missing or not len(scores):
        table = scores.to_polars(top_sensor=False)
        return _write(table.insert_column(3, pl.Series("threshold", thresholds)))
    blank, starts = _blank_reply(len(scores))
    reply, flags = bytearray(blank), np.packbits(scores.is_anomaly, bitorder="little")
    columns: list[NDArray[Any]] = [scores.score, scores.reconstruction_error, flags, thresholds]
    for start, column in zip(starts, columns, strict=True):
        reply[start : start + column.nbytes] = column.tobytes()
    return bytes(reply)


# Polars spends a third of the model's time on each column's bookkeeping. A sender repeats its
# schema and its size, so polars is asked about each once, and the numbers are moved by numpy.
@lru_cache(16)
def _plain_layout(schema: bytes, sensors: tuple[str, ...]) -> tuple[str, list[int]] | None:
    """The sensors' type and places, if the stream holds them alone, as one kind of float."""
    empty = pl.read_ipc_stream(schema + _END)
    kind = _FLOATS.get(frozenset(empty.dtypes))
    if kind is None or set(empty.columns) != set(sensors):
        return None
    return kind, [empty.get_column_index(sensor) for sensor in sensors]


@lru_cache(16)
def _blank_reply(rows: int) -> tuple[bytes, list[int]]:
    zeros = np.zeros(rows)
    blank = _write(
        pl.DataFrame(
            {
                "score": zeros,
                "reconstruction_error": zeros,
                "is_anomaly": zeros > 0,
                "threshold": zeros,
            }
        )
    )
    [part] = _outline(blank)[1]
    assert part
    return blank, part.starts[1::2]


def _write(table: pl.DataFrame) -> bytes:
    return table.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()


def _outline(body: bytes) -> tuple[bytes, list[_Part | None]]:
    """The schema's message and the others, checked: a reader allocates what a header claims."""
    at = rows = unpacked = 0
    schema, parts = b"", list[_Part | None]()
    while at + 8 <= len(body) and (length := struct.unpack_from("<I", body, at + 4)[0]):
        start, at = at + 8, at + 8 + length
        message = Table(body, start + struct.unpack_from("<I", body, start)[0])
        kind, size_at = body[message.Pos + message.Offset(6)], message.Offset(10)
        size = struct.unpack_from("<q", body, message.Pos + size_at)[0] if size_at else 0
        if not 0 <= size <= len(body) - at:
            raise ValueError("it is cut short")
        if kind in (_DICTIONARY, _RECORDS):
            batch = _child(message, 8)
            batch = _child(batch, 6) if kind == _DICTIONARY else batch
            nodes, buffers, compressed = _pairs(batch, 6), _pairs(batch, 8), batch.Offset(10)
            if nodes.min() < 0 or buffers.min() < 0 or buffers.max() > size:
                raise ValueError("its sizes do not fit")
            longest, nulls = nodes.max(axis=0).tolist()
            starts = (at + buffers[:, 0]).tolist()
            rows += longest * (kind == _RECORDS)
            unpacked += longest * len(nodes)
            if compressed:  # each buffer starts with its full length
                filled = compress(starts, buffers[:, 1].tolist())
                unpacked += sum(max(struct.unpack_from("<q", body, x)[0], 0) for x in filled)
            is_plain = (
                not (compressed or nulls) and kind == _RECORDS and nodes[:, 0].min() == longest
            )
            parts.append(_Part(longest, starts) if is_plain else None)
        elif not schema:
            schema = body[:at]
        if rows > MAX_RECORDS or unpacked > 2 * MAX_BODY_BYTES:
            raise TooLargeError(
                f"the stream holds over {MAX_RECORDS:,} records, or unpacks too far"
            )
        at += size
    return schema, parts


def _child(table: Table, field: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Pos + table.Offset(field)))


def _pairs(table: Table, field: int) -> np.typing.NDArray[np.int64]:
    offset = table.Offset(field)
    count, start = (table.VectorLen(offset), table.Vector(offset)) if offset else (0, 0)
    return np.frombuffer(table.Bytes, "<i8", 2 * count, start).reshape(-1, 2)
