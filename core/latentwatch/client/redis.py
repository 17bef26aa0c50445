"""The Redis side of `Client`: append records, and read through a consumer group."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import redis

from latentwatch.batch import Batch
from latentwatch.client.retry import TransientError, retry
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.streams.append import Idempotency, Receipt, append_call
from latentwatch.streams.connect import REDIS_ERRORS, address, make_clients
from latentwatch.streams.keys import Keys
from latentwatch.streams.replication import Primary, check_primary, is_replicated, wait_for_replicas
from latentwatch.streams.scripts import read_reply, source

Result = TypeVar("Result")

READ_ENTRIES = 100
ABANDONED_MS = 60_000  # entries that another consumer has held this long are taken over


class RedisTransport:
    def __init__(self, url: str, detector: str, patience: float) -> None:
        self._url, self._detector, self._patience = url, detector, patience
        self.keys = Keys(detector)
        try:
            self._clients = make_clients(url, redis)
            self._redis = self._clients[0]
            self._redis.exists(self.keys.state)
        except REDIS_ERRORS as error:
            raise LatentwatchError(self._error_message(error)) from None
        self._append = self._redis.register_script(source("latentwatch.streams", "append"))
        self._partitions = 1

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def columns(self) -> Columns:
        columns = self._retry(lambda: self._redis.hget(self.keys.state, "columns"))
        if columns is None:
            raise LatentwatchError(
                f"no detector named {self._detector!r} has been served on this Redis"
            )
        return msgspec.json.decode(columns, type=Columns)

    def append(self, batch: Batch, columns: Columns, key: str) -> None:
        idempotency = Idempotency(key.encode(), "direct")

        def attempt() -> None:
            call = append_call(
                batch, columns.sensors, self.keys, self._partitions, None, idempotency
            )
            receipt = read_reply(self._append(*call), Receipt)
            if receipt.outcome == "repartitioned":
                self._partitions = int(self._redis.hget(self.keys.state, "partitions") or 1)
                attempt()
            elif receipt.outcome == "full":
                raise TransientError(f"the backlog is full: {receipt.why_full}")
            elif receipt.outcome == "unsettled":
                self._reconnect()
                reply = check_primary(self._redis, self.keys, reconnected=True)
                if read_reply(reply, Primary).in_doubt:
                    raise redis.RedisError("a replica has just left, and may be the new primary")
                attempt()
            elif receipt.replicas:
                replies = wait_for_replicas(self._redis, self.keys, receipt.replicas)
                if not is_replicated(replies, receipt.server):
                    raise redis.RedisError("its replicas have not confirmed the records")

        self._retry(attempt)

    def consume(
        self, stream: str, group: str, consumer: str, follow: bool
    ) -> Iterator[dict[str, Any]]:
        after, claimed_at = "0", 0.0  # start with this consumer's unacknowledged entries

        def read() -> list[Any]:
            nonlocal after, claimed_at
            try:
                if after == "0":
                    with suppress(redis.ResponseError):  # it exists already
                        self._redis.xgroup_create(stream, group, "0", mkstream=True)
                if time.monotonic() > claimed_at + ABANDONED_MS / 2000:
                    claimed_at = time.monotonic()
                    if self._redis.xautoclaim(
                        stream, group, consumer, ABANDONED_MS, count=1000, justid=True
                    ):
                        after = "0"
                wait = 1000 if follow else None
                reply = self._redis.xreadgroup(group, consumer, {stream: after}, READ_ENTRIES, wait)
            except REDIS_ERRORS:
                after = "0"  # the reply may have been lost, or the group with its Redis
                raise
            return list(reply[0][1]) if reply else []

        while (entries := self._retry(read)) or after == "0" or follow:
            after = after if entries else ">"
            for entry_id, fields in entries:
                if fields:
                    yield msgspec.json.decode(fields[b"body"])
                self._retry(lambda done=entry_id: self._redis.xack(stream, group, done))  # type: ignore[misc]

    def _retry(self, step: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            try:
                return step()
            except REDIS_ERRORS as error:
                if isinstance(error, redis.ReadOnlyError):
                    self._reconnect()
                raise TransientError(self._error_message(error)) from None

        return retry(attempt, self._patience)

    def _reconnect(self) -> None:
        """Drop the pooled connections, because the address may now lead to another server."""
        if pool := getattr(self._redis, "connection_pool", None):  # a Cluster redirects instead
            pool.update_active_connections_for_reconnect()
            pool.disconnect(inuse_connections=False)

    def _error_message(self, error: Exception) -> str:
        return f"cannot use Redis at {address(self._url)}: {error}"
