"""The HTTP side of `Client`: tokens, retries and errors."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from latentwatch.client.retry import TransientError, new_idempotency_key, retry
from latentwatch.errors import LatentwatchError
from latentwatch.local import ADMIN_TOKEN, is_loopback

Json = dict[str, Any]

_TRANSIENT = (429, 502, 503, 504)


class RefusedError(LatentwatchError):
    """The service answered with an error that a retry of the same request will meet again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class HttpTransport:
    def __init__(
        self,
        url: str,
        detector: str | None,
        api_token: str | None,
        admin_token: str | None,
        folder: Path,
        patience: float,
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
        self._api_token, self._admin_token, self._folder = api_token, admin_token, folder
        self.patience, self._reached = patience, False

    def close(self) -> None:
        self._http.close()

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        query: Json | None = None,
        key: str | None = None,
    ) -> Json:
        return _read(self.response(method, path, body, query, key))

    def response(
        self, method: str, path: str, body: bytes | None, query: Json | None, key: str | None = None
    ) -> httpx.Response:
        headers = {"Idempotency-Key": key or new_idempotency_key()} if method == "POST" else {}
        if token := self._token(path):
            headers["Authorization"] = f"Bearer {token}"
        request = self._http.build_request(
            method, path, content=body, params=query, headers=headers
        )
        return retry(lambda: self._attempt(request), self.patience)

    def _attempt(self, request: httpx.Request) -> httpx.Response:
        try:
            response = self._http.send(request)
        except httpx.TransportError as error:
            # If the service has never answered, a wrong URL is more likely than a restart.
            connected = self._reached or isinstance(error, httpx.ReadError | httpx.ReadTimeout)
            raise (TransientError if connected else LatentwatchError)(
                f"cannot reach the service at {self._http.base_url} ({error}); "
                "start it with `latentwatch serve`, or check its URL"
            ) from None
        self._reached = True
        if response.is_success:
            return response
        reply = {"detail": response.reason_phrase}
        with suppress(LatentwatchError):
            reply |= _read(response)
        if "accepted" in reply:  # nothing was usable, and the reply says why
            return response
        message = f"the service answered {response.status_code}: {reply['detail']}"
        if response.status_code in _TRANSIENT:
            raise TransientError(message)
        raise RefusedError(message, response.status_code)

    def _token(self, path: str) -> str | None:
        if not path.startswith("/v1/admin"):
            return self._api_token or self._admin_token
        return self._admin_token or self.local_secret(ADMIN_TOKEN, "--admin-token")

    def local_secret(self, name: str, option: str) -> str:
        if self._local:
            with suppress(OSError):
                return (self._folder / name).read_text().strip()
        place = f"there is no {self._folder / name}" if self._local else "the service is remote"
        raise LatentwatchError(f"{place}; give {option}, or the service's --data-dir")


def _read(response: httpx.Response) -> Json:
    try:
        return msgspec.json.decode(response.content, type=dict)
    except msgspec.DecodeError:
        raise LatentwatchError("the reply is not JSON; check the service's URL") from None
