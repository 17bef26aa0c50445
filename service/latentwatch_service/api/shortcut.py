"""Answer a connection's repeated requests to the record routes without ASGI.

For one record the ASGI round trip costs more than all the rest, and a large body is copied five
times on the way. A request is taken here only if it has the very head, but for its length, of the
last request on its connection, which the guard let through. All else goes to uvicorn.
"""

import asyncio
import re
from functools import lru_cache
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from latentwatch_service.api.front import HANDLER
from latentwatch_service.api.replies import REFUSALS, Fields, Reply, refusal
from latentwatch_service.worker.entries import MAX_BODY_BYTES

_HEAD = re.compile(
    rb"(POST (?:[^\r]+\r\n)+?[Cc]ontent-[Ll]ength: )(\d{1,8})(\r\n(?:[^\r]+\r\n)*\r\n)"
)
_SPECIAL = re.compile(rb"(?im)^(content-encoding|transfer-encoding|expect|upgrade):|\n\n")
_MOST_HEAD_BYTES = 8192


class ShortcutProtocol(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._head: tuple[bytes, ...] | None = None  # of the last request that uvicorn read
        self._coming_head: tuple[bytes, ...] | None = None
        self._between_requests = True
        self._chunks: list[bytes] | None = None  # from the head of a request that was taken
        self._lacking = 0  # bytes of its body
        self._answer: asyncio.Future[Reply] | None = None
        self._was_used = self._stopping = False

    def data_received(self, data: bytes) -> None:
        if self._chunks is None:
            if (start := self._take(data)) is None:
                return super().data_received(data)
            self._chunks, data = [], data[start:]
        if self._answer:  # the next request, sent before this one's reply
            self._chunks.append(data)
            return self.flow.pause_reading()
        self._chunks.append(data[: self._lacking])
        if len(data) < self._lacking:
            self._lacking -= len(data)
            return None
        body, self._chunks = b"".join(self._chunks), [data[self._lacking :]]
        self._answer = answer = cast(Any, self.scope)[HANDLER](body)
        answer.add_done_callback(self._send)
        return None

    def on_message_begin(self) -> None:
        self._between_requests = False
        self._head, self._coming_head = self._coming_head, None
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._between_requests = True
        super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        """The timer runs on through requests that are taken here, since a new one is dear."""
        if (self._was_used or self._chunks is not None) and not self.transport.is_closing():
            self._was_used = False
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        self._stopping = True
        if self._chunks is None:
            super().shutdown()

    def _take(self, data: bytes) -> int | None:
        """Where the body starts, if this begins a request that can be answered here."""
        is_free = self._between_requests and (self.cycle is None or self.cycle.response_complete)
        found = _HEAD.match(data, 0, _MOST_HEAD_BYTES) if is_free else None
        if found is None:
            return None
        head, self._lacking = found.group(1, 3), int(found[2])
        is_known = head == self._head and HANDLER in self.scope
        if is_known and self._lacking <= MAX_BODY_BYTES and not self.flow.write_paused:
            self._was_used = True
            return found.end()
        self._coming_head = None if _SPECIAL.search(found[0]) else head
        return None

    def _send(self, answer: asyncio.Future[Reply]) -> None:
        following = b"".join(self._chunks or ())
        self._answer = self._chunks = None
        try:
            status, content, fields = answer.result()
        except REFUSALS as error:
            status, content, fields = refusal(error)
        except BaseException:
            self.transport.close()
            raise
        if self.transport.is_closing():
            return
        self.transport.write(b"%b%d\r\n\r\n%b" % (_head(status, fields), len(content), content))
        if self._stopping:
            self.transport.close()
        elif following:
            self.flow.resume_reading()
            self.data_received(following)


@lru_cache(32)
def _head(status: int, fields: Fields) -> bytes:
    lines = (b"%b: %b\r\n" % field for field in fields)
    return b"".join((STATUS_LINE[status], *lines, b"content-length: "))
