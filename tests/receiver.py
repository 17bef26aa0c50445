"""A webhook receiver on loopback."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Call:
    body: bytes
    headers: dict
    port: int  # the sender's, which tells connections apart
    at: float
    status: int | None = None

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def data(self):
        return json.loads(self.body)["data"]


class Receiver:
    """`answer(call)` returns a status, a status and headers, or bytes to trickle without end."""

    def __init__(self, answer=lambda call: 204, port=0):
        self.answer, self.calls, self.closed = answer, [], threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def do_POST(self):
                length = int(self.headers["content-length"])
                body = self.rfile.read(length)
                if len(body) < length or receiver.closed.is_set():
                    raise ConnectionAbortedError
                call = Call(body, dict(self.headers), self.client_address[1], time.monotonic())
                receiver.calls.append(call)
                reply = receiver.answer(call)
                if isinstance(reply, bytes):
                    self.wfile.write(reply)
                    while not receiver.closed.wait(0.02):
                        self.wfile.write(b"x")
                    raise ConnectionAbortedError
                call.status, headers = reply if isinstance(reply, tuple) else (reply, {})
                self.send_response(call.status)
                for name, value in (headers | {"content-length": "0"}).items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hush"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    @property
    def taken(self):
        """The ids of the calls that it answered with 2xx, in order."""
        return [call.id for call in self.calls if call.status and call.status < 300]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()
