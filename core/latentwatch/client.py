"""Talk to a running service: send records, read events, change the threshold."""

import json
import random
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
import msgspec

from latentwatch import block
from latentwatch.errors import LatentwatchError
from latentwatch.local import ADMIN_TOKEN, data_folder, is_loopback
from latentwatch.manifest import Columns

JSON_RECORDS = 1000  # in one request
JSON_VALUES = 100_000
PAGE = 1000
POLL_SECONDS = 0.1

_PASSING = (429, 502, 503, 504)

Json = dict[str, Any]


@dataclass(frozen=True)
class Sent:
    accepted: int
    rejected: dict[int, str]  # the record's index -> the reason
    missing: dict[int, list[str]]  # the record's index -> the sensors that will be estimated


class Client:
    """A request that fails in passing is retried for `patience` seconds, and stores nothing twice.

    For a service on this machine, the admin token is found in its data folder.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        detector: str | None = None,
        api_token: str | None = None,
        admin_token: str | None = None,
        data_dir: str | Path | None = None,
        patience: float = 60.0,
    ) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise LatentwatchError(f"the service's URL cannot be read: {error}") from None
        self._local = is_loopback(base.host)
        self._http = httpx.Client(
            base_url=base,
            params={"detector": detector} if detector else {},
            timeout=30,
            trust_env=not self._local,  # no proxy can reach this machine's loopback
        )
        self._api_token, self._admin_token = api_token, admin_token
        self._token_file = data_folder(data_dir) / ADMIN_TOKEN
        self._patience = patience
        self._reached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def send(self, records: object) -> Sent:
        """Store a dict, a list of dicts, a frame, an array or a file's rows in the stream."""
        accepted, rejected, start = 0, {}, 0
        missing: dict[int, list[str]] = {}
        for body, count in self._parts(records):
            try:
                reply = self._request("POST", "/v1/records", body)
            except LatentwatchError as error:
                if not start:
                    raise
                raise LatentwatchError(
                    f"{error} (the first {start:,} records were sent; send only the rest again)"
                ) from None
            accepted += reply["accepted"]
            for item in reply["rejected"]:
                rejected[start + item["index"]] = item["reason"]
            missing |= {start + item["index"]: item["sensors"] for item in reply.get("missing", ())}
            start += count
        return Sent(accepted, rejected, missing)

    def events(self, *, last: int | None = None, follow: bool = False) -> Iterator[Json]:
        """The flagged records that Redis holds, oldest first: all, or only the `last` few.

        With `follow`, go on waiting for new ones.
        """
        return self._entries("/v1/anomalies", last, follow)

    def dead_letters(self, *, last: int | None = None) -> Iterator[Json]:
        return self._entries("/v1/dead-letters", last, follow=False)

    def resend_dead_letters(self) -> Json:
        return self._request("POST", "/v1/admin/dead-letters/resend")

    def reset_asset(self, asset: object) -> None:
        """Forget an asset's history and baseline, after an overhaul."""
        self._request("POST", f"/v1/admin/assets/{quote(str(asset), safe='')}/reset")

    def status(self) -> Json:
        return self._request("GET", "/v1/status")

    def threshold(self) -> float:
        return float(self.status()["threshold"])

    def set_threshold(
        self, threshold: float | None = None, *, false_alarm_rate: float | None = None
    ) -> float:
        """Give a number or a rate. Returns the threshold that is now in force."""
        change = {"threshold": threshold, "false_alarm_rate": false_alarm_rate}
        return float(self._request("PUT", "/v1/admin/threshold", _as_json(change))["threshold"])

    def _parts(self, records: object) -> Iterator[tuple[bytes, int]]:
        """Bodies, each with the number of its records."""
        if isinstance(records, Mapping):
            records = [records]
        if isinstance(records, Sequence) and all(isinstance(x, Mapping) for x in records):
            widest = max(map(len, records), default=1)
            most = max(1, min(JSON_RECORDS, JSON_VALUES // max(widest, 1)))
            for start in range(0, len(records), most):
                part = records[start : start + most]
                yield _as_json(list(part)), len(part)
            return
        from latentwatch import tables  # a sender of dicts never pays for polars

        columns = msgspec.convert(self.status(), Columns)
        for batch in block.split(
            tables.to_batch(tables.as_table(records, columns.sensors), columns, columns.meta)
        ):
            yield block.encode(batch, columns.sensors), len(batch)

    def _entries(self, path: str, last: int | None, follow: bool) -> Iterator[Json]:
        if last is not None and not 0 <= last <= PAGE:
            raise LatentwatchError(f"last must be from 0 to {PAGE}; leave it out to read all")
        query = {"after": "0-0", "limit": PAGE} if last is None else {"limit": max(last, 1)}
        page = self._request("GET", path, query=query)  # now, so that `last=0` means from now on
        if last == 0:
            page["entries"] = []

        def onward(page: Json) -> Iterator[Json]:
            while True:
                yield from page["entries"]
                if len(page["entries"]) < PAGE:
                    if not follow:
                        return
                    time.sleep(POLL_SECONDS)
                page = self._request("GET", path, query={"after": page["next"], "limit": PAGE})

        return onward(page)

    def _request(
        self, method: str, path: str, body: bytes | None = None, query: Json | None = None
    ) -> Json:
        headers = {"Idempotency-Key": secrets.token_hex(16)} if method == "POST" else {}
        if token := self._token(path):
            headers["Authorization"] = f"Bearer {token}"
        request = self._http.build_request(
            method, path, content=body, params=query, headers=headers
        )
        deadline, pause = time.monotonic() + self._patience, 0.05
        while True:
            try:
                response = self._http.send(request)
            except httpx.TransportError as error:
                problem = (
                    f"cannot reach the service at {self._http.base_url} ({error}); "
                    "start it with `latentwatch serve`, or check its URL"
                )
                if not self._reached and isinstance(
                    error, httpx.ConnectError | httpx.UnsupportedProtocol
                ):
                    raise LatentwatchError(problem) from None  # more likely wrong than restarting
            else:
                self._reached = True
                reply = _read(response)
                if "detail" not in reply or "accepted" in reply:
                    return reply
                problem = f"the service answered {response.status_code}: {reply['detail']}"
                if response.status_code not in _PASSING:
                    raise LatentwatchError(problem)
            if time.monotonic() + pause > deadline:
                raise LatentwatchError(problem)
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 1.0)

    def _token(self, path: str) -> str | None:
        if not path.startswith("/v1/admin"):
            return self._api_token or self._admin_token
        if self._admin_token or not self._local:
            return self._admin_token
        try:
            return self._token_file.read_text().strip()
        except OSError:
            raise LatentwatchError(
                f"cannot read the admin token from {self._token_file}; "
                "give --admin-token, or the service's --data-dir"
            ) from None


def _read(response: httpx.Response) -> Json:
    try:
        reply = msgspec.json.decode(response.content, type=dict)
    except msgspec.DecodeError:
        return {"detail": "its reply is not JSON; check that the URL is latentwatch's"}
    return reply if response.is_success else {"detail": response.reason_phrase} | reply


def _as_json(content: object) -> bytes:
    """The standard library's encoder keeps infinity, which must be flagged and not go missing."""
    return json.dumps(content, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value.item() if hasattr(value, "item") else str(value)
