"""HTTP connections, with limits on their number, on silence and on the size of a request's head.

uvicorn has none of these, and its fast parser drops the body of a request that offers an upgrade.
"""

import asyncio
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_CONNECTIONS = 10_000
KEEP_ALIVE_SECONDS = 75  # longer than a sender's minute, and than most proxies wait
STALL_SECONDS = 30  # for a whole head, and between two parts of a body or a reply
MAX_HEAD_BYTES = 2**16
MAX_HEADERS = 200
MAX_PIPELINED = 256  # requests that wait on one connection


class Waiting(Enum):
    """What the service waits for. The value describes such a connection."""

    first_request = "had sent nothing"
    next_request = "was idle"
    head = "had sent part of a request's head"
    body = "had sent part of a request's body"
    reader = "had not read its reply"


class Connections:
    """Every open connection. `count_dropped` is told why each was closed early."""

    def __init__(self, count_dropped: Callable[[str], None]) -> None:
        self.open: set[Connection] = set()
        self.count_dropped = count_dropped
        self._limit = _connection_limit()
        self.protocol: type[asyncio.Protocol] = type("Connection", (Connection,), {"pool": self})

    def admit(self, connection: "Connection") -> None:
        """At the limit, evict the quietest of the most common kind, so a flood evicts itself."""
        self.open.add(connection)
        if len(self.open) <= self._limit:
            return
        kinds = defaultdict[Waiting, list[Connection]](list)
        for other in self.open:
            if waiting := other.waiting_for():
                kinds[waiting].append(other)
        waiting, crowd = max(kinds.items(), key=lambda kind: len(kind[1]))
        why = f"{waiting.value}, at the limit of {self._limit:,} connections"
        for other in sorted(crowd, key=lambda x: x.progressed)[: len(crowd) // 20 + 1]:
            other.drop(why, None if waiting is Waiting.next_request else 503)

    async def close_stalled(self) -> None:
        """Runs until cancelled. One sweep costs less than a timer for each request."""
        while True:
            await asyncio.sleep(STALL_SECONDS / 30)
            for connection in list(self.open):
                connection.check_progress()


class Connection(HttpToolsProtocol):
    """The `on_` methods are the parser's callbacks."""

    pool: Connections

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.parser = _Parser(self)
        self.progressed = time.monotonic()
        self.plain_head = b""  # of a request that offers an upgrade, without the offer
        self._receiving: Waiting | None = None
        self._head_bytes = 0  # or those of trailers: all since the last byte of a body
        self._unsent = 0
        self.pool.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.pool.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._head_bytes
            part, data = data[:room], data[room:]
            self._head_bytes += len(part)
            super().data_received(part)
            if self._head_bytes >= MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self.drop(f"sent over {MAX_HEAD_BYTES // 1024} KiB or {MAX_HEADERS} headers", 431)
            elif len(self.pipeline) > MAX_PIPELINED:
                self.drop(f"sent over {MAX_PIPELINED} requests ahead of their replies")

    def on_message_begin(self) -> None:
        self._receiving, self.progressed = Waiting.head, time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._receiving, self._head_bytes = Waiting.body, 0
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            lines = (b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.plain_head = b"%b %b HTTP/%b\r\n%b\r\n" % (
                method,
                self.url,
                version,
                b"".join(lines),
            )
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self.progressed = 0, time.monotonic()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving, self._head_bytes = None, 0
        if not self.plain_head:
            super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self.drop("sent something other than plain HTTP/1", 400)

    def waiting_for(self) -> Waiting | None:
        """None while the client waits for the service."""
        if self.transport.get_write_buffer_size():
            return Waiting.reader
        if self.cycle is None:
            return self._receiving or Waiting.first_request
        if self.cycle.response_complete:
            return self._receiving or Waiting.next_request
        return Waiting.body if self._receiving is Waiting.body and not self.pipeline else None

    def check_progress(self) -> None:
        waiting, unsent = self.waiting_for(), self.transport.get_write_buffer_size()
        if waiting is None or unsent != self._unsent:
            self._unsent, self.progressed = unsent, time.monotonic()
        elif waiting in (Waiting.first_request, Waiting.next_request):
            if time.monotonic() - self.progressed > KEEP_ALIVE_SECONDS + 1:  # after uvicorn's timer
                self.transport.close()
        elif time.monotonic() - self.progressed > STALL_SECONDS:
            self.drop(f"{waiting.value}, and stalled for {STALL_SECONDS} s", 408)

    def drop(self, why: str, status: int | None = None) -> None:
        """Close at once. The client is told why, unless it would take that for another reply."""
        if self not in self.pool.open:
            return
        self.pool.open.remove(self)
        self.pool.count_dropped(why)
        waiting = self.waiting_for()
        is_answered = waiting is Waiting.body and self.cycle and self.cycle.response_started
        if status and waiting not in (None, Waiting.reader) and not is_answered:
            self.transport.write(_last_reply(status, f"the connection {why}"))
        elif waiting is Waiting.reader:  # uvloop does not abort a transport that is closing
            wire = self.transport.get_extra_info("socket")
            with suppress(OSError), socket.fromfd(wire.fileno(), wire.family, wire.type) as copy:
                copy.shutdown(socket.SHUT_RDWR)
        self.transport.abort()


class _Parser(httptools.HttpRequestParser):
    """Declines an upgrade, such as Java's to HTTP/2, by parsing the request again without it."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._connection = connection

    def feed_data(self, data: Any) -> None:
        connection = self._connection
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(connection.parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                if not connection.plain_head:
                    raise
                data, connection.plain_head = connection.plain_head + data[upgrade.args[0] :], b""
                connection.parser = _Parser(connection)


def _last_reply(status: int, detail: str) -> bytes:
    body = msgspec.json.encode({"detail": detail})
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _connection_limit() -> int:
    """Raise the limit on open files if that is allowed, and leave half for Redis and the rest."""
    if sys.platform == "win32":
        return 256  # its select() takes 512 sockets
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            raised = min(hard, wanted) if hard >= 0 else wanted
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return min(soft // 2, MAX_CONNECTIONS) if soft >= 0 else MAX_CONNECTIONS
