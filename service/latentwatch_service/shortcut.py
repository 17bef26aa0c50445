"""Answer a connection's repeated one-record `/v1/score` requests without ASGI.

For one record, the ASGI round trip costs more than all the rest. A request is taken here only if
it arrives whole, holds one clean record, and has the very head (but for its length) of the last
request on its connection, which the guard let through. All else goes to uvicorn.
"""

import re
from typing import Any, cast

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from latentwatch_service.front import Front
from latentwatch_service.service import Served

_HEAD = re.compile(
    rb"(POST /v1/score[ ?].*?\r\n[Cc]ontent-[Ll]ength: )(\d{1,6})(.*?\r\n\r\n)", re.S
)
_SPECIAL = re.compile(rb"(?im)^(content-encoding|transfer-encoding|expect|upgrade):")
_REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_MOST_BYTES = 65_536
_encode = msgspec.json.Encoder().encode


class ShortcutProtocol(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._front = cast(Front, self.config.app)
        self._head: tuple[bytes, ...] | None = None
        self._served: Served | None = None
        self._between_requests = True
        self._held: list[bytes] | None = None  # what arrives while an answer is owed

    def data_received(self, data: bytes) -> None:
        if self._held is not None:
            self._held.append(data)
            return
        is_free = self._between_requests and (self.cycle is None or self.cycle.response_complete)
        found = _HEAD.match(data) if is_free and len(data) < _MOST_BYTES else None
        if not found or len(data) - found.end() != int(found[2]):
            self._head = None
        elif (head := found.group(1, 3)) != self._head:
            self._head, self._served = (None if _SPECIAL.search(found[0]) else head), None
        elif self._take(data[found.end() :]):
            return
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._between_requests = True
        super().on_message_complete()

    def _take(self, body: bytes) -> bool:
        self._served = self._served or cast(dict[str, Any], self.scope).get("served")
        if self._served is None or self.flow.write_paused:
            return False
        if not self._front.bulk_for(self._served).score_alone(body, self._answer):
            return False
        self._unset_keepalive_if_required()
        self._held = []
        return True

    def _answer(self, reply: object | None) -> None:
        held, self._held = self._held, None
        if reply is None or self.transport.is_closing():
            self.transport.close()
            return
        content = _encode(reply)
        self.transport.write(_REPLY % (len(content), content))
        self.on_response_complete()
        for data in held or ():
            self.data_received(data)
