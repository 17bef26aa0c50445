"""Where every request enters: the guard, then the record routes directly or else FastAPI.

Routing through FastAPI costs more than scoring a record, so the two busy routes go round it.
"""

import asyncio
from urllib.parse import parse_qs

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from latentwatch_service.api.auth import Authenticator
from latentwatch_service.api.body import receive_body
from latentwatch_service.api.bulk import Bulk
from latentwatch_service.api.replies import REFUSALS, Reply, refusal
from latentwatch_service.service import Served, Service

HANDLER = "latentwatch.handler"  # of a body, in the scope of a request that the guard let through

_ROUTES = {"/v1/records": Bulk.store, "/v1/score": Bulk.score}


class Front:
    def __init__(self, service: Service, authenticator: Authenticator, app: ASGIApp) -> None:
        self._service, self._guard, self._app = service, authenticator, app
        self._bulk: dict[Served, Bulk] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            self._guard.check(scope["path"], headers)
            route = _ROUTES.get(scope["path"])
            if route is None or scope["method"] != "POST":
                return await self._app(scope, receive, send)
            served = self._service.find(_detector_named(scope["query_string"]))

            def handle(body: bytes) -> asyncio.Future[Reply]:
                return route(self._bulk_for(served), body, headers)

            scope[HANDLER] = handle
            status, content, fields = await handle(await receive_body(receive, headers))
        except ClientDisconnect:
            return None
        except REFUSALS as error:
            status, content, fields = refusal(error)
        fields = (*fields, (b"content-length", b"%d" % len(content)))
        await send({"type": "http.response.start", "status": status, "headers": fields})
        return await send({"type": "http.response.body", "body": content})

    def _bulk_for(self, served: Served) -> Bulk:
        bulk = self._bulk.get(served)
        if bulk is None or bulk.active is not served.detector.active:
            bulk = self._bulk[served] = Bulk(served, self._service.max_backlog)
        return bulk


def _detector_named(query: bytes) -> str | None:
    names = parse_qs(query.decode("latin-1"), True).get("detector") if query else None
    return names[-1] if names else None
