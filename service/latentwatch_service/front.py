"""Where every request enters: the guard, then the record routes directly or else FastAPI.

Routing through FastAPI costs more than scoring a record, so the two busy routes go round it.
"""

from collections.abc import Mapping
from urllib.parse import parse_qs

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from latentwatch.errors import LatentwatchError, TooLargeError
from latentwatch.redis_clients import REDIS_ERRORS
from latentwatch_service.bodies import receive_body
from latentwatch_service.bulk import RETRY_SOON, Bulk
from latentwatch_service.guard import Guard
from latentwatch_service.service import Served, Service

_ROUTES = {"/v1/records": Bulk.records, "/v1/score": Bulk.score}
_JSON, _ARROW = b"application/json", b"application/vnd.apache.arrow.stream"
_encode = msgspec.json.Encoder().encode


class Front:
    def __init__(self, service: Service, guard: Guard, app: ASGIApp) -> None:
        self._service, self._guard, self._app = service, guard, app
        self._bulk: dict[Served, Bulk] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        extra: Mapping[str, str] = {}
        try:
            self._guard.check(scope["path"], headers)
            route = _ROUTES.get(scope["path"])
            if route is None or scope["method"] != "POST":
                return await self._app(scope, receive, send)
            served = self._service.find(_detector_named(scope["query_string"]))
            scope["served"] = served  # tells the shortcut that this head has passed
            body = await receive_body(receive, headers)
            status, reply = await route(self.bulk_for(served), body, headers)
        except ClientDisconnect:
            return None
        except (HTTPException, LatentwatchError, *REDIS_ERRORS) as error:
            refusal = as_refusal(error)
            status, reply, extra = (
                refusal.status_code,
                {"detail": refusal.detail},
                refusal.headers or {},
            )
        content, kind = (reply, _ARROW) if isinstance(reply, bytes) else (_encode(reply), _JSON)
        fields = [(b"content-type", kind), (b"content-length", b"%d" % len(content))]
        if extra:
            fields += [(name.encode(), value.encode()) for name, value in extra.items()]
        await send({"type": "http.response.start", "status": status, "headers": fields})
        return await send({"type": "http.response.body", "body": content})

    def bulk_for(self, served: Served) -> Bulk:
        bulk = self._bulk.get(served)
        if bulk is None or bulk.active is not served.detector.active:
            bulk = self._bulk[served] = Bulk(served, self._service.max_backlog)
        return bulk


def as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, LatentwatchError):
        return HTTPException(413 if isinstance(error, TooLargeError) else 422, str(error))
    detail = f"Redis is unreachable or full ({error}); try again, with the same Idempotency-Key"
    return HTTPException(503, detail, RETRY_SOON)


def _detector_named(query: bytes) -> str | None:
    names = parse_qs(query.decode("latin-1"), True).get("detector") if query else None
    return names[-1] if names else None
