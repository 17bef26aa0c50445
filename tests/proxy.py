"""A loopback proxy in front of a test's own Redis, whose connections can be cut.

A new `target` holds for new connections only, as when a DNS name or a virtual address moves.
"""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port):
        self.target = port
        self.swallow_replies = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = set()
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for end in list(self._open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        with (
            near,
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.target)) as far,
        ):
            self._open |= {near, far}
            replies = threading.Thread(target=self._relay, args=(far, near, True), daemon=True)
            replies.start()
            self._relay(near, far, False)
            replies.join()
            self._open -= {near, far}

    def _relay(self, source, sink, is_reply):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**20):
                if is_reply and self.swallow_replies and b'"stored"' in data:
                    self.swallow_replies = False
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
