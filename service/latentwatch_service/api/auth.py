"""Check each request's token, and block cross-origin requests and DNS rebinding."""

import hmac
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException

from latentwatch.local import is_loopback

Headers = Mapping[bytes, bytes]

_OPEN = ("/healthz", "/readyz", "/metrics", "/docs", "/openapi.json", "/static")
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Authenticator:
    def __init__(self, admin_token: str, api_token: str | None) -> None:
        self._admin = admin_token.encode()
        self._api = api_token.encode() if api_token else None

    def check(self, path: str, headers: Headers) -> None:
        host = headers.get(b"host", b"localhost")
        # A foreign page can point its own host name at 127.0.0.1, but it cannot know a token.
        if self._api is None and not _is_local(host):
            raise HTTPException(
                403, "the Host header is not this machine; to serve other names, set --api-token"
            )
        origin = headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2] != host:
            raise HTTPException(403, "pages of other origins may not use this service")

        if path.startswith("/v1/admin") and not _has_token(headers, self._admin):
            raise HTTPException(401, "send the admin token: Authorization: Bearer", _CHALLENGE)
        if self._api is None or path == "/" or path.startswith(_OPEN):
            return
        if not (_has_token(headers, self._api) or _has_token(headers, self._admin)):
            raise HTTPException(401, "send the API token: Authorization: Bearer", _CHALLENGE)


def _has_token(headers: Headers, token: bytes) -> bool:
    scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
    return hmac.compare_digest(offered.strip(), token) and scheme.lower() == b"bearer"


@lru_cache(64)
def _is_local(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    except ValueError:
        return False
