"""Read a request's body into a batch, within the limits."""

import asyncio
import gzip
import io
import re
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.formats import block
from latentwatch.formats.json import MAX_RECORDS
from latentwatch.formats.records import RecordReader
from latentwatch_service.api.auth import Headers
from latentwatch_service.worker.entries import MAX_BODY_BYTES

ARROW = b"\xff\xff\xff\xff"
LARGE_BYTES = 2 * 2**20  # a larger body is read in a thread, so that other requests go on

_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*([{\[]|$)")


async def receive_body(receive: Receive, headers: Headers) -> bytes:
    _check_size(int(headers.get(b"content-length", 0)))
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message["body"])
        _check_size(size := size + len(message["body"]))
        more = message["more_body"]
    body = b"".join(chunks)
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding == b"identity":
        return body
    if encoding != b"gzip":
        raise HTTPException(415, "the only Content-Encoding that is taken is gzip")
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise LatentwatchError(f"the body is not gzip: {error}") from None
    _check_size(len(body))
    return body


async def read_body(body: bytes, reader: RecordReader) -> Batch:
    if len(body) < LARGE_BYTES:
        return _read_body(body, reader)
    return await asyncio.to_thread(_read_body, body, reader)


def _read_body(body: bytes, reader: RecordReader) -> Batch:
    """The form is told by the first bytes, since senders seldom set the content type."""
    if _JSON.match(body):
        return reader.read(body)
    if body.startswith(block.MAGIC):
        return block.decode(body, reader.columns)
    if body.startswith(ARROW):  # imported late: a service that gets only JSON needs no polars
        from latentwatch_service.api.arrow import read_arrow

        return read_arrow(body, reader.columns)
    from latentwatch.tables.frames import to_padded_batch
    from latentwatch.tables.reader import Reader

    if max(body.count(b"\n"), body.count(b"\r")) > MAX_RECORDS + 100:
        raise TooLargeError(f"the body holds over {MAX_RECORDS:,} rows; send it in parts")
    try:
        table = Reader(reader.columns).read_bytes(body)
    except LatentwatchError as error:
        raise LatentwatchError(f"the body is not JSON, and as CSV: {error}") from None
    return to_padded_batch(table, reader.columns)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send it in parts")
