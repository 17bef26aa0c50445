"""Talk to a running service: send records, read events, change the threshold."""

import logging
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import msgspec

from latentwatch.client.buffer import Record, SendBuffer
from latentwatch.client.chunking import Chunk, as_json, chunks
from latentwatch.client.http import HttpTransport, Json
from latentwatch.client.retry import new_idempotency_key
from latentwatch.columns import Columns
from latentwatch.errors import LatentwatchError
from latentwatch.formats import block
from latentwatch.local import REDIS_URL, data_folder

if TYPE_CHECKING:
    from latentwatch.client.redis import RedisTransport

log = logging.getLogger("latentwatch")

PAGE = 1000
POLL_SECONDS = 0.1

Missing = dict[int, list[str]]


@dataclass
class Sent:
    """The result of `Client.send`.

    Example:
        for index, reason in client.send(records).rejected.items():
            print(records[index], reason)
    """

    accepted: int = 0
    rejected: dict[int, str] = field(default_factory=dict)  # the record's index -> the reason
    missing: Missing = field(default_factory=dict)  # -> the sensors that will be estimated


class Client:
    """A client for a running service.

    Transient failures are retried for `patience` seconds, and no record is stored twice. For a
    service on this machine, the admin token and the private Redis are found in its data folder.
    With `redis_url`, records go straight to Redis.

    Example:
        with Client("http://127.0.0.1:8000") as client:
            client.send("today.csv")
            for event in client.events(follow=True):
                print(event["asset"], event["score"])
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        detector: str | None = None,
        api_token: str | None = None,
        admin_token: str | None = None,
        data_dir: str | Path | None = None,
        redis_url: str | None = None,
        patience: float = 60.0,
    ) -> None:
        self.target, self.data_folder = (url, detector), data_folder(data_dir)
        self._transport = HttpTransport(
            url, detector, api_token, admin_token, self.data_folder, patience
        )
        self._request = self._transport.request
        self._detector, self._redis_url = detector, redis_url
        self._redis_transport: RedisTransport | None = None
        self._buffer = SendBuffer(self._store_first)
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._transport.close()
            if self._redis_transport:
                self._redis_transport.close()

    def send(self, records: object) -> Sent:
        """Store a dict, a list of dicts, a frame, an array or a file's rows in the stream."""
        sent, start = Sent(), 0
        try:
            for part, own in chunks(records, self.columns, as_batches=bool(self._redis_url)):
                accepted, rejected, missing = self._store(part, new_idempotency_key())
                rows = own or range(start, start + accepted + len(rejected))
                sent.accepted += accepted
                sent.rejected |= {rows[row]: reason for row, reason in rejected.items()}
                sent.missing |= {rows[row]: sensors for row, sensors in missing.items()}
                start += accepted + len(rejected)
        except LatentwatchError as error:
            if not start:
                raise
            raise LatentwatchError(
                f"{error} (the first {start:,} records were sent, counting from the oldest "
                "if a table runs newest first; send only the rest again)"
            ) from None
        return sent

    def send_body(self, body: bytes, key: str) -> Sent:
        """Store one request's body, once for each idempotency `key`."""
        accepted, rejected, missing = self._store(body, key)
        return Sent(accepted, dict(rejected), missing)

    def set_patience(self, seconds: float) -> None:
        """Change for how long requests over HTTP are retried."""
        self._transport.patience = seconds

    def submit(self, record: Mapping[str, Any]) -> None:
        """Return at once, and send the record along with others. Rejections are logged."""
        self._buffer.add(record)

    def flush(self) -> None:
        """Wait until Redis holds every record that was submitted."""
        self._buffer.flush()

    def consume(
        self,
        group: str,
        consumer: str | None = None,
        *,
        incidents: bool = False,
        follow: bool = True,
    ) -> Iterator[Json]:
        """Read events through a consumer group, which Redis then keeps them for.

        Each is acknowledged when the loop asks for the next, so one that the caller's code did
        not finish comes again. Consumers of one group share the events, and need distinct names.
        """
        direct = self._redis()
        stream = direct.keys.incidents if incidents else direct.keys.anomalies
        return direct.consume(stream, group, consumer or socket.gethostname(), follow)

    def events(self, *, last: int | None = None, follow: bool = False) -> Iterator[Json]:
        """The flagged records that Redis holds, oldest first: all, or only the `last` few.

        With `follow`, go on waiting for new ones.
        """
        return self._read_stream("/v1/anomalies", last, follow)

    def incidents(self, *, last: int | None = None, follow: bool = False) -> Iterator[Json]:
        return self._read_stream("/v1/incidents", last, follow)

    def dead_letters(self, *, last: int | None = None) -> Iterator[Json]:
        return self._read_stream("/v1/dead-letters", last, follow=False)

    def resend_dead_letters(self) -> Json:
        return self._request("POST", "/v1/admin/dead-letters/resend")

    def groups(self) -> list[Json]:
        """The consumer groups, with what each has not acknowledged."""
        return list(self._request("GET", "/v1/admin/groups")["groups"])

    def remove_group(self, group: str) -> None:
        """Remove a group that is no longer read, since it would pause scoring in the end."""
        self._request("DELETE", f"/v1/admin/groups/{quote(group, safe='')}")

    def reset_asset(self, asset: object) -> None:
        """Forget an asset's history and baseline, after an overhaul."""
        self._request("POST", f"/v1/admin/assets/{quote(str(asset), safe='')}/reset")

    def status(self) -> Json:
        return self._request("GET", "/v1/status")

    def columns(self) -> Columns:
        """The names that the active model reads."""
        if self._redis_url:
            return self._redis().columns()
        return msgspec.convert(self.status(), Columns)

    def threshold(self) -> float:
        return float(self.status()["threshold"])

    def set_threshold(
        self, threshold: float | None = None, *, false_alarm_rate: float | None = None
    ) -> float:
        """Set the threshold, directly or by false-alarm rate. Returns the new threshold."""
        change = {"threshold": threshold, "false_alarm_rate": false_alarm_rate}
        reply = self._request("PUT", "/v1/admin/threshold", as_json(change))
        return float(reply["threshold"])

    def set_rules(self, **rules: float | None) -> Json:
        """Change some of the incident rules, or none. Returns them all."""
        if not rules:
            return self._request("GET", "/v1/admin/rules")
        return self._request("PUT", "/v1/admin/rules", as_json(rules))

    def models(self) -> Json:
        return self._request("GET", "/v1/admin/models")

    def upload(self, model: bytes | None) -> Json:
        """Upload a model file's content as the shadow model. None removes the shadow."""
        method = "DELETE" if model is None else "PUT"
        return self._request(method, "/v1/admin/models/shadow", model)

    def promote(self) -> Json:
        return self._activate("promote", "shadow")

    def roll_back(self) -> Json:
        return self._activate("rollback", "previous")

    def download(self, path: str, **query: str) -> bytes:
        return self._transport.response("GET", path, None, query).content

    def _activate(self, verb: str, role: str) -> Json:
        """Activate the model in `role`. The request names its id, so a retry is idempotent."""
        query = {"model": self.models()[role] or ""}
        return self._request("POST", f"/v1/admin/models/{verb}", query=query)

    def _store_first(self, records: list[Record], key: str) -> tuple[int, Mapping[int, str]]:
        """Store as many of the records as fit one request."""
        return self._store(next(chunks(records, self.columns, bool(self._redis_url)))[0], key)[:2]

    def _store(self, part: Chunk, key: str) -> tuple[int, Mapping[int, str], Missing]:
        if isinstance(part, tuple) and self._redis_url:
            batch, columns = part
            if usable := batch.usable():
                self._redis().append(usable, columns, key)
            return len(usable), batch.rejected, batch.missing(columns.sensors)
        body = part if isinstance(part, bytes) else block.encode(part[0], part[1].sensors)
        reply = self._request("POST", "/v1/records", body, key=key)
        rejected = {item["index"]: item["reason"] for item in reply["rejected"]}
        if isinstance(part, tuple):  # the service saw only blanks in the rows rejected here
            rejected |= part[0].rejected
        missing = {item["index"]: item["sensors"] for item in reply.get("missing", ())}
        return reply["accepted"], rejected, missing

    def _redis(self) -> "RedisTransport":
        if self._redis_transport is None:
            from latentwatch.client.redis import RedisTransport

            url = self._redis_url or self._transport.local_secret(REDIS_URL, "redis_url")
            detector = self._detector or self.status()["detector"]
            self._redis_transport = RedisTransport(url, detector, self._patience)
        return self._redis_transport

    def _read_stream(self, path: str, last: int | None, follow: bool) -> Iterator[Json]:
        if last is not None and not 0 <= last <= PAGE:
            raise LatentwatchError(f"last must be from 0 to {PAGE}; leave it out to read all")
        query = {"after": "0-0", "limit": PAGE} if last is None else {"limit": max(last, 1)}
        page = self._request("GET", path, query=query)  # at once: `last=0` means from now
        page["gap"] = False  # nothing has been read yet, so nothing is missed
        if last == 0:
            page["entries"] = []

        def paginate(page: Json) -> Iterator[Json]:
            while True:
                if page.get("gap"):
                    log.warning("Some entries were trimmed from Redis before they could be read.")
                yield from page["entries"]
                if len(page["entries"]) < PAGE:
                    if not follow:
                        return
                    time.sleep(POLL_SECONDS)
                page = self._request("GET", path, query={"after": page["next"], "limit": PAGE})

        return paginate(page)
