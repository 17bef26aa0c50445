"""The decode stage over HTTP: receive request bodies, and read them as one batch."""

import asyncio
import gzip
import io
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from fastapi import HTTPException, Request

from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError
from latentwatch.formats import block
from latentwatch.formats.json import JsonReader
from latentwatch.formats.records import Decoded, combine
from latentwatch.limits import MAX_BODY_BYTES, check_body_size, check_table_size

ARROW = b"\xff\xff\xff\xff"  # the first bytes of an Arrow stream
HEADER_LINES = 100  # that a CSV body may have beside its records

is_json = re.compile(rb"(\xef\xbb\xbf)?\s*([{\[]|$)").match


@dataclass(frozen=True, slots=True)
class DecodedBodies:
    batch: Batch
    bounds: list[tuple[int, int]]  # each body's rows in the batch
    errors: dict[int, LatentwatchError]  # for each body that could not be read, and has no rows


async def receive_body(request: Request) -> bytes:
    headers = dict(request.scope["headers"])
    check_body_size(int(headers.get(b"content-length", 0)))
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        check_body_size(size := size + len(chunk))
    body = b"".join(chunks)
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip"):
        raise HTTPException(415, "gzip is the only Content-Encoding that is supported")
    return await asyncio.to_thread(_gunzip, body) if encoding == b"gzip" else body


def decode_bodies(bodies: Sequence[bytes], reader: JsonReader) -> DecodedBodies:
    parts, counts, errors = [], [], {}
    for number, body in enumerate(bodies):
        try:
            parts.append(_decode(body, reader))
            counts.append(len(parts[-1]))
        except LatentwatchError as error:
            errors[number] = type(error)(str(error))  # its traceback would hold the parsed body
            counts.append(0)
    bounds = list(pairwise(accumulate(counts, initial=0)))
    return DecodedBodies(combine(parts, reader.columns), bounds, errors)


def _decode(body: bytes, reader: JsonReader) -> Decoded:
    """The first bytes tell the format, since senders seldom set the content type."""
    if is_json(body):
        return reader.read(body)
    if body.startswith(block.MAGIC):
        return block.decode(body, reader.columns)
    # These need polars, which a service that gets only JSON never loads.
    from latentwatch.formats.arrow import read_arrow
    from latentwatch.formats.frame import read_frame
    from latentwatch.tables.reader import Reader

    if body.startswith(ARROW):
        return read_arrow(body, reader.columns)
    check_table_size(max(body.count(b"\n"), body.count(b"\r")) - HEADER_LINES)
    try:
        table = Reader(reader.columns).read_bytes(body)
    except LatentwatchError as error:
        raise LatentwatchError(f"the body is not JSON, and as CSV: {error}") from None
    return read_frame(table, reader.columns)


def _gunzip(body: bytes) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise LatentwatchError(f"the body is not gzip: {error}") from None
    check_body_size(len(body))
    return body
