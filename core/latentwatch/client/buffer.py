"""Micro-batching: collect records while a request is in flight, then send them together."""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

from latentwatch.client.chunking import JSON_RECORDS
from latentwatch.client.retry import new_idempotency_key
from latentwatch.errors import LatentwatchError

log = logging.getLogger("latentwatch")

MAX_PENDING = 50_000  # records; past this, the caller waits

Record = Mapping[str, Any]
Send = Callable[[list[Record], str], tuple[int, Mapping[int, str]]]  # accepted, and rejected


class SendBuffer:
    """Sends records in the background.

    A failure is raised at the next call. The unsent records stay, and `flush` tries again. A
    request that failed may have been stored, so it is repeated whole, with its idempotency key.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._pending: list[Record] = []
        self._request: tuple[list[Record], str] | None = None  # the first pending records; a key
        self._failure: Exception | None = None
        self._sending = False
        self._changed = threading.Condition()

    def add(self, record: Record) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending) < MAX_PENDING or not self._sending)
            self._raise_failure()
            self._pending.append(dict(record))
            self._start()

    def flush(self) -> None:
        with self._changed:
            self._failure = None
            self._start()
            self._changed.wait_for(lambda: not self._sending)
            self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise LatentwatchError(f"{len(self._pending):,} records are not sent yet: {failure}")

    def _start(self) -> None:
        if self._pending and not self._sending:
            self._sending = True
            threading.Thread(target=self._drain).start()  # no daemon: an exit waits for it

    def _drain(self) -> None:
        while True:
            self._request = self._request or (self._pending[:JSON_RECORDS], new_idempotency_key())
            records, key = self._request
            try:
                accepted, rejected = self._send(records, key)
                self._request, records = None, records[: accepted + len(rejected)]
                for index, reason in rejected.items():
                    log.warning("A record was rejected (%s): %.200r", reason, records[index])
            except Exception as error:
                log.error("%d records could not be sent: %s", len(self._pending), error)
                self._failure, records = error, []
            with self._changed:
                del self._pending[: len(records)]
                self._sending = bool(records and self._pending)
                self._changed.notify_all()
                if not self._sending:
                    return
