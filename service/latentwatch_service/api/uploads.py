"""Receive request bodies, within one budget of memory for all that are in flight."""

import asyncio
import gzip
import io
import time
import zlib

from fastapi import HTTPException, Request

from latentwatch.errors import LatentwatchError
from latentwatch.limits import MAX_BODY_BYTES, check_body_size
from latentwatch_service.api.replies import RETRY_SOON

BUDGET_BYTES = 8 * MAX_BODY_BYTES
SMALL_BYTES = 2**14  # a body up to this size is never refused; the limit on connections bounds it
QUIET_SECONDS = 2
GZIP = b"\x1f\x8b"


class _Upload:
    """A large body's share of the budget, which it keeps until its request has been answered."""

    def __init__(self) -> None:
        self.size = 0
        self.started = self.progressed = time.monotonic()
        self.deadline = asyncio.timeout(None)  # brought forward to evict it
        self.is_arriving = True
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: _uploads.discard(self))

    def resize(self, size: int) -> None:
        """Make room by evicting bodies that still arrive: first the quiet, then the costliest."""
        now = self.progressed = time.monotonic()
        self.size = size
        if size <= SMALL_BYTES or self.deadline.when() is not None:
            return
        _uploads.add(self)
        while sum(x.size for x in _uploads) > BUDGET_BYTES:
            evicted = max(
                (x for x in _uploads if x.is_arriving),
                key=lambda x: (now - x.progressed > QUIET_SECONDS, x.size * (now - x.started)),
            )
            if evicted is self:
                raise TimeoutError
            _uploads.remove(evicted)
            evicted.deadline.reschedule(0)


_uploads: set[_Upload] = set()


async def receive_body(request: Request) -> bytes:
    """The whole body, unpacked if it is gzip. Senders do not always declare that."""
    headers = dict(request.scope["headers"])
    check_body_size(length := int(headers.get(b"content-length", -1)))
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip"):
        raise HTTPException(415, "gzip is the only Content-Encoding that is supported")
    if 0 <= length <= SMALL_BYTES:
        body = await request.body()
        if encoding != b"gzip" and not body.startswith(GZIP):
            return body

    upload, received = _Upload(), io.BytesIO()
    try:
        async with upload.deadline:
            async for chunk in request.stream():
                received.write(chunk)
                check_body_size(received.tell())
                upload.resize(received.tell())
            body = received.getvalue()
            if encoding == b"gzip" or body.startswith(GZIP):
                body = await asyncio.to_thread(gunzip, body)
                upload.resize(len(body))
    except TimeoutError:
        detail = f"the bodies in flight are over {BUDGET_BYTES // 2**20} MiB; try again"
        raise HTTPException(503, detail, RETRY_SOON) from None
    finally:
        upload.is_arriving = False
        received.close()  # a traceback would hold its content
    return body


def gunzip(body: bytes) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise LatentwatchError(f"the body is not gzip: {error}") from None
    check_body_size(len(body))
    return body
