"""The ASGI application. Every request is authenticated, and then routed."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from latentwatch.limits import MAX_BODY_BYTES
from latentwatch_service.api import schemas
from latentwatch_service.api.auth import Authenticator
from latentwatch_service.api.replies import EXPECTED_ERRORS, error_response, json_response
from latentwatch_service.api.routes import admin, ingest, models, monitoring, output, score
from latentwatch_service.api.routes.dependencies import caller, find_detector
from latentwatch_service.monitoring.remedies import Kind
from latentwatch_service.worker.supervisor import Supervisor

CONSOLE = Path(__file__).parents[1] / "console"

# FastAPI's middleware and routing cost more than scoring a record, so these are called directly.
_RECORD_ROUTES = {"/v1/records": ingest.store_records, "/v1/score": score.score_records}
_WRITES = ("POST", "PUT", "PATCH")  # any other request to those routes carries no records
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}


class _Failure(msgspec.Struct):
    detail: str


def create_app(supervisors: Mapping[str, Supervisor], authenticator: Authenticator) -> ASGIApp:
    api = _create_api(next(iter(supervisors.values())).detector.active.model.sensors)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["supervisors"] = supervisors
        route = _RECORD_ROUTES.get(scope["path"])
        try:
            authenticator.check(scope["path"], dict(scope["headers"]))
            if route and scope["method"] != "POST":
                raise HTTPException(405, "send records with POST", {"Allow": "POST"})
            response = await route(Request(scope, receive)) if route else None
        except ClientDisconnect:
            return
        except EXPECTED_ERRORS as error:
            response = error_response(error)
        if route and response and response.status_code >= 400 and scope["method"] in _WRITES:
            _count_failure(Request(scope), response)
        await (response or api)(scope, receive, send)

    return app


def _count_failure(request: Request, response: Response) -> None:
    """Many senders ignore replies, so the operator must hear of the records that they lose."""
    try:
        detectors = [find_detector(request)]
    except HTTPException:
        detectors = [supervisor.detector for supervisor in request.scope["supervisors"].values()]
    status, detail = response.status_code, msgspec.json.decode(response.body, type=_Failure).detail
    kind = Kind.requests_refused if status in (429, 503) else Kind.requests_invalid
    text = f"request(s) with records got {status}; the last, from {caller(request)}: {detail}"
    for detector in detectors:
        detector.problems.count(kind, 1, text, status)


def _create_api(example_sensors: tuple[str, ...]) -> FastAPI:
    api: FastAPI = FastAPIOffline(  # Swagger UI from this server, for plants with no internet
        title="latentwatch",
        summary="Real-time anomaly scoring for sensor data",
        version=version("latentwatch"),
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
    )
    for route in (*ingest.router.routes, *score.router.routes):
        assert isinstance(route, APIRoute)
        route.openapi_extra = (route.openapi_extra or {}) | schemas.records_body(example_sensors)
    for module in (ingest, score, output, monitoring, admin, models):
        api.include_router(module.router)
    api.include_router(monitoring.probes)
    api.mount("/static", StaticFiles(directory=CONSOLE))
    api.add_route("/", lambda _: FileResponse(CONSOLE / "index.html", headers=_PAGE_HEADERS))
    for kind in EXPECTED_ERRORS:
        api.add_exception_handler(kind, _expected_error)
    api.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))  # unread
    api.add_exception_handler(RequestValidationError, _invalid_input)
    api.add_exception_handler(ValidationError, _invalid_input)
    return api


async def _expected_error(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _invalid_input(request: Request, error: Any) -> Response:
    """FastAPI's own answer echoes the input, and fails when that holds NaN."""
    first = error.errors()[0]
    place = "".join(f"{part}: " for part in first["loc"][-1:])
    return json_response({"detail": place + first["msg"].removeprefix("Value error, ")}, 422)
