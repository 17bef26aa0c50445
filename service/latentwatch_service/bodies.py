"""Read a request's body into a batch, within the limits."""

import gzip
import io
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from latentwatch import block
from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.records import RecordReader
from latentwatch_service.entries import MAX_BODY_BYTES
from latentwatch_service.guard import Headers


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


def read_body(body: bytes, reader: RecordReader) -> Batch:
    return block.decode(body, reader.columns) if body.startswith(block.MAGIC) else reader.read(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send it in parts")
