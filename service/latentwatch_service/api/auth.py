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
        if path.startswith("/v1/admin") and not _has_token(headers, self._admin):
            raise HTTPException(401, "send the admin token: Authorization: Bearer", _CHALLENGE)
        if self._api and path != "/" and not path.startswith(_OPEN) and not self._knows(headers):
            raise HTTPException(401, "send the API token: Authorization: Bearer", _CHALLENGE)
        # Last, because the dashboard asks for a token only after a 401.
        if (b"origin" in headers or b"sec-fetch-site" in headers) and self._is_foreign(
            path, headers
        ):
            raise HTTPException(
                403,
                "pages of other origins may not use this service; "
                "behind a proxy, pass the Host header on or send a token",
            )

    def _is_foreign(self, path: str, headers: Headers) -> bool:
        """Whether another site's page made a browser's request. A proxy may have rewritten Host."""
        site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
        if site in (b"same-origin", b"none"):
            return False
        if site is not None:  # a link may lead here, but a form has an Origin
            return origin is not None or headers.get(b"sec-fetch-mode") != b"navigate"
        # Over plain HTTP, browsers send Sec-Fetch-Site only to loopback. The dashboard then gives
        # an Origin only with its scripts, which are public, and with changes, which carry a token.
        is_own = origin is not None and origin.partition(b"://")[2] == headers.get(b"host")
        return not (is_own or path.startswith("/static/") or self._knows(headers))

    def _knows(self, headers: Headers) -> bool:
        return any(token and _has_token(headers, token) for token in (self._api, self._admin))


def _has_token(headers: Headers, token: bytes) -> bool:
    scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
    return hmac.compare_digest(offered.strip(), token) and scheme.lower() == b"bearer"


@lru_cache(64)
def _is_local(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    except ValueError:
        return False
