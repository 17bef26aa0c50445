"""Talk to a running service: send records, read events, change the threshold."""

import json
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import msgspec

from latentwatch import block
from latentwatch.batch import Batch
from latentwatch.errors import LatentwatchError
from latentwatch.link import Json, Link
from latentwatch.local import REDIS_URL, data_folder
from latentwatch.manifest import Columns
from latentwatch.outbox import Outbox
from latentwatch.records import RecordReader

if TYPE_CHECKING:
    from latentwatch.direct import Direct

JSON_RECORDS = 1000  # in one request
JSON_VALUES = 100_000
PAGE = 1000
POLL_SECONDS = 0.1

Missing = dict[int, list[str]]


@dataclass
class Sent:
    accepted: int = 0
    rejected: dict[int, str] = field(default_factory=dict)  # the record's index -> the reason
    missing: Missing = field(default_factory=dict)  # -> the sensors that will be estimated


class Client:
    """A request that fails in passing is retried for `patience` seconds, and stores nothing twice.

    For a service on this machine, the admin token and the private Redis are found in its data
    folder. With `redis_url`, records go straight to Redis.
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
        self._link = Link(url, detector, api_token, admin_token, data_folder(data_dir), patience)
        self._detector, self._redis_url = detector, redis_url
        self._direct: Direct | None = None
        self._outbox = Outbox(lambda records: self.send(records).rejected)
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._link.close()
            if self._direct:
                self._direct.close()

    def send(self, records: object) -> Sent:
        """Store a dict, a list of dicts, a frame, an array or a file's rows in the stream."""
        sent, start = Sent(), 0
        try:
            for part in self._parts(records):
                accepted, rejected, missing = self._store(part)
                sent.accepted += accepted
                sent.rejected |= {start + row: reason for row, reason in rejected.items()}
                sent.missing |= {start + row: sensors for row, sensors in missing.items()}
                start += accepted + len(rejected)
        except LatentwatchError as error:
            if not start:
                raise
            raise LatentwatchError(
                f"{error} (the first {start:,} records were sent; send only the rest again)"
            ) from None
        return sent

    def submit(self, record: Mapping[str, Any]) -> None:
        """Return at once, and send the record along with others. Rejections are logged."""
        self._outbox.add(record)

    def flush(self) -> None:
        """Wait until Redis holds every record that was submitted."""
        self._outbox.flush()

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
        return self._entries("/v1/anomalies", last, follow)

    def incidents(self, *, last: int | None = None, follow: bool = False) -> Iterator[Json]:
        return self._entries("/v1/incidents", last, follow)

    def dead_letters(self, *, last: int | None = None) -> Iterator[Json]:
        return self._entries("/v1/dead-letters", last, follow=False)

    def resend_dead_letters(self) -> Json:
        return self._link.request("POST", "/v1/admin/dead-letters/resend")

    def reset_asset(self, asset: object) -> None:
        """Forget an asset's history and baseline, after an overhaul."""
        self._link.request("POST", f"/v1/admin/assets/{quote(str(asset), safe='')}/reset")

    def status(self) -> Json:
        return self._link.request("GET", "/v1/status")

    def threshold(self) -> float:
        return float(self.status()["threshold"])

    def set_threshold(
        self, threshold: float | None = None, *, false_alarm_rate: float | None = None
    ) -> float:
        """Give a number or a rate. Returns the threshold that is now in force."""
        change = {"threshold": threshold, "false_alarm_rate": false_alarm_rate}
        return float(
            self._link.request("PUT", "/v1/admin/threshold", _as_json(change))["threshold"]
        )

    def set_rules(self, **rules: float | None) -> Json:
        """Change some of the incident rules, or none. Returns them all."""
        if not rules:
            return self._link.request("GET", "/v1/admin/rules")
        return self._link.request("PUT", "/v1/admin/rules", _as_json(rules))

    def models(self) -> Json:
        return self._link.request("GET", "/v1/admin/models")

    def upload(self, model: bytes | None) -> Json:
        """Put the content of a model file in shadow; or with None, drop the shadow."""
        return self._link.request(
            "DELETE" if model is None else "PUT", "/v1/admin/models/shadow", model
        )

    def promote(self) -> Json:
        return self._activate("promote", "shadow")

    def roll_back(self) -> Json:
        return self._activate("rollback", "previous")

    def download(self, path: str, **query: str) -> bytes:
        return self._link.response("GET", path, None, query).content

    def _activate(self, verb: str, role: str) -> Json:
        """The model is named, so that a retry cannot go one step further."""
        wanted = self.models()[role]
        return self._link.request("POST", f"/v1/admin/models/{verb}", query={"model": wanted or ""})

    def _parts(self, records: object) -> Iterator[bytes | tuple[Batch, Columns]]:
        """Dicts as JSON, and tables as batches."""
        if isinstance(records, Mapping):
            records = [records]
        if isinstance(records, Sequence) and all(isinstance(x, Mapping) for x in records):
            widest = max(map(len, records), default=1)
            most = max(1, min(JSON_RECORDS, JSON_VALUES // max(widest, 1)))
            reader = RecordReader(self.columns()) if self._redis_url else None
            for start in range(0, len(records), most):
                body = _as_json(list(records[start : start + most]))
                yield (reader.read(body), reader.columns) if reader else body
            return
        from latentwatch import tables  # a sender of dicts never pays for polars

        columns = self.columns()
        for table in tables.pieces(records, columns):
            for batch in block.split(tables.to_batch(table, columns, columns.meta)):
                yield batch, columns

    def _store(self, part: bytes | tuple[Batch, Columns]) -> tuple[int, Mapping[int, str], Missing]:
        if isinstance(part, tuple) and self._redis_url:
            batch, columns = part
            if usable := batch.usable():
                self._redis().append(usable, columns)
            return len(usable), batch.rejected, batch.missing(columns.sensors)
        body = part if isinstance(part, bytes) else block.encode(part[0], part[1].sensors)
        reply = self._link.request("POST", "/v1/records", body)
        rejected = {item["index"]: item["reason"] for item in reply["rejected"]}
        missing = {item["index"]: item["sensors"] for item in reply.get("missing", ())}
        return reply["accepted"], rejected, missing

    def columns(self) -> Columns:
        """The names that the active model reads."""
        return (
            self._redis().columns() if self._redis_url else msgspec.convert(self.status(), Columns)
        )

    def _redis(self) -> "Direct":
        if self._direct is None:
            from latentwatch.direct import Direct

            url = self._redis_url or self._link.local_secret(REDIS_URL, "redis_url")
            self._direct = Direct(url, self._detector or self.status()["detector"], self._patience)
        return self._direct

    def _entries(self, path: str, last: int | None, follow: bool) -> Iterator[Json]:
        if last is not None and not 0 <= last <= PAGE:
            raise LatentwatchError(f"last must be from 0 to {PAGE}; leave it out to read all")
        query = {"after": "0-0", "limit": PAGE} if last is None else {"limit": max(last, 1)}
        page = self._link.request(
            "GET", path, query=query
        )  # now, so that `last=0` means from now on
        if last == 0:
            page["entries"] = []

        def onward(page: Json) -> Iterator[Json]:
            while True:
                yield from page["entries"]
                if len(page["entries"]) < PAGE:
                    if not follow:
                        return
                    time.sleep(POLL_SECONDS)
                page = self._link.request("GET", path, query={"after": page["next"], "limit": PAGE})

        return onward(page)


def _as_json(content: object) -> bytes:
    quick = msgspec.json.encode(content, enc_hook=_plain)
    if b"null" not in quick:
        return quick
    # msgspec writes infinity as null, but it must be flagged and not go missing.
    return json.dumps(content, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, float):
        return float(value)
    return value.item() if hasattr(value, "item") else str(value)
